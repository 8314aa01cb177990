"""The entries that a router should hold."""

from collections.abc import Iterator, Sequence

from agentsvc_policies.addresses import FAMILIES, Family
from agentsvc_policies.composition import EXEMPT
from agentsvc_policies.ios import compiler
from agentsvc_policies.ios.compiler import Run
from agentsvc_policies.model import Direction, Policy

ADOPTED, REST = "(adopted)", "(the rest)"


class Layout:
    def __init__(self) -> None:
        self._policies: dict[str, tuple[Policy, dict[Family, list[Run]]]] = {}
        self.dhcp_addresses: tuple[str, ...] | None = None  # None if the router is no DHCP client

    def put(self, name: str, policy: Policy | None) -> set[Family]:
        """Replace or remove a policy. Returns the families in which it had or has entries."""
        versions = [self._policies.pop(name)[1]] if name in self._policies else []
        if policy:
            self._policies[name] = policy, {family: compiler.runs(policy, family) for family in FAMILIES}
            versions.append(self._policies[name][1])
        return {family for runs in versions for family in FAMILIES if runs[family]}

    def runs(self, family: Family, direction: Direction, adopted: Sequence[str] = ()) -> list[Run]:
        """One list. An adopted list ends it, and keeps its implicit deny; otherwise the rest is permitted."""
        tail = [Run(ADOPTED, [entry]) for entry in adopted] or [Run(REST, [compiler.permit_the_rest(family)])]
        standing = Run(EXEMPT, compiler.standing_exemptions(family, self.dhcp_addresses, bool(adopted)))
        return compiler.without_duplicates((standing, *self._policy_runs(family, direction), *tail))

    def sample(self, name: str, most: int) -> list[str]:
        """All of a short policy's entries, or a spread of a long one's."""
        by_family = self._policies[name][1].values() if name in self._policies else ()
        entries = [entry for runs in by_family for run in runs for entry in run.entries]
        return entries[:: len(entries) // most + 1]

    def owners(self, family: Family) -> dict[str, str]:
        """For each entry, the first policy that has it."""
        ordered = sorted(self._policies.values(), key=lambda each: each[0].order, reverse=True)
        return {entry: run.owner for _, runs in ordered for run in runs[family] for entry in run.entries}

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
