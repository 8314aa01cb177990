"""The iptables dialect: chains of our own in the mangle table, and ipsets.

In mangle, a deny comes before Docker's and ufw's rules and a permit overrides none of them. REJECT
works only in the filter table, so a rejected packet is marked, and answered there. The security table
drops it if some other rule in filter accepted it first.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, product

from agentsvc_policies.addresses import BITS, Family
from agentsvc_policies.errors import at
from agentsvc_policies.linux import iptables_matches, iptables_paths, steps
from agentsvc_policies.linux.lines import LIST, Clause, Line, SetSpec, Site, digest
from agentsvc_policies.linux.steps import Batch, Dialect, ListedRule, Listing, NewRule, Step
from agentsvc_policies.model import Path, Policy
from agentsvc_policies.services import NAMES

_MARK = "0xa9e50000/0xffff0000"
_FILTER_HOOKS = ("INPUT", "FORWARD", "OUTPUT")
_ENTRIES: dict[str, Path] = {"in": "delivered", "through": "forwarded", "out": "originated"}
_SET_SIZE = 1 << 26  # only a limit: an ipset grows as it fills
# ipset asks the kernel for a set's type before every line, unless the same input has declared the set.
_MANY = 200  # elements; from here on, an existing set is declared again, which changes nothing
_MOST_SEALS = 8  # a new one is appended, since deleting any rule waits about 10 ms for the kernel
_RULE = re.compile(r"(?:\[(\d+):(\d+)\] )?(-A (\S+) .*)")
_COMMENT = re.compile(r'--comment "([^"]*)"')


class Iptables(Dialect):
    keys_on_pairs = False  # hash:net,net is missing from some kernels

    def __init__(self, site: Site, family: Family) -> None:
        super().__init__(site, family)
        self.tool = "iptables" if family == 4 else "ip6tables"
        self._prefix = f"{site.name}-"
        self._rules = f"{self._prefix}rules"

    @classmethod
    def check(cls, policy: Policy) -> None:
        for rule in policy.rules:
            with at("rules", rule.written.start):
                iptables_matches.check(rule.match)

    def prefixes(self, starts: list[str], length: int) -> list[str]:
        return starts if length == BITS[self.family] else [f"{start}/{length}" for start in starts]

    def element(self, addresses: Sequence[str], service: tuple[int, int] | None) -> str:
        return ",".join([*addresses, *([f"{NAMES[service[0]]}:{service[1]}"] if service else [])])

    def set_size(self, stem: str, count: int) -> int:
        return _SET_SIZE

    def lines(self, clause: Clause) -> Iterator[Line]:
        verdict, match, lookup = clause.verdict, clause.match, clause.lookup
        fields = iptables_matches.fields(match, clause.direction, self.site.outside, self.family)
        if lookup:
            flags = ("src" if lookup.key.source else "dst") + (",dst" if lookup.key.service else "")
            spec = SetSpec(lookup.stem, _set_type(lookup.key.service), lookup.members)
            fields.append([(f"-m set --match-set <{lookup.stem}> {flags}", (spec,))])
        if verdict.action == "limit":  # the kernel keeps the old rate under an old name
            name = digest(f"{self.site.name} {verdict.meter} {verdict.rate}")
            limit = f"--hashlimit-above {verdict.rate // 8}b/s --hashlimit-mode srcip --hashlimit-name {name}"
            fields.append([(f"-m hashlimit {limit}", ())])
        target = "-j RETURN" if verdict.action == "permit" else "-j DROP"
        fields.append([(f"-g {self._prefix}{verdict.helper}" if verdict.helper else target, ())])
        for choices in product(*fields):
            text = " ".join(text for text, _ in choices if text)
            sets = tuple(spec for _, specs in choices for spec in specs)
            yield Line(text, sets, (iptables_paths.HELPER,) if match.paths else ())

    def reassembly(self) -> Line:
        return Line("-m conntrack --ctstate UNTRACKED")

    def batches(self, some: Sequence[Step], listing: Listing) -> list[Batch]:
        batches = []
        for for_sets, alike in groupby(some, key=lambda step: isinstance(step, steps.SetStep)):
            if for_sets:
                batches.append(Batch("ipset", self._set_lines(alike)))
            else:
                batches.append(
                    self._restore([row for step in alike for row in self._commands(step, listing)])
                )
        return batches

    def creation(self, step: steps.CreateSet) -> Batch:
        return self.batches([step], Listing())[0]

    def removal(self, listing: Listing) -> list[Batch]:
        rows = list(self._unhook(listing))
        for verb in ("-F", "-X"):
            for name, tables in listing.chains.items():
                rows += ((table, f"{verb} {self._prefix}{name}") for table in tables.split())
        batches = [self._restore(rows)] if rows else []
        return batches + (
            [Batch("ipset", [f"destroy {name}" for name in listing.sets])] if listing.sets else []
        )

    def restoration(self, listing: Listing, writes_frame: bool) -> list[Batch]:
        rows = [
            (table, f":{self._prefix}{name} - [0:0]")
            for name, tables in listing.chains.items()
            for table in tables.split()
        ]
        rows += (("mangle", rule.text) for rule in listing.rules)
        rows += self._commands(steps.Seal(listing.seal), listing) if listing.seal else ()
        hooks = [("mangle", "first", f"{hook} -j {chain}") for hook, chain in self._hooks()] * writes_frame
        old_hooks = []
        for table, place, _, rule in (row.split(" ", 3) for row in listing.frame):
            if rule.startswith(self._prefix):
                rows.append((table, f"-A {rule}"))
            elif writes_frame:
                old_hooks.append((table, place, rule))
        batches = [self._restore(list(dict.fromkeys(rows)))] if rows else []
        # Any one of these hooks may be absent, which fails its batch alone.
        gone = dict.fromkeys((table, f"-D {rule}") for table, _, rule in (*hooks, *old_hooks))
        back = [(table, f"{'-A' if place == 'late' else '-I'} {rule}") for table, place, rule in old_hooks]
        batches += (self._restore([row]) for row in gone)
        return batches + ([self._restore(back[::-1])] if back else [])

    def reversal(self, step: steps.AddElements | steps.DeleteElements) -> Batch:
        verb = "del" if isinstance(step, steps.AddElements) else "add"
        return Batch("ipset", [f"{verb} {step.name} {element} -exist" for element in step.elements])

    def script(self, batch: Batch) -> list[str]:
        return [f"{'ipset restore' if batch.tool == 'ipset' else batch.tool} <<'END'", *batch.lines, "END"]

    def parse_listing(self, text: str) -> Listing:
        """Read the output of iptables-save, and of `ipset list -name` if that follows."""
        listing, table = Listing(), ""
        overtaken: set[str] = set()  # built-in mangle chains in which a foreign rule has been seen
        for row in text.splitlines():
            if row.startswith("*"):
                table = row[1:]
            elif row.startswith(f":{self._prefix}"):
                name = row.split()[0].removeprefix(f":{self._prefix}")
                listing.chains[name] = f"{listing.chains.get(name, '')} {table}"
            elif self.stem_of(row):
                listing.sets[row] = _SET_SIZE
            elif found := _RULE.match(row):
                packets, size, rule, chain = found.groups("0")
                comment = named[1] if (named := _COMMENT.search(rule)) else ""
                if chain == self._rules:
                    listing.rules.append(ListedRule(comment, rule, "", int(packets), int(size)))
                elif chain == f"{self._prefix}seal":
                    listing.seal, listing.seals = comment, listing.seals + 1
                elif chain.startswith(self._prefix) or rule.split()[-1].startswith(self._prefix):
                    late = table == "mangle" and chain in overtaken
                    listing.frame.append(f"{table} {'late' if late else 'first'} {rule}")
                elif table == "mangle" and not rule.split()[-1].startswith("agentsvc"):
                    overtaken.add(chain)
        listing.frame.sort(key=lambda row: row.split()[0])
        listing.hooked = all(f"mangle first -A {hook} -j {to}" in listing.frame for hook, to in self._hooks())
        return listing

    def parse_elements(self, text: str) -> dict[str, set[str]]:
        found = {}
        for block in f"\n{text}".split("\ncreate ")[1:]:
            elements = found[block[: block.index(" ")]] = set[str]()
            for some in self.elements_in(block):
                elements.update(some)
        return found

    @staticmethod
    def elements_in(saved: str) -> Iterator[list[str]]:
        """Those of one set, a few thousand at a time, so that other threads can run in between."""
        start = saved.find("\n") + 1
        while 0 < start < len(saved):
            stop = saved.find("\n", start + 200_000) + 1 or len(saved)
            yield saved[start:stop].split()[2::3]
            start = stop

    def _hooks(self) -> list[tuple[str, str]]:
        hooks = {
            "ingress": [("PREROUTING", "in"), ("OUTPUT", "out")],
            "egress": [("INPUT", "in"), ("FORWARD", "through"), ("OUTPUT", "out")],
            None: [],
        }
        return [(hook, self._prefix + chain) for hook, chain in hooks[self.site.placement]]

    def _restore(self, rows: list[tuple[str, str]]) -> Batch:
        """Each table commits alone, so mangle, which sets the mark that the others act on, goes last."""
        tables: defaultdict[str, list[str]] = defaultdict(list)
        for table, row in rows:
            tables[table].append(row)
        lines: list[str] = []
        for table in sorted(tables, key=lambda table: table == "mangle"):
            lines += (f"*{table}", *sorted(tables[table], key=lambda row: row[0] != ":"), "COMMIT")
        return Batch(f"{self.tool}-restore --wait --noflush", lines)

    def _set_lines(self, some: Iterable[Step]) -> list[str]:
        lines, created = list[str](), set()
        for step in some:
            match step:
                case steps.CreateSet(name, kind, _, filling):  # to grow, it would be copied
                    lines.append(self._declaration(name, kind, max(4096, filling)))
                    created.add(name)
                case steps.AddElements(name, elements) | steps.DeleteElements(name, elements):
                    if len(elements) > _MANY and name not in created and self.role_of(name) == LIST:
                        kind = _set_type(has_service="," in next(iter(elements)))
                        lines.append(f"{self._declaration(name, kind, 64)} -exist")
                    verb = "add" if isinstance(step, steps.AddElements) else "del"
                    lines += map(f"{verb} {name} ".__add__, elements)
                case steps.DestroySet(name):
                    lines.append(f"destroy {name}")
        return lines

    def _declaration(self, name: str, kind: str, buckets: int) -> str:
        family = "inet" if self.family == 4 else "inet6"
        return f"create {name} {kind} family {family} hashsize {buckets} maxelem {_SET_SIZE}"

    def _commands(self, step: Step, listing: Listing) -> Iterator[tuple[str, str]]:
        match step:
            case steps.WriteFrame(helpers):
                yield from self._frame(helpers, listing)
            case steps.InsertRule(rule, _, None):
                yield "mangle", f"-A {self._rules} {_commented(rule)}"
            case steps.InsertRule(rule, position, _):
                yield "mangle", f"-I {self._rules} {position + 1} {_commented(rule)}"
            case steps.DeleteRule(position, _):
                yield "mangle", f"-D {self._rules} {position + 1}"
            case steps.ReplaceRules(rules):
                yield from self._chain("mangle", "rules", [_commented(rule) for rule in rules])
            case steps.Seal(text):
                emptying, seal = self._chain("mangle", "seal", [_commented(NewRule("-j RETURN", text))])
                yield from [seal] if 0 < listing.seals < _MOST_SEALS else [emptying, seal]

    def _chain(self, table: str, name: str, rules: list[str]) -> Iterator[tuple[str, str]]:
        yield table, f":{self._prefix}{name} - [0:0]"
        yield from ((table, f"-A {self._prefix}{name} {rule}") for rule in rules)

    def _unhook(self, listing: Listing) -> Iterator[tuple[str, str]]:
        for table, _, _, rule in (row.split(" ", 3) for row in listing.frame):
            if not rule.startswith(self._prefix):
                yield table, f"-D {rule}"

    def _frame(self, helpers: frozenset[str], listing: Listing) -> Iterator[tuple[str, str]]:
        yield from self._unhook(listing)
        if "rules" not in listing.chains:
            yield from self._chain("mangle", "rules", [])
        if helpers & {"refuse", "log_reject"}:
            yield from self._refusal()
        ends = {"permit": "-j RETURN", "deny": "-j DROP", "reject": f"-g {self._prefix}refuse"}
        for action, end in ends.items():
            if f"log_{action}" in helpers:
                log = f'-m limit --limit 10/second -j LOG --log-prefix "{self.site.name} {action}: "'
                yield from self._chain("mangle", f"log_{action}", [log, end])
        flips = iptables_paths.chains(self._rules)
        marks = iptables_paths.HELPER in helpers or flips.keys() & listing.chains  # old rules may need them
        for name, rules in flips.items() if marks else ():
            yield from self._chain("mangle", name, rules)
        for name, path in _ENTRIES.items():
            exempt = self._exemptions(name == "out") if self.site.exempt and name != "through" else []
            rules = [f"{rule} -j RETURN" for rule in exempt]
            rules += iptables_paths.entry(path, self._prefix) if marks else ()
            yield from self._chain("mangle", name, [*rules, f"-j {self._rules}"])
        yield from (("mangle", f"-I {hook} -j {chain}") for hook, chain in self._hooks())

    def _refusal(self) -> Iterator[tuple[str, str]]:
        prohibited = "icmp-admin-prohibited" if self.family == 4 else "icmp6-adm-prohibited"
        answers = ["-p tcp -j REJECT --reject-with tcp-reset", f"-j REJECT --reject-with {prohibited}"]
        yield from self._chain("mangle", "refuse", [f"-j MARK --set-xmark {_MARK}", "-j ACCEPT"])
        yield from self._chain("filter", "refuse", answers)
        yield from self._chain("security", "refuse", ["-j DROP"])
        for table, hook in product(
            ("filter", "security", "mangle"), _FILTER_HOOKS if self.site.placement else ()
        ):
            yield (
                table,
                f"-I {hook} -m mark --mark {_MARK} -j {self._prefix}refuse",
            )  # in mangle: keep the mark

    def _exemptions(self, leaving: bool) -> list[str]:
        loopback = "-o lo" if leaving else "-i lo"
        if self.family == 4:
            reply = "-p udp --sport 67 --dport 68 -m addrtype --dst-type LOCAL,BROADCAST"
            return [loopback, "-p udp --sport 68 --dport 67" if leaving else reply]
        return [
            loopback,
            *(f"-p icmpv6 --icmpv6-type {kind} -m hl --hl-eq 255" for kind in (133, 134, 135, 136)),
            *(f"-d ff00::/8 -p icmpv6 --icmpv6-type {kind} -m hl --hl-eq 1" for kind in (130, 131, 132, 143)),
            "-p udp --sport 546 --dport 547" if leaving else "-d fe80::/10 -p udp --dport 546",
        ]


def _set_type(has_service: bool) -> str:
    return "hash:net,port" if has_service else "hash:net"


def _commented(rule: NewRule) -> str:
    return f'-m comment --comment "{rule.comment}" {rule.text}'
