"""Configuration mode and its submodes."""

import re
from collections.abc import Callable
from functools import partial

from agentsvc_benchmarks.router.access_list import AccessList
from agentsvc_benchmarks.router.config import BIND, DIRECTIONS, Binding, Config, Interface
from agentsvc_benchmarks.router.rules import LAST_SEQUENCE, VERSION, Kind, read_rule
from agentsvc_benchmarks.router.words import Grammar, Invalid, Rejected, Words

_LIST_MODES: dict[Kind, str] = {
    "standard": "config-std-nacl",
    "extended": "config-ext-nacl",
    "ipv6": "config-ipv6-acl",
}
_ENTRY_STARTS = ("permit", "deny", "remark")
_XE_LISTS = """\
ip access-list extended IP-Adm-V4-Int-ACL-global
 permit tcp any any eq 80
 permit tcp any any eq 443
ip access-list extended implicit_deny
 deny ip any any
ip access-list extended implicit_permit
 permit ip any any
ip access-list extended meraki-fqdn-dns
ip access-list extended preauth_v4
 permit udp any any eq 53
 permit tcp any any eq 53
 permit udp any eq 67 any
 permit udp any any eq 68
 permit udp any eq 68 any
 deny ip any any
"""


class Editor:
    """One user's place in configuration mode. `mode` is empty once they have left it."""

    def __init__(self, config: Callable[[], Config]) -> None:
        self.mode = "config"
        self.appended = False  # whether the last line only added to the end of a list that had entries
        self._config = config  # a rollback can replace the configuration between two lines
        self._subject = ""  # the list or interface of the submode
        self._kind: Kind = "extended"

    def run(self, words: Words) -> str:
        """What a submode does not know is tried in global mode, and leaves the submode if it works there."""
        self.appended = False
        if words.peek().startswith("!"):
            words.rest()
            return ""
        mode = self.mode
        try:
            return _GRAMMARS[mode].find(words)(self, words) or ""
        except Invalid as error:
            if mode == "config":
                raise
            if mode == _LIST_MODES["ipv6"] and self._config().xe and words.peek().isdigit() and not words.at:
                error.column += 1
            words.at, self.mode = 0, "config"
            try:
                return _GRAMMARS["config"].find(words)(self, words) or ""
            except Exception as other:
                self.mode = mode
                further = not isinstance(other, Rejected) or other.column > error.column
                raise (other if further else error) from None

    def _exit(self, words: Words) -> None:
        words.end()
        self.mode = "" if self.mode == "config" else "config"

    def _end(self, words: Words) -> None:
        words.end()
        self.mode = ""

    def _hostname(self, words: Words) -> str | None:
        name = words.word()
        words.end()
        if not re.fullmatch(r"[\w.-]{1,63}", name):
            return "% Hostname contains one or more illegal characters.\n"
        self._config().hostname = name
        return None

    def _switch(self, words: Words, command: str, on: bool) -> None:
        words.end()
        switches = self._config().switches
        (switches.add if on else switches.discard)(command)

    def _archive(self, words: Words) -> None:
        words.end()
        self.mode = "config-archive"

    def _path(self, words: Words) -> None:
        path = words.word()
        words.end()
        self._config().archive_path = path

    def _no_path(self, words: Words) -> None:
        words.rest()
        self._config().archive_path = None

    def _interface(self, words: Words) -> None:
        name = self._config().read_interface(words)
        words.end()
        self.mode, self._subject = "config-if", name

    def _bind(self, words: Words, version: int) -> None:
        name, direction = words.word(), words.choose(DIRECTIONS)
        words.end()
        self._config().bindings[Binding(self._subject, version, direction)] = name

    def _unbind(self, words: Words, version: int) -> str | None:
        name = None if words.peek() in DIRECTIONS else words.word()
        binding = Binding(self._subject, version, words.choose(DIRECTIONS))
        words.end()
        config = self._config()
        if config.xe and name and config.bindings.get(binding) != name:
            return f"% Access-group {name} is not configured\n"
        config.bindings.pop(binding, None)
        return None

    def _open_list(self, words: Words, kind: Kind) -> str | None:
        name = _read_name(words, kind)
        words.end()
        if name.isdigit() and kind != "ipv6" and _numbered_kind(int(name)) != kind:
            return "% Invalid access list name.\n"
        if isinstance(acl := self._list(name, kind), str):
            return acl
        self.mode, self._subject, self._kind = _LIST_MODES[kind], name, kind
        return None

    def _delete_list(self, words: Words, kind: Kind) -> str | None:
        name = _read_name(words, kind)
        words.end()
        if acl := self._config().find(name, VERSION[kind]):
            if acl.kind != kind:
                return _conflict(acl)
            del self._config().lists[name]
        return None

    def _resequence(self, words: Words) -> str | None:
        name, start, step = words.word(), words.number(1, LAST_SEQUENCE), words.number(1, LAST_SEQUENCE)
        words.end()
        acl = self._config().find(name, 4)
        return acl.resequence(start, step) if acl else None

    def _numbered(self, words: Words) -> str | None:
        return self._add(words, *_read_number(words), None)

    def _delete_numbered(self, words: Words) -> None:
        name, _ = _read_number(words)
        words.rest()  # whatever follows, the whole list goes
        self._config().lists.pop(name, None)

    def _entry(self, words: Words) -> str | None:
        return self._add(words, self._subject, self._kind, self._read_sequence(words))

    def _add(self, words: Words, name: str, kind: Kind, sequence: int | None) -> str | None:
        action = words.choose(_ENTRY_STARTS)
        typed = words.rest() if action == "remark" else read_rule(action, words, kind, self._config().xe)
        if not typed:
            words.fail()
        if isinstance(acl := self._list(name, kind), str):
            return acl
        if isinstance(typed, str):
            acl.add_remark(typed.rstrip())
            return None
        last = acl.last
        said = acl.add(typed.sequence or sequence, typed.rule, typed.log)
        self.appended = 0 < last < acl.last
        return said

    def _remove(self, words: Words) -> None:
        config = self._config()
        acl = config.find(self._subject) or AccessList(self._subject, self._kind, config.xe)
        if sequence := self._read_sequence(words):
            words.rest()
            acl.remove_sequence(sequence)
        elif (action := words.choose(_ENTRY_STARTS)) == "remark":
            acl.remove_remark(words.rest().rstrip())
        else:
            acl.remove_rule(read_rule(action, words, self._kind, config.xe).rule)

    def _read_sequence(self, words: Words) -> int | None:
        if self._kind != "ipv6":
            return words.maybe_number(1, LAST_SEQUENCE)
        return words.number(1, LAST_SEQUENCE) if words.maybe(("sequence",)) else None

    def _list(self, name: str, kind: Kind) -> AccessList | str:
        """The list, made if need be, or else the complaint about the one that has its name."""
        config = self._config()
        if not (acl := config.find(name)):
            acl = config.lists[name] = AccessList(name, kind, config.xe)
        return acl if acl.kind == kind else _conflict(acl)


def _conflict(acl: AccessList) -> str:
    kind = "IPv6" if acl.version == 6 else f"{acl.kind} IP"
    return (
        "% Access-list type conflicts with prior definition\n"
        f"% A named {kind} access list with this name already exists\n"
    )


def _numbered_kind(number: int) -> Kind | None:
    if 1 <= number <= 99 or 1300 <= number <= 1999:
        return "standard"
    return "extended" if 100 <= number <= 199 or 2000 <= number <= 2699 else None


def _read_number(words: Words) -> tuple[str, Kind]:
    number = words.number(1, 2699)
    if not (kind := _numbered_kind(number)):
        words.at -= 1
        words.fail()
    return str(number), kind


def _read_name(words: Words, kind: Kind) -> str:
    if kind != "ipv6" and (number := words.maybe_number(1, 2699)):
        return str(number)
    return words.word() if words.peek()[:1].isalpha() else words.fail("WORD")


_Commands = dict[str, Callable[[Editor, Words], str | None]]
_OPEN: dict[Kind, str] = {
    "standard": "ip access-list standard",
    "extended": "ip access-list extended",
    "ipv6": "ipv6 access-list",
}
_GLOBAL: _Commands = {
    "hostname": Editor._hostname,
    "interface": Editor._interface,
    "archive": Editor._archive,
    "no archive": Editor._no_path,
    "access-list": Editor._numbered,
    "no access-list": Editor._delete_numbered,
    "ip access-list resequence": Editor._resequence,
    **{command: partial(Editor._open_list, kind=kind) for kind, command in _OPEN.items()},
    **{f"no {command}": partial(Editor._delete_list, kind=kind) for kind, command in _OPEN.items()},
    **{
        no + command: partial(Editor._switch, command=command, on=not no)
        for command in ("file prompt quiet", "ip scp server enable")
        for no in ("", "no ")
    },
}
_MODES: dict[str, _Commands] = {
    "config": _GLOBAL,
    "config-archive": {"path": Editor._path, "no path": Editor._no_path},
    "config-if": {
        **{command: partial(Editor._bind, version=version) for version, command in BIND.items()},
        **{f"no {command}": partial(Editor._unbind, version=version) for version, command in BIND.items()},
    },
    **{mode: {"": Editor._entry, "no": Editor._remove} for mode in _LIST_MODES.values()},
}
_GRAMMARS = {
    mode: Grammar(commands | {"exit": Editor._exit, "end": Editor._end}) for mode, commands in _MODES.items()
}


def apply(config: Config, text: str) -> list[str]:
    """Run configuration text, and return the lines that were refused."""
    editor, refused = Editor(lambda: config), []
    for line in filter(str.strip, text.splitlines()):
        editor.mode = editor.mode or "config"
        try:
            if editor.run(Words(line)):
                refused.append(line)
        except Rejected:
            refused.append(line)
    return refused


def load(text: str, xe: bool, interfaces: dict[str, Interface]) -> Config:
    """Boot from text. Sequence numbers that the text leaves out start again from 10, as on a device."""
    config = Config(xe, interfaces)
    apply(config, _XE_LISTS if xe else "")
    config.built_in = frozenset(config.lists.values())
    apply(config, text)  # the version and the addresses are refused, since neither can be configured
    return config
