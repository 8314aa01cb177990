"""Making a Linux device hold its policies."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from agentsvc_drivers.device import Device
from agentsvc_drivers.driver import Driver, Facts, RuleHits
from agentsvc_drivers.errors import Drifted, Refused, Unreachable, Unusable, one_line
from agentsvc_drivers.linux.revert import RevertTimer
from agentsvc_drivers.linux.scan import scan_set
from agentsvc_drivers.linux.tools import SLOWEST_ENTRIES_A_SECOND, Expectation, Tools
from agentsvc_drivers.own_connection import own_connection
from agentsvc_drivers.shell import Shell
from agentsvc_drivers.threads import compute
from agentsvc_drivers.transports.stream import Traffic
from agentsvc_policies.addresses import FAMILIES
from agentsvc_policies.composition import Connection
from agentsvc_policies.linux import compiler, planner
from agentsvc_policies.linux.layout import Layout
from agentsvc_policies.linux.lines import CONSTANT, METER, Site
from agentsvc_policies.linux.planner import Held, HeldSet
from agentsvc_policies.linux.steps import DestroySet, Dialect, Listing, Seal, Step
from agentsvc_policies.model import Policy

_LOOKUP_COST = 30  # looking up one element costs about as much as listing this many
_LISTING_COST = 500  # and starting a listing, as much as listing this many


@dataclass(eq=False)
class _Firewall:
    """One IP family of the device."""

    dialect: Dialect
    layout: Layout
    held: Held = field(default_factory=Held)
    unsettled: bool = True  # what is wanted, or what is held, has changed since they last were equal
    entries: int = 0


@dataclass
class LinuxPlan:
    parts: dict[_Firewall, planner.Plan]
    entries: int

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
        self._connection: Connection | None = None
        self._timer, self._is_bound = RevertTimer(device, site.name), site.placement is not None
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

    async def take_charge(self) -> None:
        await self._timer.stop_strays(self._shell)

    async def scan(self) -> None:
        shell = await Shell.open(self._device)
        try:
            tools = await self._tools_kind.open(shell, self._device.sudo)
            for dialect, sets in [(firewall.dialect, firewall.held.sets) for firewall in self._firewalls]:
                for name, held in sets.items():
                    if dialect.role_of(name) != METER:
                        await scan_set(tools, dialect, name, held.elements, self._suspects[name])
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
        status, output = await shell.run('echo "$SSH_CONNECTION" && ip -oneline link && ip -oneline address')
        if status:
            raise Unusable(
                f"`ip` fails on the device ({one_line(output, 120)}); it comes in the package iproute2"
            )
        connection = None
        if self._device.uses_telnet:
            connection = await self._telnet_connection(shell)
        elif self._device.transport == "ssh":
            if len(ends := [end.partition("%")[0] for end in output.partition("\n")[0].split()]) != 4:
                raise Unusable(
                    "the device does not set SSH_CONNECTION, so our own connection cannot be exempted"
                )
            connection = Connection((ends[0],), (ends[2],), int(ends[3]))
        addresses = re.findall(r"^\d+: \S+ +inet6? (?!fe80:)([\da-f.:]+)", output, re.MULTILINE)
        interfaces = re.findall(r"^\d+: ([^\s:@]+)(?:@\S+)?: <", output, re.MULTILINE)
        return Facts(tuple(sorted(set(addresses))), frozenset(interfaces), connection, software)

    async def _telnet_connection(self, shell: Shell) -> Connection:
        _, output = await shell.run("ss --no-header --tcp --numeric state established")
        end = r"\[?(?:::ffff:)?([\da-f.:]+?)\]?(?:%\S+)?:(\d+)"
        listed = [
            (local, int(port), peer) for local, port, peer, _ in re.findall(rf"\s{end} +{end}\s", output)
        ]
        self._connection = await own_connection(self._device, listed, self._connection)
        return self._connection

    async def read(self, thorough: bool) -> bool:
        for firewall in self._firewalls:
            dialect, known = firewall.dialect, {} if thorough else dict(firewall.held.sets)
            listing = await self._tools.listing(dialect)
            for name, held in list(known.items()):  # a sample shows a set that has been emptied
                odd = {*self._suspects[name], *planner.sample(held.elements)}
                self._suspects[name].clear()
                sample = Expectation(name, odd & held.elements, odd - held.elements)
                if name not in listing.sets or (odd and await self._tools.unmet(dialect, sample)):
                    del known[name]
            names = [n for n in listing.sets if n not in known and dialect.role_of(n) != METER]
            weight = min(sum(listing.sets[name] for name in names), 1 << 21)
            found = await self._tools.elements(dialect, names, weight) if names else {}
            sets = {n: known.get(n) or HeldSet(size, found.get(n, set())) for n, size in listing.sets.items()}
            firewall.held, firewall.unsettled = Held(listing, sets), True
        return any(firewall.held.listing.chains for firewall in self._firewalls)

    def put(self, name: str, policy: Policy | None) -> None:
        for firewall in self._firewalls:
            firewall.unsettled |= firewall.layout.put(name, policy)

    def plan(self) -> LinuxPlan:
        parts = {f: planner.plan(f.dialect, f.held, f.layout.lines()) for f in self._firewalls if f.unsettled}
        return LinuxPlan(parts, sum(parts.get(f, f).entries for f in self._firewalls))

    def commands(self, plan: LinuxPlan) -> list[str]:
        return [line for f, part in plan.parts.items() for line in compiler.script(f.dialect, part, f.held)]

    async def push(self, plan: LinuxPlan) -> None:
        for firewall, part in plan.parts.items():
            known = firewall.held.listing
            if part.writes_rules or part.writes_frame:  # edits name rules by position, and rely on exemptions
                _expect_same(
                    known, await self._tools.listing(firewall.dialect, known if known.chains else None)
                )
        if self._is_bound and (risk := "".join(part.risk or "" for part in plan.parts.values())):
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
            await self._verify_sets(firewall, part)
            await self._verify_rules(firewall, part)
        await compute(plan.added + plan.removed, lambda: self.settle(plan))

    def settle(self, plan: LinuxPlan) -> None:
        for firewall, part in plan.parts.items():
            part.settle(firewall.held)
            firewall.unsettled, firewall.entries = False, part.entries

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

    async def _verify_sets(self, firewall: _Firewall, part: planner.Plan) -> None:
        whole = {}
        for change in part.sets:
            wanted = change.spec.members.counts
            lookups = len(change.add) + len(change.delete) + len(change.recheck)
            if lookups * _LOOKUP_COST > len(wanted) + _LISTING_COST or (
                lookups and change.spec.role == CONSTANT
            ):
                whole[change.name] = wanted.keys()
            elif lookups:
                expectation = Expectation(change.name, [*change.add, *change.recheck], change.delete)
                if fault := await self._tools.unmet(firewall.dialect, expectation):
                    kind = Refused if change.add or change.delete else Drifted
                    raise kind(f"read-back failed: the set {change.name} {fault}")
        weight = sum(map(len, whole.values()))
        found = await self._tools.elements(firewall.dialect, whole, weight) if whole else {}
        for name, wanted_keys in whole.items():
            if await compute(weight // 10, lambda: wanted_keys != found.get(name)):  # noqa: B023
                odd = wanted_keys ^ found.get(name, set())
                raise Refused(
                    f"read-back failed: the set {name} differs in {len(odd)} elements, such as {min(odd)}"
                )

    async def _verify_rules(self, firewall: _Firewall, part: planner.Plan) -> None:
        dialect, held = firewall.dialect, firewall.held
        if not (part.writes_rules or part.writes_frame):
            _expect_same(held.listing, await self._tools.listing(dialect, held.listing))
            return
        listing = await self._tools.listing(dialect, None if part.writes_frame else held.listing)
        if not listing.hooked or [r.comment for r in listing.rules] != [r.comment for r in part.rules]:
            raise Refused("read-back failed: the device does not list the rules that it was sent")
        listing.seal = f"{part.frame} {listing.fingerprint}"
        for batch in dialect.batches([Seal(listing.seal)], listing):
            await self._tools.load(batch)
        held.listing = listing


def _expect_same(known: Listing, found: Listing) -> None:
    if known.frame != found.frame or [r[:3] for r in known.rules] != [r[:3] for r in found.rules]:
        raise Drifted("somebody else has changed our rules on the device")
