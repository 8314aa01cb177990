#!/bin/sh
# FastNetMon's notify script. It is called as: notify.sh ADDRESS incoming|outgoing PPS ban|unban
#
# ADDRESS is YOUR OWN host, never a remote attacker. If it sends the flood, it is blocked as a source. If it is
# the victim, blocking traffic to it takes it off the network, so that is done only with BLACKHOLE=yes.
URL=http://127.0.0.1:8470
HEADERS=/etc/agentsvc/fastnetmon.headers  # has the line `Authorization: Bearer TOKEN`
BLACKHOLE=no
TTL=24h  # in case no unban comes
settings=${AGENTSVC_FASTNETMON:-/etc/agentsvc/fastnetmon.conf}
[ ! -e "$settings" ] || . "$settings"

fail() { echo "agentsvc: $*" >&2; exit 1; }

case $4 in
  ban) status=firing; cat >/dev/null ;;  # FastNetMon can crash if its report is not read
  unban) status=resolved ;;
  attack_details) cat >/dev/null; exit 0 ;;
  *) fail "usage: $0 ADDRESS incoming|outgoing PPS ban|unban" ;;
esac
case $1 in "" | *[!0-9A-Fa-f:./]*) fail "the first argument is not an address" ;; esac
case $2 in
  outgoing) destination=false ;;
  incoming) destination=true ;;
  *) fail "the direction must be incoming or outgoing" ;;
esac
if [ "$2 $4" = "incoming ban" ] && [ "$BLACKHOLE" != yes ]; then
  echo "agentsvc: $1 is the victim, and stays reachable; BLACKHOLE=yes would cut it off" >&2
  exit 0
fi

reply=$(curl --silent --show-error --fail-with-body --noproxy '*' --max-time 10 --retry 3 --retry-connrefused \
  --header "@$HEADERS" "$URL/alerts?tag=fastnetmon&ttl=$TTL" \
  --data "{\"destination\": $destination, \"alerts\": [{\"address\": \"$1\", \"status\": \"$status\"}]}") ||
  fail "${reply:-no answer from $URL}"
case $reply in *'"result":"refused"'* | *'"status":"partial"'*) fail "$reply" ;; esac
