"""The entries that a router should hold, and which of them have changed."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from agentsvc_policies.addresses import FAMILIES, Family
from agentsvc_policies.composition import EXEMPT
from agentsvc_policies.ios import compiler
from agentsvc_policies.ios.compiler import Run
from agentsvc_policies.ios.entries import identity
from agentsvc_policies.model import Direction, Policy

ADOPTED, REST = "(adopted)", "(the rest)"

Rank = tuple[int, int, str, int]  # never falls along a list


class Claim(NamedTuple):
    """One run of one policy. Of the claims on an entry, the least is the one that a list holds."""

    place: Rank
    direction: Direction
    is_block: bool
    logs: bool

    @property
    def owner(self) -> str:
        return self.place[2]

    @property
    def rank(self) -> Rank:
        """The blocks of one priority share theirs."""
        return (self.place[0], 0, "", 0) if self.is_block else self.place


Claims = tuple[Claim, ...]  # in order


class Layout:
    def __init__(self) -> None:
        self._policies: dict[str, tuple[Policy, dict[Family, list[Run]]]] = {}
        self._block_runs: Counter[tuple[Family, Rank, bool]] = Counter()
        self.dhcp_addresses: tuple[str, ...] | None = None  # None if the router is no DHCP client
        # By each entry's identity: its claims now, and those at the last `settle` if they were others.
        self.claims: dict[Family, dict[str, Claims]] = {family: {} for family in FAMILIES}
        self.changed: dict[Family, dict[str, Claims]] = {family: {} for family in FAMILIES}

    def put(self, name: str, policy: Policy | None) -> set[Family]:
        """Replace or remove a policy. Returns the families in which it had or has entries."""
        before = {family: self._claimed(name, family) for family in FAMILIES}
        if policy:
            self._policies[name] = policy, {family: compiler.runs(policy, family) for family in FAMILIES}
        else:
            self._policies.pop(name, None)
        touched = set()
        for family, old in before.items():
            new = self._claimed(name, family)
            for claim in old.keys() | new.keys():
                touched.add(family)
                had, has = set(old.get(claim, ())), set(new.get(claim, ()))
                self._toggle(family, claim, had ^ has)
                if claim.is_block:
                    self._block_runs[family, claim.rank, claim.logs] += bool(has) - bool(had)
        return touched

    def settle(self, families: Collection[Family]) -> None:
        self.changed |= {family: {} for family in families}

    def is_one_run(self, family: Family, rank: Rank) -> bool:
        """Not so for blocks of which only some log: their names decide whether a packet is logged."""
        return not (self._block_runs[family, rank, True] and self._block_runs[family, rank, False])

    def standing(self, family: Family, adopting: bool) -> list[str]:
        return compiler.standing_exemptions(family, self.dhcp_addresses, adopting)

    def runs(self, family: Family, direction: Direction, adopted: Sequence[str] = ()) -> list[Run]:
        """One list. An adopted list ends it, and keeps its implicit deny; otherwise the rest is permitted."""
        tail = [Run(ADOPTED, [entry]) for entry in adopted] or [Run(REST, [compiler.permit_the_rest(family)])]
        standing = Run(EXEMPT, self.standing(family, bool(adopted)))
        return compiler.without_duplicates((standing, *self._policy_runs(family, direction), *tail))

    def sample(self, name: str, most: int) -> list[str]:
        """All of a short policy's entries, or a spread of a long one's."""
        by_family = self._policies[name][1].values() if name in self._policies else ()
        entries = [entry for runs in by_family for run in runs for entry in run.entries]
        return entries[:: len(entries) // most + 1]

    def owner(self, family: Family, entry: str) -> str | None:
        """The first policy that has the entry."""
        claims = self.claims[family].get(identity(entry))
        return claims[0].owner if claims else None

    def _claimed(self, name: str, family: Family) -> dict[Claim, list[str]]:
        if name not in self._policies:
            return {}
        policy, runs = self._policies[name]
        claimed = {}
        for index, (_, entries) in enumerate(runs[family]):
            logs = entries[0].endswith(" log")
            claim = Claim((*policy.order, index), policy.direction, policy.is_block, logs)
            claimed[claim] = list(map(identity, entries)) if logs else entries
        return claimed

    def _toggle(self, family: Family, claim: Claim, keys: set[str]) -> None:
        """Lift the claim where it stands, and make it where it does not."""
        claims, changed, alone = self.claims[family], self.changed[family], (claim,)
        for key in keys:
            old = claims.pop(key, ())
            new = alone if not old else () if old == alone else tuple(sorted({claim} ^ set(old)))
            if new:
                claims[key] = new
            if changed.setdefault(key, old) == new:
                del changed[key]

    def _policy_runs(self, family: Family, direction: Direction) -> Iterator[Run]:
        """Neighbouring blocks of one priority share a run, so that their entries may stand in any order."""
        pool, kind = Run("", []), None
        for policy, runs in sorted(self._policies.values(), key=lambda each: each[0].order):
            for run in runs[family] if policy.direction in ("both", direction) else ():
                own = (policy.priority, run.entries[0].endswith(" log")) if policy.is_block else None
                if own is None or own != kind:
                    yield pool
                    pool, kind = Run(run.owner, []), own
                pool.entries.extend(run.entries)
        yield pool
