# Shared by scripts/run and scripts/test. Everything here prints to standard error only.
root=$(cd "$(dirname "$0")/.." && pwd)
venv=$root/.venv
unpacked=$venv/unpacked
PATH=$PATH:$unpacked/usr/sbin:/usr/local/sbin:/usr/sbin:/sbin

# Each program that the lab needs, with its package.
lab_packages="ip:iproute2 nft:nftables iptables-restore:iptables ipset:ipset sshd:openssh-server
  ssh-keygen:openssh-client iperf3:iperf3 ping:iputils-ping unshare:util-linux sudo:sudo"

# What each experiment of bench-firewall needs besides. None of these packages has a daemon or a service file.
placement_packages="hping3:hping3 tcpreplay:tcpreplay"
bandwidth_packages="apache2:apache2-bin wget:wget"
levels_packages="$bandwidth_packages nmap:nmap"
capacity_packages="$bandwidth_packages httperf:httperf /usr/share/modsecurity-crs/rules:modsecurity-crs
  /usr/lib/apache2/modules/mod_security2.so:libapache2-mod-security2"

say() { echo "agentsvc: $*" >&2; }

as_root() {
  if [ "$(id -u)" = 0 ]; then "$@"
  elif command -v sudo >/dev/null; then sudo "$@"
  else say "this needs root: $*"; return 1
  fi
}

apt_install() {
  command -v apt-get >/dev/null || { say "there is no apt-get here; install the equivalent of: $*"; return 1; }
  say "installing system packages: $*"
  as_root apt-get update -qq >&2
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >&2
}

# Each argument is a program or a path, and the package that has it.
need_packages() {
  missing=
  for pair in "$@"; do
    case $pair in /*) [ -e "${pair%%:*}" ] ;; *) command -v "${pair%%:*}" >/dev/null ;; esac ||
      missing="$missing ${pair#*:}"
  done
  case $missing in *openssh-server*)
    say "the lab runs its own sshd; /etc/ssh/sshd_not_to_be_run keeps this machine's from starting"
    as_root sh -c 'mkdir -p /etc/ssh && touch /etc/ssh/sshd_not_to_be_run' ;;
  esac
  [ -z "$missing" ] || apt_install $missing
}

need_postgresql() {
  ! ls /usr/lib/postgresql/*/bin/initdb >/dev/null 2>&1 || return 0
  say "the tests run their own PostgreSQL; a file in /etc/postgresql-common/createcluster.d keeps this machine's from being made"
  as_root sh -c 'mkdir -p "$0" && echo "create_main_cluster = false" >"$0/agentsvc.conf"' /etc/postgresql-common/createcluster.d
  apt_install postgresql
}

# Unpack a package into the virtual environment. Installing it would start daemons on this machine.
need_unpacked() {
  [ ! -e "$unpacked/$1.done" ] || return 0
  say "unpacking the system package $1 into $unpacked"
  mkdir -p "$unpacked"
  (cd "$unpacked" && { apt-get download -qq "$1" 2>/dev/null || { as_root apt-get update -qq && apt-get download -qq "$1"; }; } &&
    dpkg --extract "$1"_*.deb . && rm "$1"_*.deb && touch "$1.done") >&2
}

# Install the project, with the extras in $1, unless that has been done since its requirements changed.
need_venv() {
  stamp=$venv/installed$1-$(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum | cut -d' ' -f1)
  [ ! -e "$stamp" ] || return 0
  if [ ! -x "$venv/bin/pip" ]; then
    for python in python3 python3.14 python3.13 python3.12 python3.11 none; do
      "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
    done
    [ "$python" != none ] || { say "Python 3.11 or later is needed"; return 1; }
    "$python" -c 'import ensurepip' 2>/dev/null ||
      apt_install "$("$python" -c 'import sys; print("python%d.%d-venv" % sys.version_info[:2])')"
    "$python" -m venv "$venv" >&2
  fi
  say "installing Python packages into $venv"
  "$venv/bin/pip" install --quiet --disable-pip-version-check --constraint "$root/constraints.txt" --editable "$root$1" >&2
  touch "$stamp"
}
