"""Questions to a router, and what its answers mean."""

import re
from collections.abc import Collection, Iterable

from agentsvc_drivers.errors import Refused
from agentsvc_drivers.ios import filters
from agentsvc_drivers.ios.cli import Cli, error_in
from agentsvc_drivers.threads import compute
from agentsvc_policies import ranges
from agentsvc_policies.ios import output
from agentsvc_policies.ios.held import ListId, Listing, Numbered
from agentsvc_policies.ios.output import AccessList
from agentsvc_policies.ranges import Ranges

_MOST_READ_WHOLE = 200
_TIMESTAMP = re.compile(r"^(Load for five secs|Time source is|No time source).*", re.MULTILINE)
_MOST_FILTERS = 4


async def access_list(cli: Cli, each: ListId) -> AccessList:
    """A list that does not exist is read as empty, which is how the router treats it."""
    text = await cli.show(_show(each))
    found = await compute(len(text) // 40, lambda: output.parse_lists(text))
    named = [one for one in found if one.name == each.name]
    if len(named) > 1 or (not named and _TIMESTAMP.sub("", text).strip()):
        raise Refused(f"cannot read the list {each.name} from the router's answer")
    return named[0] if named else AccessList(each.name, each.family, "extended")


async def numbered(cli: Cli, each: ListId) -> Numbered:
    return {entry.sequence: entry.text for entry in (await access_list(cli, each)).entries}


async def listing(cli: Cli, each: ListId) -> Listing:
    entries = await numbered(cli, each)
    return await compute(len(entries), lambda: Listing(entries))


async def some(cli: Cli, each: ListId, numbers: Ranges, permits: bool = False) -> Numbered:
    """The entries that have these numbers, and perhaps others; all the permits too, if asked."""
    found = AccessList(each.name, each.family, "extended")
    for index, pattern in enumerate(filters.patterns(each.family, numbers)):
        also = "|permit" * (permits and not index)
        output.parse_lists(await cli.run(f"{_show(each)} | include {pattern}{also}"), found)
    return {entry.sequence: entry.text for entry in found.entries}


async def expect(cli: Cli, each: ListId, listing: Listing, numbers: Collection[int] | None = None) -> None:
    """Raise Refused unless the list is as wanted.

    Of a long list it is enough to see the given sequence numbers, and the permits, which could shadow them.
    """
    wanted = listing.entries
    sample = ranges.merge((number, number + 1) for number in numbers or ())
    if len(wanted) > _MOST_READ_WHOLE and 0 < len(filters.patterns(each.family, sample)) <= _MOST_FILTERS:
        seen = await some(cli, each, sample, permits=listing.permits <= _MOST_READ_WHOLE)
        if seen and all(seen.get(number) == wanted.get(number) for number in (*ranges.values(sample), *seen)):
            return
    held = await numbered(cli, each)  # also the judge when a filtered look disagrees
    if held != wanted:
        number = min(n for n in held.keys() | wanted.keys() if held.get(n) != wanted.get(n))
        has, should = (
            f"`{entries[number]}`" if number in entries else "nothing" for entries in (held, wanted)
        )
        raise Refused(f"read-back failed: at {number}, {each.name} has {has} and should have {should}")


async def interfaces(cli: Cli, names: Iterable[str]) -> dict[str, str]:
    """The configuration of each of these interfaces that exists."""
    found = {name: await cli.run(f"show running-config interface {name}") for name in names}
    return {
        name: text for name, text in found.items() if not error_in(text) and output.parse_interfaces(text)
    }


async def own_addresses(cli: Cli) -> tuple[str, ...]:
    four = await cli.show("show ip interface | include (Internet|Secondary).address")
    six = await cli.run("show ipv6 interface brief")  # an error on a router without IPv6
    found = re.findall(r"address (?:is )?([\d.]+)/", four) + re.findall(
        r"^\s+([\dA-F]*:[\dA-F:]+)\s*$", six, re.MULTILINE
    )
    return tuple(sorted({address.lower() for address in found if not address.startswith("FE80:")}))


async def tcp_peers(cli: Cli) -> list[tuple[str, int, str]]:
    """The local address and port, and the peer's address, of each open connection."""
    rows = re.findall(
        r"\s([\dA-F.:]+)\.(\d+) +([\dA-F.:]+)\.\d+ +ESTAB", await cli.run("show tcp brief numeric")
    )
    return [(local.lower(), int(port), peer.lower()) for local, port, peer in rows]


async def clear_lines(cli: Cli, username: str | None, addresses: Collection[str]) -> None:
    """Of that user from those addresses. The router marks our own line with a star, and cuts names short."""
    rows = re.findall(
        r"^ +(\d+) vty +\d+ +(\S*) +idle +\S+\s+(\S+)", await cli.run("show users"), re.MULTILINE
    )
    for line, user, address in rows:
        if address.lower() in addresses and user in ("", username, (username or "")[:10]):
            await cli.run(f"clear line {line}")


async def has_log(cli: Cli) -> bool:
    return "disabled" not in await cli.show("show logging | include Buffer logging")


async def adoptable(cli: Cli, each: ListId) -> list[str]:
    """The entries of somebody else's list, if every one can be copied."""
    found = await access_list(cli, each)
    if found.kind not in ("standard", "extended") or found.uncopyable:
        raise Refused(
            f"the list {each.name} cannot be adopted: `{found.uncopyable or found.kind}` cannot be copied"
        )
    return [entry.text for entry in found.entries]


async def has_archive(cli: Cli) -> bool:
    text = await cli.run("show archive")
    return "archive file will be named" in text


async def software(cli: Cli) -> str:
    text = await cli.show("show version | include Version|Emulated")
    found = re.search(r"(IOS[ -]XE|IOS)\b.*?Version ([^\s,]+)", text)
    name = f"{found[1]} {found[2]}" if found else "an unknown IOS"
    return f"{name} (emulated)" if "Emulated by agentsvc" in text else name


def _show(each: ListId) -> str:
    return f"show ip access-lists {each.name}" if each.family == 4 else f"show ipv6 access-list {each.name}"
