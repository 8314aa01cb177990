"""Keeping this instance's lease, and driving the devices that fall to it."""

import asyncio
import hashlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import lru_cache, partial
from typing import TypeVar

from pydantic import ValidationError
from sqlalchemy import URL

from agentsvc.errors import StoreError
from agentsvc.fleet.heartbeat import BEAT_SECONDS, Heartbeat
from agentsvc.fleet.leases import LEASE_SECONDS, Lease, Leases, Member, View, session_name
from agentsvc.fleet.reach import Reach
from agentsvc.managed import STATE, DeviceState, ManagedDevice, stop_all
from agentsvc.peers import InstanceReport, Profile
from agentsvc.reconciler import Reconciler
from agentsvc.store.database import Database
from agentsvc.store.engines import servers
from agentsvc.store.records import Event
from agentsvc.surroundings import Surroundings
from agentsvc.tasks import Tasks, wait_at_most
from agentsvc.wanted import Others

_SHORTEST_SECONDS = 0.03
_SWEEP_SECONDS = 2.0  # for an instance that has no lease to lose, but may hold the writers' lock
_FORGET_SECONDS = 60.0

T = TypeVar("T")

log = logging.getLogger(__name__)

_profile = lru_cache(256)(Profile.model_validate_json)


class Sharing:
    def __init__(
        self,
        url: URL,
        name: str,
        devices: Mapping[str, ManagedDevice],
        around: Surroundings,
        inventory: Callable[[], str],
        on_view: Callable[[], None],
    ) -> None:
        """`inventory` gives its digest. `on_view` is called after each look at the other instances."""
        self._url, self._name, self._devices = url, name, devices
        self._journal, self._peers, self._reach = (
            around.journal,
            around.peers,
            Reach(around.scope, around.turnstile),
        )
        self._inventory, self._on_view = inventory, on_view
        self._thread, self._tasks = ThreadPoolExecutor(1, "leases"), Tasks()
        self._leases: Leases
        self._heartbeat: Heartbeat
        self._servers: frozenset[tuple[str, int]] = frozenset()
        self._members: dict[str, Member] = {}
        self._heard: dict[str, Lease] = {}
        self._leaving: set[str] = set()
        self._fence: asyncio.TimerHandle | None = None
        self._patient_until = self._sweep_at = self._forget_at = 0.0
        self._viewed = asyncio.Event()
        self.wake = asyncio.Event()

    @asynccontextmanager
    async def running(self, resume: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
        """`resume` is called once it is known who else is there, and before any device is driven."""
        database = await self._call(partial(Database, self._url, session_name(self._peers.id)))
        self._leases = Leases(database, self._peers.id, self._name)
        self._heartbeat = await self._call(partial(Heartbeat, self._url, self._peers))
        try:
            self._servers = await asyncio.to_thread(servers, self._url)
            for earlier in await self._call(self._leases.earlier_profiles):
                self._reach.addresses |= _profile(earlier).addresses
            try:
                await self._beat()
            except StoreError:  # on a busy machine it can be so slow that another instance ends its session
                await self._beat()
            self._tasks.spawn(self._keep_beating())
            await resume()
            self._journal.note(Event("instance", detail={"name": self._name, "live": True}))
            self._tasks.spawn(self._keep_arranging())
            yield
        finally:
            await self._tasks.close()
            await self._reach.close()
            await stop_all(self._devices.values())
            await self._call(self._heartbeat.stop)
            with suppress(StoreError):
                await self._journal.flush()
                await self._call(self._leases.leave)
            await self._call(database.close)
            self._thread.shutdown()

    def reports(self) -> list[InstanceReport]:
        return [
            InstanceReport(
                name=member.name,
                live=id in self._peers.live,
                seen_at=member.seen_at,  # type: ignore[arg-type]
                inventory=profile.inventory,
                drives=sorted(name for name, lease in self._heard.items() if lease.instance == id),
                cannot_reach=sorted(profile.addresses.keys() - profile.able),
            )
            for id, member in sorted(self._members.items(), key=lambda pair: pair[1].name)
            for profile in [_profile(member.profile)]
        ]

    async def _keep_beating(self) -> None:
        while True:
            await asyncio.sleep(_SHORTEST_SECONDS)
            await wait_at_most(self.wake, BEAT_SECONDS)
            self.wake.clear()
            try:
                await self._beat()
            except StoreError:  # the others have not been able to renew either
                self._patient_until = time.monotonic() + BEAT_SECONDS + LEASE_SECONDS
            except Exception:
                log.exception("internal error in renewing the lease")

    async def _beat(self) -> None:
        started, peers = time.monotonic(), self._peers
        self._heartbeat.loop_seen_at = started
        self._reach.update(self._devices)
        profile = Profile(addresses=self._reach.addresses, able=self._reach.able, inventory=self._inventory())
        states = {
            name: STATE.dump_json(DeviceState(device.report(), device.wanted.facts)).decode()
            for name, device in self._devices.items()
            if device.reconciler
        }
        view = await self._call(partial(self._leases.renew, profile.model_dump_json(), states))
        if not peers.may_drive:  # a timer that is overdue may not have run yet
            self._stand_by()
        now, peers.lease_ends = time.monotonic(), max(peers.lease_ends, started + LEASE_SECONDS)
        self._watch_lease()
        if now - started > LEASE_SECONDS / 2:  # the database has stalled, for the others too
            self._patient_until = now + LEASE_SECONDS
        self._see_members(view.members, is_patient=now < self._patient_until)
        self._servers |= view.servers
        self._see_leases(view)
        self._on_view()
        self._viewed.set()
        await self._tidy(view, now)

    async def _tidy(self, view: View, now: float) -> None:
        me, held = self._peers.id, {lease.device: lease.instance for lease in view.leases if lease.instance}
        if now >= self._patient_until and (
            now >= self._sweep_at or {*held.values()} - self._peers.live.keys()
        ):
            self._sweep_at = now + _SWEEP_SECONDS
            await self._call(self._leases.sweep)
        if free := [name for name in self._devices if name not in held and self._preferred(name, None) == me]:
            await self._call(partial(self._leases.claim, free))
            self.wake.set()
        if gone := [name for name, instance in held.items() if instance == me and name not in self._devices]:
            await self._call(partial(self._leases.release, gone, has_driven=False))
        if now >= self._forget_at:
            self._forget_at = now + (_FORGET_SECONDS if self._forget_at else 2 * LEASE_SECONDS)
            await self._call(self._leases.forget)

    def _see_members(self, members: Iterable[Member], is_patient: bool) -> None:
        peers, earlier, known = self._peers, self._peers.live, self._members
        self._members = {member.id: member for member in members}
        peers.live = {
            id: _profile(member.profile)
            for id, member in self._members.items()
            if not member.is_silent or id == peers.id or (is_patient and id in earlier)
        }
        peers.devices = frozenset().union(*(p.addresses for id, p in peers.live.items() if id != peers.id))
        for id in earlier.keys() - peers.live.keys() if peers.is_senior else ():
            self._journal.note(Event("instance", detail={"name": known[id].name, "live": False}))

    def _see_leases(self, view: View) -> None:
        earlier, self._heard = self._heard, {lease.device: lease for lease in view.leases}
        profiles = [_profile(member.profile) for member in view.members]
        for name, device in self._devices.items():
            lease = self._heard.get(name)
            member = self._members.get(lease.instance or "") if lease else None
            is_new = lease != earlier.get(name) or device.instance is None
            device.instance, device.instance_name = (member.id, member.name) if member else (None, None)
            if device.instance != self._peers.id:
                device.stand_by()
            if lease and lease.state and is_new:
                with suppress(ValidationError):  # from an instance of another release
                    device.hear(STATE.validate_json(lease.state))
            clients = frozenset(a for profile in profiles for a in profile.addresses.get(name, ()))
            device.exempt(Others(clients, self._servers))

    async def _keep_arranging(self) -> None:
        """Apart from the beats, which must not wait for the store's thread."""
        while True:
            await self._viewed.wait()
            self._viewed.clear()
            try:
                with suppress(StoreError):
                    await self._arrange()
            except Exception:
                log.exception("internal error in taking over devices")

    async def _arrange(self) -> None:
        def is_due(device: ManagedDevice) -> bool:
            return (
                device.instance == self._peers.id
                and not device.reconciler
                and device.name not in self._leaving
            )

        due = list(filter(is_due, self._devices.values()))
        written_to = await self._journal.run(Database.managed_devices) if due else []
        await self._journal.catch_up()  # all that the last driver knew, and whatever a lost notice told of
        for device in due:
            if is_due(device) and self._peers.may_drive and self._devices.get(device.name) is device:
                device.vetoes.is_ours = device.name in written_to
                device.drive(self._predecessor(device.name))
        for name, device in self._devices.items():
            is_free = (reconciler := device.reconciler) and not (device.is_paused or name in self._leaving)
            if reconciler and is_free and self._preferred(name, self._peers.id) != self._peers.id:
                self._leaving.add(name)
                self._tasks.spawn(self._hand_over(device, reconciler))

    async def _hand_over(self, device: ManagedDevice, reconciler: Reconciler) -> None:
        try:
            async with reconciler.between_pushes():
                is_probing = reconciler.is_connected and not reconciler.probing.is_idle
                if device.reconciler is not reconciler or is_probing:
                    return
                has_driven = reconciler.link.predecessor is None
                device.stand_by()
            await asyncio.gather(*filter(None, [device.stopped]))
            with suppress(StoreError):
                await self._journal.flush()
                await self._call(partial(self._leases.release, [device.name], has_driven))
            device.instance = device.instance_name = None
        finally:
            self._leaving.discard(device.name)

    def _preferred(self, device: str, holder: str | None) -> str | None:
        """Every instance works out the same one, and few devices move when an instance comes or goes."""
        live = self._peers.live
        able = [id for id, profile in live.items() if device in profile.able]
        others = [holder] if holder else [id for id, profile in live.items() if device in profile.addresses]
        return max(able or others, key=lambda id: (_rank(self._members[id].name, device), id), default=None)

    def _predecessor(self, device: str) -> list[str] | None:
        lost_by = self._heard[device].lost_by
        if lost_by in (None, self._peers.id):
            return None
        earlier = self._members.get(lost_by or "")
        return _profile(earlier.profile).addresses.get(device, []) if earlier else []

    def _watch_lease(self) -> None:
        if self._fence:
            self._fence.cancel()
        if (left := self._peers.lease_ends - time.monotonic()) > 0:
            self._fence = asyncio.get_running_loop().call_later(left, self._watch_lease)
        else:
            log.error("the lease has not been renewed in time, so this instance drives no device until it is")
            self._stand_by()

    def _stand_by(self) -> None:
        for device in self._devices.values():
            device.stand_by()
            device.instance = device.instance_name = None

    async def _call(self, function: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function)


@lru_cache(1 << 16)
def _rank(instance: str, device: str) -> bytes:
    return hashlib.sha256(f"{instance} {device}".encode()).digest()
