"""The `show` commands about lists, interfaces and the router itself, and their output filters."""

import re
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import filterfalse

from agentsvc_benchmarks.router.config import Binding, Config
from agentsvc_benchmarks.router.session import Command, Session
from agentsvc_benchmarks.router.settings import USERNAME
from agentsvc_benchmarks.router.words import Words

_SOFTWARE = {
    "ios15": "Cisco IOS Software, IOSv Software (VIOS-ADVENTERPRISEK9-M), Version 15.9(3)M8,"
    " RELEASE SOFTWARE (fc1)",
    "iosxe17": "Cisco IOS XE Software, Version 17.18.01\nCisco IOS Software [IOSXE], Linux Software"
    " (X86_64BI_LINUX-ADVENTERPRISEK9-M), Version 17.18.1, RELEASE SOFTWARE (fc1)",
}


def filtered(show: Command) -> Command:
    """Let a command be followed by `| include PATTERN` and the like."""

    async def command(session: Session, words: Words) -> str:
        own, bar, _ = words.line.partition(" |")
        if not bar:
            return await show(session, words)
        before = Words(own)
        before.at, words.at = words.at, len(own.split())
        words.choose(("|",))
        kind = words.choose(("begin", "exclude", "include", "section"))
        start, pattern = words.at, words.rest()
        words.at = start
        try:  # an underscore stands for any delimiter
            matches = re.compile(re.sub(r"(?<!\\)_", "(?:^|$|[ ,{}()_])", pattern or words.fail())).search
        except re.error:
            words.fail()
        return _text(
            _filter(kind, matches, (await show(replace(session, is_filtering=True), before)).splitlines())
        )

    return command


def _filter(kind: str, matches: Callable[[str], object], lines: list[str]) -> Iterator[str]:
    if kind in ("include", "exclude"):
        yield from (filter if kind == "include" else filterfalse)(matches, lines)
        return
    depth = None  # the indentation of the line that opened the part being printed
    for line in lines:
        indent = len(line) - len(line.lstrip())
        if depth is None or (kind == "section" and indent <= depth):
            depth = indent if matches(line) else None
        if depth is not None:
            yield line


def plain(report: Callable[[Session], str]) -> Command:
    """A command that takes no arguments and waits for nothing."""

    async def command(session: Session, words: Words) -> str:
        words.end()
        return report(session)

    return command


def _text(lines: Iterable[str]) -> str:
    return "\n".join([*lines, ""])


def _version(session: Session) -> str:
    device = session.device
    hours, minutes = divmod(int(time.monotonic() - device.booted) // 60, 60)
    return (
        f"{_SOFTWARE[device.settings.profile]}\nEmulated by agentsvc. This is not Cisco software.\n\n"
        f"ROM: Bootstrap program is emulated\n\n"
        f"{device.config.hostname} uptime is {f'{hours} hours, ' * bool(hours)}{minutes} minutes\n"
        'System returned to ROM by reload\nSystem image file is "flash:/emulated"\n\n'
        "Cisco IOSv (revision 1.0) with 460137K/62464K bytes of memory.\nProcessor board ID EMULATED\n"
        f"{len(device.interfaces)} Gigabit Ethernet interfaces\n\nConfiguration register is 0x2102\n\n"
    )


async def _access_lists(session: Session, words: Words, version: int | None) -> str:
    name = words.word() if words.peek() else None
    words.end()
    kernel, lines = session.device.kernel, list[str]()
    for acl in session.device.config.ordered_lists():
        if name in (None, acl.name) and version in (None, acl.version):
            lines += acl.shown(await kernel.hits(acl, may_lag=session.is_filtering) if kernel else {})
    return _text(lines)


async def _interfaces(session: Session, words: Words, version: int) -> str:
    config = session.device.config
    brief = words.maybe(("brief",))
    names = [config.read_interface(words)] if words.peek() else list(config.interfaces)
    words.end()
    await session.device.read_addresses()
    describe = {4: (_ipv4_detail, _ipv4_brief), 6: (_ipv6_detail, _ipv6_brief)}[version][bool(brief)]
    heading = "Interface                  IP-Address      OK? Method Status                Protocol\n"
    return heading * (describe is _ipv4_brief) + _text(
        line for name in names for line in describe(config, name)
    )


def _ipv4_brief(config: Config, name: str) -> Iterator[str]:
    address = next((str(each.ip) for each in config.interfaces[name].ipv4), "unassigned")
    yield f"{name:26} {address:15} YES NVRAM  up                    up      "


def _ipv4_detail(config: Config, name: str) -> Iterator[str]:
    yield f"{name} is up, line protocol is up"
    if not (addresses := config.interfaces[name].ipv4):
        yield "  Internet protocol processing disabled"
        return
    yield f"  Internet address is {addresses[0]}"
    yield "  Broadcast address is 255.255.255.255\n  Address determined by non-volatile memory"
    yield "  MTU is 1500 bytes\n  Helper address is not set\n  Directed broadcast forwarding is disabled"
    yield from (f"  Secondary address {address}" for address in addresses[1:])
    for label, direction in (("Outgoing", "out"), ("Inbound ", "in")):
        if config.xe:
            yield f"  {label.strip()} Common access list is not set"
        yield f"  {label} access list is {config.bindings.get(Binding(name, 4, direction), 'not set')}"
    yield "  Proxy ARP is disabled\n  IP CEF switching is enabled"


def _ipv6_brief(config: Config, name: str) -> Iterator[str]:
    yield f"{name:22} [up/up]"
    addresses = sorted(config.interfaces[name].ipv6, key=lambda address: not address.is_link_local)
    yield from [f"    {str(address.ip).upper()}" for address in addresses] or ["    unassigned"]


def _ipv6_detail(config: Config, name: str) -> Iterator[str]:
    if not (addresses := config.interfaces[name].ipv6):
        return
    link_local = next((str(each.ip) for each in addresses if each.is_link_local), "fe80::1")
    yield f"{name} is up, line protocol is up\n  IPv6 is enabled, link-local address is {link_local.upper()}"
    unicast = [
        f"    {str(each.ip).upper()}, subnet is {str(each.network).upper()}"
        for each in addresses
        if not each.is_link_local
    ]
    yield from (
        ["  Global unicast address(es):", *unicast]
        if unicast
        else ["  No global unicast address is configured"]
    )
    yield "  Joined group address(es):\n    FF02::1\n    FF02::2\n  MTU is 1500 bytes"
    for label, direction in (("Inbound", "in"), ("Outgoing", "out")):
        if bound := config.bindings.get(Binding(name, 6, direction)):
            yield f"  {label} access list {bound}"
    yield "  ND DAD is enabled, number of DAD attempts: 1"


async def _running_config(session: Session, words: Words) -> str:
    config = session.device.config
    name = config.read_interface(words) if words.maybe(("interface",)) else None
    words.end()
    text = _text(["!", *config.interface_lines(name), "end"]) if name else config.text()
    return f"Building configuration...\n\nCurrent configuration : {len(text)} bytes\n{text}\n"


def _startup_config(session: Session) -> str:
    text = session.device.startup
    return f"Using {len(text)} out of {max(len(text), 262144)} bytes\n{text}\n"


def _tcp(session: Session) -> str:
    def end(address: tuple[str, int]) -> str:
        return f"{address[0].upper()}.{address[1]}"

    return "TCB       Local Address               Foreign Address             (state)\n" + _text(
        f"{id(each) & 0xFFFFFFFF:08X}  {end(each.local):27} {end(each.foreign):27} ESTAB"
        for each in session.device.connections
    )


def _users(session: Session) -> str:
    lines = ["    Line       User       Host(s)              Idle       Location"]
    for each in session.device.connections:
        if each.vty is not None:
            mark = "*" if each is session.connection else " "
            idle = time.strftime("%H:%M:%S", time.gmtime(time.monotonic() - each.last_used))
            line = f"{mark}{each.vty + 2:3} vty {each.vty:<5}"
            lines.append(f"{line} {USERNAME:10} {'idle':20} {idle} {each.foreign[0]}")
    return _text([*lines, "", "  Interface    User               Mode         Idle     Peer Address", ""])


def _logging(session: Session) -> str:
    messages = session.device.messages
    return (
        "Syslog logging: enabled (0 messages dropped, 0 messages rate-limited, 0 flushes, 0 overruns)\n\n"
        f"    Buffer logging:  level debugging, {len(messages)} messages logged\n\n"
        f"Log Buffer (32768 bytes):\n\n{_text(messages)}"
    )


USER_SHOWS: dict[str, Command] = {
    "version": plain(_version),
    "privilege": plain(lambda session: f"Current privilege level is {15 if session.enabled else 1}\n"),
    "access-lists": partial(_access_lists, version=None),
    "ip access-lists": partial(_access_lists, version=4),
    "ipv6 access-list": partial(_access_lists, version=6),
    "ip interface": partial(_interfaces, version=4),
    "ipv6 interface": partial(_interfaces, version=6),
    "tcp brief": plain(_tcp),
    "tcp brief numeric": plain(_tcp),
    "users": plain(_users),
    "processes cpu": plain(lambda session: session.device.cpu.report()),
}
PRIVILEGED_SHOWS: dict[str, Command] = {
    "running-config": _running_config,
    "startup-config": plain(_startup_config),
    "logging": plain(_logging),
}
