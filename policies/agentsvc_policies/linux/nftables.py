"""The nftables dialect: one table of our own for each IP family."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import product

from agentsvc_policies import addresses, ranges, services, tcp_flags
from agentsvc_policies.addresses import BITS, Family, Masked, Part
from agentsvc_policies.interfaces import EVERY, Interfaces
from agentsvc_policies.linux import steps
from agentsvc_policies.linux.lines import METER, Clause, Line, Lookup, Members, SetSpec, Site, digest
from agentsvc_policies.linux.steps import Batch, Dialect, ListedRule, Listing, NewRule, Step
from agentsvc_policies.model import Match, Path, Policy
from agentsvc_policies.services import NAMES, TCP, UDP, WITH_PORTS, WITH_TYPES

_METERED_SOURCES = 262_144
_BLOCK = re.compile(r"^\t(set|chain) (\S+) \{[^\n]*\n(.*?)^\t\}", re.MULTILINE | re.DOTALL)
_COUNTER = re.compile(r"counter packets (\d+) bytes (\d+)")
_PATHS: dict[tuple[Path, ...] | None, list[list[str]]] = {  # by the interface that a hook lacks
    None: [[]],
    ("forwarded",): [["iif != 0", "oif != 0"]],
    ("delivered",): [["oif 0"]],
    ("originated",): [["iif 0"]],
    ("forwarded", "delivered"): [["iif != 0"]],
    ("forwarded", "originated"): [["oif != 0"]],
    ("delivered", "originated"): [["oif 0"], ["iif 0"]],
}
_COMMENT = re.compile(r'comment "([^"]*)"$')


class Nftables(Dialect):
    keys_on_pairs = True

    def __init__(self, site: Site, family: Family) -> None:
        super().__init__(site, family)
        self._ip = "ip" if family == 4 else "ip6"
        self.table = f"{self._ip} {site.name}"

    @classmethod
    def check(cls, policy: Policy) -> None:
        """nftables can express every policy."""

    def prefixes(self, starts: list[str], length: int) -> list[str]:
        return starts

    def element(self, addresses: Sequence[str], service: tuple[int, int] | None) -> str:
        return " . ".join([*addresses, *map(str, service or ())])

    def set_size(self, stem: str, count: int) -> int:
        """A sized set is faster and lists exactly, but its buckets are allocated once and for all."""
        return _METERED_SOURCES if stem[0] == METER else max(1 << 14, 2 << count.bit_length())

    def lines(self, clause: Clause) -> Iterator[Line]:
        verdict, match = clause.verdict, clause.match
        words, sets = [], []
        if clause.direction != "both":
            names = _one_of(f'"{name}"' for name in self.site.outside)
            words.append(f"iifname {names}" if clause.direction == "inbound" else f"iifname != {names}")
        words += (
            self._address(field, part)
            for field, part in (("saddr", match.source), ("daddr", match.destination))
            if part
        )
        if match.states:
            words.append(f"ct state {','.join(match.states)}")
        last = []
        if clause.lookup:
            lookup, kind = self._lookup(clause.lookup)
            last.append(lookup)
            sets.append(SetSpec(clause.lookup.stem, kind, clause.lookup.members))
        if verdict.action == "limit":
            stem = METER + digest(f"{verdict.meter} {verdict.rate}")
            last.append(
                f"update @<{stem}> {{ {self._ip} saddr limit rate over {verdict.rate // 8} bytes/second }}"
            )
            sets.append(
                SetSpec(stem, f"type ipv{self.family}_addr; flags dynamic,timeout; timeout 10s", Members())
            )
        target = (
            f"goto {verdict.helper}" if verdict.helper else "accept" if verdict.action == "permit" else "drop"
        )
        for path, entered, leaves, transport, flags in product(
            _PATHS[match.paths],
            _interfaces("iifname", match.in_interfaces),
            _interfaces("oifname", match.out_interfaces),
            _transports(match),
            _flags(match.flags),
        ):
            text = " ".join([*path, *words, *entered, *leaves, *transport, *flags, *last, "counter", target])
            yield Line(text, tuple(sets))

    def reassembly(self) -> Line:
        return Line("ct state untracked continue")

    def batches(self, some: Sequence[Step], listing: Listing) -> list[Batch]:
        lines = [line for step in some for line in self._commands(step, listing)]
        if listing.chains and isinstance(some[0], steps.WriteFrame):  # waking a dormant table must be alone
            return [Batch("nft", lines[:1]), Batch("nft", lines[1:])]
        return [Batch("nft", lines)]

    def creation(self, step: steps.CreateSet) -> Batch:
        return Batch("nft", [f"add table {self.table}", *self._commands(step, Listing())])

    def removal(self, listing: Listing) -> list[Batch]:
        return [Batch("nft", [f"add table {self.table}", f"delete table {self.table}"])]

    def restoration(self, listing: Listing, writes_frame: bool) -> list[Batch]:
        if not listing.chains:
            return self.removal(listing)
        rules = {name: list[str]() for name in listing.chains}
        for name, _, rule in (row.partition(": ") for row in listing.frame):
            if rule and rule != listing.chains[name]:
                rules[name].append(rule)
        rules["rules"] = [rule.text for rule in listing.rules]
        rules["seal"] = [_commented(NewRule("continue", listing.seal))] if listing.seal else []
        new_hooks = [hook for hook in self._hooks() if listing.chains.get(hook) != _declaration(hook)]
        lines = [
            line for name in rules for line in self._chain(name, rules[name], listing.chains.get(name, ""))
        ]
        lines.sort(key=lambda line: line.startswith("add rule"))
        batches = [
            [f"flush chain {self.table} {hook}", f"delete chain {self.table} {hook}"] for hook in new_hooks
        ]
        batches += [lines] + [[f"add table {self.table} {{ flags dormant; }}"]] * ("dormant" in listing.frame)
        return [Batch("nft", each) for each in batches]

    def reversal(self, step: steps.AddElements | steps.DeleteElements) -> Batch:
        both: list[Step] = [steps.AddElements(*step), steps.DeleteElements(*step)]
        return self.batches(both if isinstance(step, steps.AddElements) else both[:1], Listing())[0]

    def script(self, batch: Batch) -> list[str]:
        return batch.lines

    def parse_listing(self, text: str) -> Listing:
        listing = Listing()
        text = text.partition(f"table {self.table} {{")[2].partition("\n}")[0]
        if dormant := "\n\tflags dormant" in text:
            listing.frame.append("dormant")
        for kind, name, body in _BLOCK.findall(text):
            if kind == "set":
                if self.stem_of(name):
                    size = re.search(r"size (\d+)", body)
                    listing.sets[name] = int(size[1]) if size else 0
                continue
            rows = [row.strip().partition(" # handle ") for row in body.splitlines()]
            listing.chains[name] = rows[0][0] if rows and rows[0][0].startswith("type ") else ""
            if name == "rules":
                listing.rules = [_listed(row, handle) for row, _, handle in rows]
            elif name == "seal":
                listing.seal = _listed(rows[0][0], "").comment if rows else ""
            else:
                listing.frame += (f"{name}: {row}" for row, _, _ in rows)
        listing.hooked = not dormant and all(
            listing.chains.get(hook) == _declaration(hook) and f"{hook}: jump rules" in listing.frame
            for hook in self._hooks()
        )
        return listing

    def parse_elements(self, text: str) -> dict[str, set[str]]:
        found = {}
        for block in text.split("\n\tset ")[1:]:
            listed = block[: block.index("\n\t}")].partition("elements = {")[2].rpartition("}")[0]
            found[block[: block.index(" ")]] = set(map(str.strip, listed.split(","))) - {""}
        return found

    def _hooks(self) -> tuple[str, ...]:
        hooks = {"ingress": ("prerouting", "output"), "egress": ("input", "forward", "output"), None: ()}
        return hooks[self.site.placement]

    def _commands(self, step: Step, listing: Listing) -> Iterator[str]:
        table = self.table
        match step:
            case steps.WriteFrame(helpers):
                yield from self._frame(helpers, listing)
            case steps.CreateSet(name, kind, size, _):
                yield f"add set {table} {name} {{ {kind}; size {size}; }}"
            case steps.AddElements(name, elements):
                yield f"add element {table} {name} {{ {','.join(elements)} }}"
            case steps.DeleteElements(name, elements):
                yield f"delete element {table} {name} {{ {','.join(elements)} }}"
            case steps.DestroySet(name):
                yield f"delete set {table} {name}"
            case steps.InsertRule(rule, _, None):
                yield f"add rule {table} rules {_commented(rule)}"
            case steps.InsertRule(rule, _, handle):
                yield f"insert rule {table} rules handle {handle} {_commented(rule)}"
            case steps.DeleteRule(_, handle):
                yield f"delete rule {table} rules handle {handle}"
            case steps.ReplaceRules(rules):
                yield f"flush chain {table} rules"
                yield from (f"add rule {table} rules {_commented(rule)}" for rule in rules)
            case steps.Seal(text):
                yield from self._chain("seal", [_commented(NewRule("continue", text))])

    def _chain(self, name: str, rules: list[str], declaration: str = "") -> Iterator[str]:
        yield f"add chain {self.table} {name}" + (declaration and f" {{ {declaration} }}")
        yield f"flush chain {self.table} {name}"
        yield from (f"add rule {self.table} {name} {rule}" for rule in rules)

    def _frame(self, helpers: frozenset[str], listing: Listing) -> Iterator[str]:
        yield f"add table {self.table}"
        yield f"add chain {self.table} rules"
        for name, declaration in listing.chains.items():
            if declaration and (name not in self._hooks() or declaration != _declaration(name)):
                yield f"delete chain {self.table} {name}"
        if helpers & {"refuse", "log_reject"}:
            icmp = "icmp" if self.family == 4 else "icmpv6"
            yield from self._chain(
                "refuse",
                ["meta l4proto tcp reject with tcp reset", f"reject with {icmp} type admin-prohibited"],
            )
        for action, target in (("permit", "accept"), ("deny", "drop"), ("reject", "goto refuse")):
            if f"log_{action}" in helpers:
                log = f'limit rate 10/second log prefix "{self.site.name} {action}: "'
                yield from self._chain(f"log_{action}", [log, target])
        for hook in self._hooks():
            exempt = (
                self._exemptions(leaving=hook == "output") if self.site.exempt and hook != "forward" else []
            )
            yield from self._chain(
                hook, [*(f"{rule} accept" for rule in exempt), "jump rules"], _declaration(hook)
            )

    def _exemptions(self, leaving: bool) -> list[str]:
        loopback = 'oif "lo"' if leaving else 'iif "lo"'
        if self.family == 4:
            reply = "udp sport 67 udp dport 68 fib daddr type { local, broadcast }"
            return [loopback, "udp sport 68 udp dport 67" if leaving else reply]
        return [
            loopback,
            "icmpv6 type 133-136 ip6 hoplimit 255",
            "icmpv6 type { 130, 131, 132, 143 } ip6 hoplimit 1 ip6 daddr ff00::/8",
            "udp sport 546 udp dport 547" if leaving else "udp dport 546 ip6 daddr fe80::/10",
        ]

    def _address(self, field: str, part: Part) -> str:
        if isinstance(part, Masked):
            value, mask = addresses.texts(self.family, part)
            return f"{self._ip} {field} & {mask} == {value}"
        return f"{self._ip} {field} {_one_of(addresses.describe(self.family, part))}"

    def _lookup(self, lookup: Lookup) -> tuple[str, str]:
        fields, types = [], []
        for field, length in (("saddr", lookup.key.source), ("daddr", lookup.key.destination)):
            if length:
                free = BITS[self.family] - length
                mask = (
                    f" & {addresses.text(self.family, addresses.netmask(self.family, free))}" if free else ""
                )
                fields.append(f"{self._ip} {field}{mask}")
                types.append(f"ipv{self.family}_addr")
        if lookup.key.service:
            fields += ("meta l4proto", "th dport")
            types += ("inet_proto", "inet_service")
        return f"{' . '.join(fields)} @<{lookup.stem}>", f"type {' . '.join(types)}"


def _declaration(hook: str) -> str:
    """After connection tracking (-200), and before destination NAT (-100)."""
    return f"type filter hook {hook} priority -150; policy accept;"


def _transports(match: Match) -> Iterator[list[str]]:
    if match.services is None:
        others = match.protocols_except
        yield [f"meta l4proto != {_one_of(map(str, others))}"] if others else []
    for protocol, ports in match.services or ():
        words, name = (
            [f"meta l4proto {NAMES[protocol] if protocol in (TCP, UDP) else protocol}"],
            NAMES.get(protocol),
        )
        if ports and protocol in WITH_TYPES:
            whole, codes = services.icmp_parts(ports)
            if whole:
                yield [f"{name} type {_one_of(ranges.describe(whole))}"]
            for kind, some in codes.items():
                yield [f"{name} type {kind} {name} code {_one_of(ranges.describe(some))}"]
            continue
        if protocol in WITH_PORTS and (ports or match.source_ports):
            sides = (("sport", match.source_ports), ("dport", ports))
            words = [
                f"{name} {field} {_one_of(ranges.describe(values))}" for field, values in sides if values
            ]
        yield words


def _flags(flags: int | None) -> list[list[str]]:
    if flags is None:
        return [[]]
    if flags == tcp_flags.ESTABLISHED:
        return [["tcp flags & (ack | rst) != 0"]]
    return [[f"tcp flags & {mask:#x} == {value:#x}"] for value, mask in tcp_flags.tests(flags)]


def _interfaces(field: str, chosen: Interfaces | None) -> Iterator[list[str]]:
    for name, holes in (chosen or EVERY).each():
        yield [f'{field} "{name}"'] * (name != "*") + [f'{field} != "{hole}"' for hole in holes]


def _one_of(values: Iterable[str]) -> str:
    listed = list(values)
    return listed[0] if len(listed) == 1 else f"{{ {', '.join(listed)} }}"


def _commented(rule: NewRule) -> str:
    return f'{rule.text} comment "{rule.comment}"'


def _listed(row: str, handle: str) -> ListedRule:
    comment, counter = _COMMENT.search(row), _COUNTER.search(row)
    hits = (int(counter[1]), int(counter[2])) if counter else (0, 0)
    return ListedRule(comment[1] if comment else "", _COUNTER.sub("counter", row), handle, *hits)
