"""Ending the logins of other instances. Their shells carry a tag, and the id of the login's process."""

from agentsvc_drivers.errors import Unreachable
from agentsvc_drivers.shell import TAGGED, Shell

_TENTHS_TO_END = 100

# The login is ended and not the shell, which then finishes a command that it has begun, as after any cut.
# A process whose parent is not the one named is a subshell, or has lost its login already.
_END = """here=$(ls -l /proc/$$/ns/net | sed 's/.* //'); left=
for f in $(grep -ls '{pattern}' /proc/[0-9]*/cmdline); do p=${{f%/*}}; set -- $(tr '\\0' ' ' <$f)
[ "$1 $2 $3" = 'sh -s {tagged}' ] && [ "$4" != {tag} ] || continue
[ "$(ls -l $p/ns/net | sed 's/.* //')" = "$here" ] || continue
! grep -qs "^PPid:.$5\\$" $p/status || {{ kill -9 "$5" && left="$left $p"; }}; done 2>/dev/null
n={tenths}; for p in $left; do
while grep -qs {tagged} $p/cmdline && [ $((n -= 1)) -gt 0 ]; do sleep 0.1; done; done
[ $n -gt 0 ]"""


async def end_others(shell: Shell, tag: str) -> None:
    pattern = f"[{TAGGED[0]}]{TAGGED[1:]}"  # which does not find grep itself
    script = _END.format(pattern=pattern, tagged=TAGGED, tag=tag, tenths=_TENTHS_TO_END)
    if (await shell.run(script, patience=_TENTHS_TO_END / 10)).status:
        raise Unreachable("a command of the instance that drove it before is still running")
