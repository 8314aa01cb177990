"""An iptables chain, and all that it jumps to, as one first-match list."""

from typing import get_args

from agentsvc_policies.errors import quoted
from agentsvc_policies.importing import boxes
from agentsvc_policies.importing.boxes import ALL, Box
from agentsvc_policies.importing.common import Imported, choose, on_line, refusal, unsupported
from agentsvc_policies.importing.iptables_dump import BUILT_IN, Dump, Place, read_dump
from agentsvc_policies.importing.iptables_rules import LOGGING, ChainRule, RuleReader
from agentsvc_policies.model import Path

_ACTIONS = {"ACCEPT": "permit", "DROP": "deny", "REJECT": "reject"}
_PATHS: dict[str, set[Path]] = {
    "INPUT": {"delivered"},
    "FORWARD": {"forwarded"},
    "OUTPUT": {"originated"},
    "PREROUTING": {"delivered", "forwarded"},
    "POSTROUTING": {"forwarded", "originated"},
}
_REWRITING = {"DNAT", "REDIRECT", "NETMAP"}
_MOST_DEPTH = 100
_MOST_STEPS = 500_000


def read(text: str, name: str | None) -> Imported:
    dump = read_dump(text)
    places = _chosen(dump, name)
    result = Imported(
        _label(places[0]) + "-v6" * all(p.family == 6 for p in places), "both", _paths(dump, places)
    )
    if (
        "delivered" in result.paths
        and "forwarded" in result.paths
        and _rewrites(dump, places[0], "PREROUTING")
    ):
        result.note(
            "the dump rewrites destinations; `placement: ingress` matches before that, `egress` after"
        )
    elif ("delivered" in result.paths) != ("forwarded" in result.paths):
        result.note("its `path` needs a Linux device with `placement: egress`")
    if places[0].chain not in BUILT_IN:
        result.note("the conditions of the rules that jump to this chain are not part of it")
    for place in places:
        first = len(result.rules)
        _Walk(dump, place, result).run()
        _check_timing(dump, place, result, first)
    if dump.family_is_assumed:
        result.note("nothing names its IP family, so it is IPv4; for IPv6, start it with `# ip6tables-save`")
    if others := [_label(p) for p in _in_use(dump) if _label(p) != _label(places[0])]:
        result.note(f"other chains are not part of it: {', '.join(dict.fromkeys(others))}")
    return result


def _paths(dump: Dump, places: list[Place]) -> list[Path]:
    """Those of the built-in chains that lead to a chain. With none, it is not known what it is for."""
    found = {
        frozenset(
            path
            for hook, paths in _PATHS.items()
            if place.chain == hook or place.chain in dump.targets(place._replace(chain=hook))
            for path in paths
        )
        for place in places
    }
    if len(found) > 1:
        raise refusal(None, "IPv4 and IPv6 use this chain for different packets; import one dump at a time")
    paths = found.pop()
    return [path for path in get_args(Path) if path in paths] if len(paths) < len(get_args(Path)) else []


def _rewrites(dump: Dump, place: Place, hook: str) -> bool:
    return not _REWRITING.isdisjoint(dump.targets(Place(place.family, "nat", hook)))


def _check_timing(dump: Dump, place: Place, result: Imported, first: int) -> None:
    """A policy meets a packet after connection tracking and, if the device made it, before NAT."""
    if place.table == "nat":
        raise refusal(dump.chains[place].line, "the nat table sees only a connection's first packet")
    after_nat = place.table in ("filter", "security") or place.chain == "POSTROUTING"
    rewritten = after_nat and "originated" in result.paths and _rewrites(dump, place, "OUTPUT")
    for line, rule in zip(result.lines[first:], result.rules[first:], strict=True):
        if place.table == "raw" and "state" in rule:
            raise refusal(line, "the raw table comes before connection tracking, and a policy after it")
        if rewritten and any(key.startswith(("destination", "service", "out_interface")) for key in rule):
            cause = "nat:OUTPUT rewrites destinations before this rule sees them"
            raise refusal(line, f"{cause}, but a policy meets the device's own packets before NAT")


def _label(place: Place) -> str:
    return place.chain if place.table == "filter" else f"{place.table}:{place.chain}"


def _in_use(dump: Dump) -> list[Place]:
    return [
        p
        for p, chain in dump.chains.items()
        if p.chain in BUILT_IN and (chain.rows or chain.policy == "DROP")
    ]


def _chosen(dump: Dump, name: str | None) -> list[Place]:
    """One chain, in each family that has it."""
    if name:
        found = [p for p in dump.chains if name in (_label(p), f"{p.table}:{p.chain}")]
        found = found or [p for p in dump.chains if p.chain == name]
    else:
        found = [p for p in _in_use(dump) if p.table == "filter"] or _in_use(dump)
    if len({_label(place) for place in found}) != 1:
        offered = found or [p for p, chain in dump.chains.items() if chain.rows or chain.policy]
        raise choose("chain", None if found else name, map(_label, offered))
    return found


class _Walk:
    def __init__(self, dump: Dump, root: Place, result: Imported) -> None:
        self._dump, self._root, self._family, self._result = dump, root, root.family, result
        self._reader = RuleReader(root.family, dump.sets, root.chain)
        self._read: dict[str, list[ChainRule]] = {}
        self._logged: list[tuple[int, Box]] = []  # packets that a LOG rule has seen, and that may go on
        self._steps = 0

    def run(self) -> None:
        chain, default = self._dump.chains[self._root], None
        if self._root.chain in BUILT_IN:
            default = _ACTIONS[chain.policy or "ACCEPT"]
            if not chain.policy:
                self._result.note("the dump does not give the chain's policy; read as ACCEPT")
        if not self._follow((self._root.chain,), [ALL], default) and default:
            self._decide(ChainRule(chain.line, [ALL], "", False, "the chain's policy"), [ALL], default)
        if self._logged and not default:
            raise refusal(
                self._logged[0][0], "LOG has no equivalent for packets that the chain does not decide"
            )

    def _follow(self, path: tuple[str, ...], scope: list[Box], default: str | None) -> bool:
        """Add the last chain of `path`, for the packets in `scope`. Returns whether it decides them all.

        `default` is the verdict that awaits every packet that returns, if there is just one.
        """
        rules, decided, whole = self._rules(path[-1]), False, True
        for place, rule in enumerate(rules):
            with on_line(rule.line):
                packets = boxes.intersect(self._family, scope, rule.packets)
                self._count(len(scope) * len(rule.packets) + 1)
                returns = rule.goto or rule.target == "RETURN"
                settled = self._apply(
                    rule, packets, path, default if returns else _next(rules, place, default)
                )
                if returns and not settled and default:
                    self._decide(rule, packets, default)
                    settled = True
                elif returns and not settled:
                    scope, whole = boxes.subtract(self._family, scope, rule.packets), False
                decided |= whole and settled and rule.packets == [ALL]
        return decided

    def _apply(self, rule: ChainRule, packets: list[Box], path: tuple[str, ...], default: str | None) -> bool:
        """Returns whether all of `packets` now have a verdict."""
        is_chain = self._root._replace(chain=rule.target) in self._dump.chains
        if not is_chain and rule.target not in ("", "RETURN", *_ACTIONS, *LOGGING):
            raise unsupported("the target", rule.target)
        if not packets:
            self._result.note(f"line {rule.line} matches no packet that comes by way of {' > '.join(path)}")
        elif rule.target in _ACTIONS:
            self._decide(rule, packets, _ACTIONS[rule.target])
            return True
        elif is_chain:
            if rule.target in path or len(path) == _MOST_DEPTH:
                raise ValueError(f"the jump to {quoted(rule.target)} loops, or goes over {_MOST_DEPTH} deep")
            return self._follow((*path, rule.target), packets, default)
        elif rule.target in LOGGING:
            self._result.note("LOG became `log: true` on the rules that decide, without its prefix and rate")
            self._logged += ((rule.line, box) for box in packets)
        elif not rule.target:
            self._result.note("rules with no target only count packets, so they became no rule")
        return False

    def _decide(self, rule: ChainRule, packets: list[Box], action: str) -> None:
        family, logs = self._family, [box for _, box in self._logged]
        self._count(len(logs) * len(packets))
        if action == "reject":
            self._result.note(
                "reject answers with a TCP reset or ICMP 'prohibited', whatever --reject-with was"
            )
        for box in packets:
            covered = any(not boxes.subtract(family, [box], [log]) for log in logs)
            for logged in [box] if covered else boxes.intersect(family, [box], logs):
                fields = boxes.fields_of(family, logged) | {"log": True}
                self._result.add(rule.line, action, family, fields, rule.comment)
            if not covered:
                self._result.add(rule.line, action, family, boxes.fields_of(family, box), rule.comment)
        self._logged = [(line, log) for line, log in self._logged if boxes.subtract(family, [log], packets)]

    def _rules(self, chain: str) -> list[ChainRule]:
        if chain not in self._read:
            rows = self._dump.chains[self._root._replace(chain=chain)].rows
            self._read[chain] = list(map(self._reader.read, rows))
        return self._read[chain]

    def _count(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise ValueError(f"following the jumps takes more than {_MOST_STEPS:,} steps")


def _next(rules: list[ChainRule], place: int, default: str | None) -> str | None:
    """The verdict of all the packets that get past `place`, if they have just one."""
    if place + 1 == len(rules):
        return default
    return _ACTIONS.get(rules[place + 1].target) if rules[place + 1].packets == [ALL] else None
