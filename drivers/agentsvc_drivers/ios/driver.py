"""Making a router hold its policies. Nothing is taken on trust: every change is read back."""

import logging
import re
import time
from collections.abc import Awaitable, Callable, Sequence

from agentsvc_drivers.device import Device
from agentsvc_drivers.driver import Driver, Facts, RuleHits, Scope, Work
from agentsvc_drivers.errors import Interrupted, Refused, Unreachable, Unusable, one_line
from agentsvc_drivers.ios import router, swap, writing
from agentsvc_drivers.ios.bulk import FEWEST_LINES, Bulk
from agentsvc_drivers.ios.cli import Cli
from agentsvc_drivers.ios.hardware import HardwareWatch
from agentsvc_drivers.ios.scan import Scan
from agentsvc_drivers.own_connection import own_connection
from agentsvc_drivers.transports.stream import Traffic
from agentsvc_policies.addresses import FAMILIES, Family
from agentsvc_policies.ios import output, planner
from agentsvc_policies.ios.held import Held, ListId, Listing, Site
from agentsvc_policies.ios.layout import ADOPTED, REST, Layout
from agentsvc_policies.ios.output import Slot, Way
from agentsvc_policies.ios.planner import Plan
from agentsvc_policies.model import Direction, Policy

_NO_TIMER = "it has no `archive`, so no revert timer guards a swap of lists"
_NO_LOG = "it has no `logging buffered`, so a hardware overflow would go unseen"
_DRAFT_SECONDS = 300  # an interrupted build that nobody has gone on with for this long is a leftover
_SAMPLE = 10  # entries of a policy that are read back even if nothing was sent for them

log = logging.getLogger(__name__)


def places(device: Device) -> list[tuple[str, Way, Direction]]:
    """Where lists are bound, and which traffic meets them there."""
    outside, inside = device.interfaces.outside, device.interfaces.inside
    rows: list[tuple[tuple[str, ...], Way, Direction]]
    if device.placement == "egress":
        rows = [(inside, "out", "inbound"), (outside, "out", "outbound")]
    else:
        rows = [
            (outside, "in", "inbound"),
            (inside, "in", "outbound") if inside else (outside, "out", "outbound"),
        ]
    return [(name, way, direction) for names, way, direction in rows for name in names]


class IosDriver(Driver[Plan]):
    def __init__(
        self, device: Device, scope: Scope, capacity: int, log_in: Callable[[], Awaitable[Cli]]
    ) -> None:
        self._device, self._bound, self._log_in = device, scope.bound, log_in
        self._site = Site(scope.name, {}, device.adopt, capacity)
        self._layout, self._held, self._hardware = Layout(), Held(), HardwareWatch()
        self._swapper = swap.Swapper(log_in, self._hardware)
        self._session: Cli | None = None
        self._unsettled: set[Family] = set(FAMILIES)
        self._in_step: set[Family] = set()  # their lists are as the layout was when it last settled
        self._bulk, self._interrupted_at = Bulk(device, scope.name), 0.0
        self._surveyed = self._has_timer = self._unsaved = False
        self._software = ""
        self._cautions: list[str] = []
        self._lost_original: str | None = None
        self._under_timer = False  # somebody else's, whose revert would also undo our edits
        self._named: set[str] = set()  # entries of the policies put since the last read-back
        self._scan = Scan()
        self._facts: Facts | None = None

    @property
    def _cli(self) -> Cli:
        if self._session is None:
            raise Unreachable("not connected")
        return self._session

    async def connect(self) -> None:
        self._session, self._surveyed = await self._log_in(), False
        self._bulk = Bulk(self._device, self._site.name)
        try:
            self._software, self._has_timer = (
                await router.software(self._cli),
                await router.has_archive(self._cli),
            )
            self._cautions = [] if self._has_timer else [_NO_TIMER]
            self._cautions += [] if await router.has_log(self._cli) else [_NO_LOG]
            self._swapper.logged_in(self._has_timer)
            if self._has_timer:
                await self._swapper.await_stray_timer(self._cli)
        except Refused as error:
            raise Unusable(str(error)) from None

    async def end_logins(self, addresses: Sequence[str]) -> None:
        if self._device.transport not in ("http", "https"):  # those stay logged in for one request only
            await router.clear_lines(self._cli, self._device.username, addresses)

    async def close(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()

    @property
    def trouble(self) -> str | None:
        gone = (
            self._lost_original
            and f"the adopted list {self._lost_original} is gone; its last copy still holds"
        )
        return gone or self._hardware.trouble(sum(map(len, self._held.lists.values())))

    def traffic(self) -> Traffic | None:
        own = self._session.traffic() if self._session else None
        return own and own.plus(self._bulk.traffic)

    async def facts(self) -> Facts:
        cli, wanted = self._cli, places(self._device)
        found = await router.interfaces(cli, dict.fromkeys(name for name, _, _ in wanted))
        if missing := next((name for name, _, _ in wanted if name not in found), None):
            raise Unusable(f"the router has no interface {missing}, which the inventory names")
        spelled = {name: next(iter(output.parse_interfaces(text))) for name, text in found.items()}
        slots = {Slot(spelled[name], f, way): direction for f in FAMILIES for name, way, direction in wanted}
        addresses = await router.own_addresses(cli)
        uses_dhcp = any("ip address dhcp" in text for text in found.values())
        dhcp = tuple(a for a in addresses if ":" not in a) if uses_dhcp else None
        if (slots, dhcp) != (self._site.slots, self._layout.dhcp_addresses):
            self._site, self._layout.dhcp_addresses = self._site._replace(slots=slots), dhcp
            self._in_step.clear()
        earlier = self._facts.connection if self._facts else None
        connection = await own_connection(self._device, await router.tcp_peers(cli), earlier)
        self._facts = Facts(addresses, frozenset(found), connection, self._software, tuple(self._cautions))
        return self._facts

    async def read(self, thorough: bool) -> bool:
        cli, site = self._cli, self._site
        thorough = thorough or self._under_timer or not self._surveyed
        self._under_timer = self._under_timer and await cli.timer_is_pending()
        known = {} if thorough else self._held.lists
        names, stray_file = {*self._held.lists, *self._held.drafts}, self._held.stray_file
        if self._surveyed:
            bindings = await swap.bindings_of(
                cli, {**self._held.bindings, **site.slots} if self._bound else {}
            )
        else:  # slow on a real router, but it also finds what an earlier inventory or a cut connection left
            text = await cli.show(
                "show running-config | include ^interface|access-group|traffic-filter|^ip.*access-list"
            )
            bindings, stray_file = output.parse_bindings(text), await self._bulk.stray_file(cli)
            names = {
                ListId(each.family, each.name) for each in output.parse_lists(text) if site.is_ours(each.name)
            }
        bindings = {slot: name for slot, name in bindings.items() if slot in site.slots or site.is_ours(name)}
        held = Held(bindings if self._bound else self._held.bindings, stray_file=stray_file)
        in_use = {ListId(slot.family, name) for slot, name in held.bindings.items()}
        drafts = self._held.drafts if time.monotonic() < self._interrupted_at + _DRAFT_SECONDS else {}
        for each in sorted(names | {each for each in in_use if site.is_ours(each.name)}):
            if each in drafts and each not in in_use:
                held.drafts[each] = drafts[each]
            elif each not in in_use:
                held.lists[each] = Listing()
            elif known.get(each) and await self._scan.agrees(cli, each, known[each]):
                held.lists[each] = known[each]
            else:
                held.lists[each] = await router.listing(cli, each)
        await self._read_originals(held)
        if held != self._held or not self._surveyed:
            self._in_step.clear()
        self._held, self._surveyed, self._unsettled = held, True, set(FAMILIES)
        await self._hardware.check(cli)
        await self._save()
        return bool(held.lists)

    def put(self, name: str, policy: Policy | None) -> None:
        self._unsettled |= self._layout.put(name, policy)
        self._named.update(self._layout.sample(name, _SAMPLE))
        self._swapper.put(name, policy)

    def plan(self) -> Plan:
        try:
            return planner.plan(self._site, self._layout, self._held, set(self._unsettled), self._in_step)
        except planner.Occupied as error:
            raise Refused(str(error)) from None

    def work(self, plan: Plan) -> Work:
        built = sum(len(draft.whole.entries) - len(draft.sent) for draft in plan.builds.values())
        edited = sum(len(edit.inserts) + len(edit.deletes) for steps in plan.edits.values() for edit in steps)
        if plan.swaps or plan.merges:
            kind = "unbound" if not self._bound else "upload" if built >= FEWEST_LINES else "swap"
        else:
            kind = "edit" if plan.edits else "none" if plan.is_empty else "cleanup"
        return Work(kind, abs(built) + edited, 0, plan.entries)

    def commands(self, plan: Plan) -> list[str]:
        return [line for block in plan.blocks(self._held) if block.lines for line in block.script()]

    async def push(self, plan: Plan) -> None:
        self._hardware.admit(plan)
        cli, self._surveyed = self._cli, plan.is_empty
        self._unsaved |= self._device.save and self._bound and not plan.is_empty
        held = self._held
        if plan.stray_file:
            await cli.run(planner.file_removal(plan.stray_file))
            held.stray_file = None
        await writing.configure(cli, planner.removal(plan.leftovers))
        for each in (*plan.leftovers, *plan.builds):  # a build that fails is not gone on with
            held.lists.pop(each, None)
            held.drafts.pop(each, None)
        try:
            for each, draft in plan.builds.items():
                await writing.build(cli, self._bulk, each, draft, self.wants_turn)
        except Interrupted:
            held.drafts |= {each: draft for each, draft in plan.builds.items() if draft.sent}
            self._surveyed, self._interrupted_at = True, time.monotonic()
            raise
        await self._rebind(plan.swaps)
        for each, steps in plan.edits.items():
            self._under_timer |= self._has_timer and await cli.timer_is_pending()
            for edit in steps:
                await writing.edit(cli, each, held.lists[each], edit, self._hardware)
        await self._rebind(plan.merges)
        await writing.configure(cli, planner.removal(plan.retired))

    async def verify(self, plan: Plan) -> None:
        """`push` has read back what it wrote. This shows that it is bound, and that nothing else has gone."""
        cli, held = self._cli, self._held
        ours = {s: n for s, n in held.bindings.items() if s.family in plan.families and self._site.is_ours(n)}
        for each in {ListId(slot.family, name) for slot, name in ours.items()} - plan.builds.keys():
            listing, steps = held.lists[each], plan.edits.get(each, [])
            numbers = set(filter(None, map(listing.find, self._named)))
            numbers = numbers.difference(*(e.inserts for e in steps)) if steps else numbers | listing.ends
            if numbers:
                await router.expect(cli, each, listing, numbers)
        if self._bound:
            await swap.expect_bindings(
                cli, {s: n for s, n in ours.items() if s not in plan.swaps | plan.merges}
            )
        self.settle(plan)
        self._surveyed = True
        await self._save()

    def settle(self, plan: Plan) -> None:
        """`push` has already taken note of leftovers, bindings and edits."""
        lists = self._held.lists
        lists |= {each: draft.whole for each, draft in plan.builds.items()}
        for each in plan.retired:
            del lists[each]
        self._layout.settle(plan.families)
        self._unsettled -= set(plan.families)
        self._in_step |= set(plan.families)
        self._named.clear()
        self._swapper.settle()

    async def hits(self) -> list[RuleHits]:
        found = []
        for each in self._held.lists:
            other = ADOPTED if self._site.original(each.name) else REST
            for entry in (await router.access_list(self._cli, each)).entries:
                rule = f"{each.name} {entry.sequence} {entry.text}"
                found.append(
                    RuleHits(self._layout.owner(each.family, entry.text) or other, rule, entry.hits, None)
                )
        return found

    async def release(self) -> None:
        await self.facts()
        await self.read(thorough=False)
        if self._lost_original:
            raise Refused(
                f"the adopted list {self._lost_original} is gone; make it again, or nothing would filter"
            )
        await self.push(planner.release(self._site, self._held))
        self._held, self._surveyed, self._unsettled = Held(), False, set(FAMILIES)
        self._in_step.clear()
        await self._save()

    async def _rebind(self, wanted: dict[Slot, str | None]) -> None:
        if wanted and self._bound:
            await self._swapper.swap(self._cli, wanted, self._held.bindings, self._has_timer)
        self._held.bindings = {slot: name for slot, name in (self._held.bindings | wanted).items() if name}

    async def _read_originals(self, held: Held) -> None:
        """An original that somebody deletes, perhaps because it looks unused, must not open the firewall."""
        self._lost_original = None
        for slot, name in held.bindings.items():
            original = ListId(slot.family, self._site.original(name) or "")
            if (
                original.name
                and original not in held.originals
                and (self._site.adopt or self._site.is_ours(name))
            ):
                entries = await router.adoptable(self._cli, original)
                if not entries and self._site.is_ours(name):
                    entries, self._lost_original = self._held.originals.get(original, []), original.name
                held.originals[original] = entries

    async def _save(self) -> None:
        """The rules hold whether or not this works, so a failure is tried again at the next check."""
        if self._unsaved and not (self._has_timer and await self._cli.timer_is_pending()):
            said = await self._cli.run("write memory")
            self._unsaved = not re.search(r"\[OK\]", said)
            if self._unsaved:
                log.warning("%s did not save its configuration: %s", self._device.where, one_line(said))
