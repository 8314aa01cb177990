"""Making a Linux device hold its policies."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from agentsvc_drivers.device import Device
from agentsvc_drivers.driver import Driver, Facts, RuleHits, Spent, Work
from agentsvc_drivers.errors import Unreachable
from agentsvc_drivers.linux import logins, preload, read_back
from agentsvc_drivers.linux.facts import read_facts
from agentsvc_drivers.linux.revert import RevertTimer
from agentsvc_drivers.linux.scan import scan_set
from agentsvc_drivers.linux.tools import SLOWEST_ENTRIES_A_SECOND, Expectation, Tools
from agentsvc_drivers.shell import Shell
from agentsvc_drivers.threads import compute
from agentsvc_drivers.transports.stream import Traffic
from agentsvc_policies.addresses import FAMILIES
from agentsvc_policies.linux import compiler, planner
from agentsvc_policies.linux.layout import Layout, Segment, is_long_block
from agentsvc_policies.linux.lines import LIST, METER, Site
from agentsvc_policies.linux.planner import Held, HeldSet
from agentsvc_policies.linux.steps import DestroySet, Dialect, Step
from agentsvc_policies.model import Policy


@dataclass(eq=False)
class _Firewall:
    """One IP family of the device."""

    dialect: Dialect
    layout: Layout
    held: Held = field(default_factory=Held)
    unsettled: bool = True  # what is wanted, or what is held, has changed since they last were equal
    entries: int = 0
    depth: int = 0
    built: Segment | None = None  # of the policy that is being prepared
    preloaded: dict[str, HeldSet | None] = field(default_factory=dict)  # its sets; None while one is filled


@dataclass
class LinuxPlan:
    parts: dict[_Firewall, planner.Plan]
    entries: int
    verified: set[_Firewall] = field(default_factory=set)  # read back along with their push

    @property
    def is_empty(self) -> bool:
        return not any(part.transactions for part in self.parts.values())

    @property
    def added(self) -> int:
        return sum(part.added for part in self.parts.values())

    @property
    def removed(self) -> int:
        return sum(part.removed for part in self.parts.values())

    @property
    def peak(self) -> int:
        return self.entries if self.added > self.removed else 0


class LinuxDriver(Driver[LinuxPlan]):
    def __init__(self, device: Device, site: Site, dialect: type[Dialect], tools: type[Tools[Any]]) -> None:
        self._device, self._tools_kind = device, tools
        self._session: tuple[Shell, Tools[Any], str] | None = None
        self._facts: Facts | None = None
        self._timer, self._is_bound = RevertTimer(device, site.name), site.placement is not None
        self._prepared: Policy | None = None
        self._suspects: defaultdict[str, set[str]] = defaultdict(set)  # by set; what a scan found odd
        self._firewalls = [_Firewall(each := dialect(site, family), Layout(each)) for family in FAMILIES]
        for firewall in self._firewalls:
            firewall.layout.stand_by()

    @property
    def _tools(self) -> Tools[Any]:
        if self._session is None:
            raise Unreachable("not connected")
        return self._session[1]

    @property
    def _shell(self) -> Shell:
        if self._session is None:
            raise Unreachable("not connected")
        return self._session[0]

    async def connect(self) -> None:
        shell = await Shell.open(self._device)
        try:
            tools = await self._tools_kind.open(shell, self._device.sudo)
            self._session = shell, tools, await tools.version()
        except BaseException:
            await shell.close()
            raise

    async def end_logins(self, addresses: Sequence[str]) -> None:
        await logins.end_others(self._shell, self._device.tag)

    async def take_charge(self) -> None:
        await self._timer.stop_strays(self._shell)

    async def scan(self) -> None:
        async with self._second_session() as (_, tools):
            for dialect, sets in [(firewall.dialect, firewall.held.sets) for firewall in self._firewalls]:
                for name, held in sets.items():
                    if dialect.role_of(name) != METER and held.size > 0:
                        await scan_set(tools, dialect, name, held.elements, self._suspects[name])

    def would_prepare(self, policy: Policy) -> bool:
        return is_long_block(policy)

    async def prepare(self, policy: Policy) -> Spent:
        started, session, filled = time.perf_counter(), self._session, []
        for firewall in self._firewalls:
            firewall.built = await asyncio.to_thread(firewall.layout.build, policy)
        compiled = time.perf_counter()
        async with self._second_session() as (shell, tools):
            for firewall in self._firewalls:
                dialect, lines = firewall.dialect, firewall.built.lines() if firewall.built else ()
                for spec in {spec.stem: spec for line in lines for spec in line.sets}.values():
                    if spec.role == LIST and preload.is_worth_it(dialect, firewall.held, spec):
                        name = await preload.free_name(tools, dialect, spec)
                        firewall.preloaded[name] = None
                        state = await preload.fill(
                            tools, dialect, name, spec, lambda: self._session is session
                        )
                        filled.append((firewall, name, spec, state))
            pushed = time.perf_counter()
            for firewall, name, spec, state in filled:
                await tools.expect_filled(firewall.dialect, name, preload.chunks(spec), len(state.elements))
                firewall.preloaded[name] = state
            self._prepared = policy
            seconds = {
                "compile": compiled - started,
                "push": pushed - compiled,
                "verify": time.perf_counter() - pushed,
            }
            return Spent(seconds, shell.stream.traffic())

    def abandon(self) -> None:
        self._prepared = None
        for firewall in self._firewalls:
            firewall.built, firewall.preloaded = None, {}

    @asynccontextmanager
    async def _second_session(self) -> AsyncIterator[tuple[Shell, Tools[Any]]]:
        shell = await Shell.open(self._device)
        try:
            yield shell, await self._tools_kind.open(shell, self._device.sudo)
        finally:
            await shell.close()

    async def close(self) -> None:
        session, self._session = self._session, None
        if session:
            await session[0].close()

    def traffic(self) -> Traffic:
        return self._session[0].stream.traffic() if self._session else Traffic()

    async def facts(self) -> Facts:
        assert self._session
        shell, _, software = self._session
        self._facts = await read_facts(shell, self._device, software, self._facts)
        return self._facts

    async def read(self, thorough: bool) -> bool:
        for firewall in self._firewalls:
            dialect, known = firewall.dialect, {} if thorough else dict(firewall.held.sets)
            listing = await self._tools.listing(dialect)
            for name, held in list(known.items()):  # a sample shows a set that has been emptied
                odd = {*self._suspects[name], *planner.sample(held.elements)}
                self._suspects[name].clear()
                sample = Expectation(name, odd & held.elements, odd - held.elements)
                if name not in listing.sets or (odd and await self._tools.unmet(dialect, [sample])):
                    del known[name]
            listing.sets = {n: size for n, size in listing.sets.items() if n not in firewall.preloaded}
            known |= {name: HeldSet(-1, set()) for name in listing.sets.keys() - listing.used}
            names = [n for n in listing.sets if n not in known and dialect.role_of(n) != METER]
            weight = min(sum(listing.sets[name] for name in names), 1 << 21)
            found = await self._tools.elements(dialect, names, weight) if names else {}
            sets = {n: known.get(n) or HeldSet(size, found.get(n, set())) for n, size in listing.sets.items()}
            firewall.held, firewall.unsettled = Held(listing, sets), True
        return any(firewall.held.listing.chains for firewall in self._firewalls)

    def put(self, name: str, policy: Policy | None) -> None:
        is_prepared = policy is not None and policy == self._prepared
        for firewall in self._firewalls:
            firewall.unsettled |= firewall.layout.put(name, policy, firewall.built if is_prepared else None)
            if is_prepared:
                firewall.held.sets = firewall.held.sets | {n: s for n, s in firewall.preloaded.items() if s}
        if is_prepared:
            self.abandon()

    def work(self, plan: LinuxPlan) -> Work:
        parts = plan.parts.values()
        lines, edits = sum(part.lines for part in parts), sum(part.edits for part in parts)
        if self._is_bound and any(part.risk for part in parts):
            kind = "timed"
        else:
            kind = "rules" if edits else "elements" if lines else "none" if plan.is_empty else "cleanup"
        return Work(
            kind,
            lines,
            edits,
            sum(len(plan.parts[f].rules) if f in plan.parts else f.depth for f in self._firewalls),
        )

    def plan(self) -> LinuxPlan:
        parts = {f: planner.plan(f.dialect, f.held, f.layout.lines()) for f in self._firewalls if f.unsettled}
        return LinuxPlan(parts, sum(parts.get(f, f).entries for f in self._firewalls))

    def commands(self, plan: LinuxPlan) -> list[str]:
        return [line for f, part in plan.parts.items() for line in compiler.script(f.dialect, part, f.held)]

    async def push(self, plan: LinuxPlan) -> None:
        if self._timer.is_armed or not all(part.is_short_edit for part in plan.parts.values()):
            return await self._push_in_steps(plan)
        for firewall, part in plan.parts.items():
            for steps in part.transactions:
                [batch] = firewall.dialect.batches(steps, firewall.held.listing)
                await read_back.verify(self._tools, firewall.dialect, firewall.held, part, after=batch)
                plan.verified.add(firewall)

    async def _push_in_steps(self, plan: LinuxPlan) -> None:
        for firewall, part in plan.parts.items():
            known = firewall.held.listing
            if part.writes_rules or part.writes_frame:  # edits name rules by position, and rely on exemptions
                read_back.expect_same(
                    known, await self._tools.listing(firewall.dialect, known if known.chains else None)
                )
        if self._is_bound and (risk := frozenset[str]().union(*(part.risk for part in plan.parts.values()))):
            weight = plan.added + plan.removed
            undo = await compute(
                weight,
                lambda: [b for f, part in plan.parts.items() for b in part.undo(f.dialect, f.held.listing)],
            )
            await self._timer.arm(
                self._shell, risk, self._tools.script(undo), weight / SLOWEST_ENTRIES_A_SECOND
            )
        transactions = [(f, part, steps) for f, part in plan.parts.items() for steps in part.transactions]
        await self._load([each for each in transactions if not isinstance(each[2][0], DestroySet)])
        if self._timer.is_armed:
            await self._timer.confirm(self._shell)
        await self._load([each for each in transactions if isinstance(each[2][0], DestroySet)])

    async def _load(self, transactions: Sequence[tuple[_Firewall, planner.Plan, list[Step]]]) -> None:
        for firewall, part, steps in transactions:
            batches = partial(firewall.dialect.batches, steps, firewall.held.listing)
            for batch in await compute(part.added + part.removed, batches):
                await self._tools.load(batch)

    async def verify(self, plan: LinuxPlan) -> None:
        for firewall, part in plan.parts.items():
            if firewall not in plan.verified:
                await read_back.verify(self._tools, firewall.dialect, firewall.held, part)
        await compute(plan.added + plan.removed, lambda: self.settle(plan))

    def settle(self, plan: LinuxPlan) -> None:
        for firewall, part in plan.parts.items():
            part.settle(firewall.held)
            firewall.unsettled, firewall.entries, firewall.depth = False, part.entries, len(part.rules)

    async def hits(self) -> list[RuleHits]:
        listings = [await self._tools.listing(f.dialect, f.held.listing) for f in self._firewalls]
        return [
            RuleHits(rule.comment.partition(" ")[0], rule.text, rule.packets, rule.bytes)
            for listing in listings
            for rule in listing.rules
        ]

    async def release(self) -> None:
        await self.take_charge()
        for firewall in self._firewalls:
            for batch in firewall.dialect.removal(await self._tools.listing(firewall.dialect)):
                await self._tools.load(batch)
            firewall.held, firewall.unsettled = Held(), True
