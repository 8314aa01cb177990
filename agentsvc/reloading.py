"""Taking up a changed inventory while the service runs."""

import asyncio
from collections import Counter
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path

from agentsvc.catalog import Active, Catalog
from agentsvc.dispatch import Dispatcher
from agentsvc.errors import Conflict
from agentsvc.managed import ManagedDevice
from agentsvc.pauses import Pauses
from agentsvc.reports import Report
from agentsvc.review import check_suits
from agentsvc.store.database import Database
from agentsvc.store.records import Batch, Event
from agentsvc.surroundings import Surroundings
from agentsvc.wanted import Taken
from agentsvc_drivers.inventory import Inventory, read_inventory
from agentsvc_drivers.platforms import PLATFORMS
from agentsvc_policies import extent
from agentsvc_policies.errors import InputError, Problem


class Reloaded(Report):
    added: list[str]
    changed: list[str]
    removed: list[str]
    """They keep the rules that they have. To take those off, release a device before removing it."""


class Reloader:
    def __init__(
        self,
        path: Path | None,
        devices: dict[str, ManagedDevice],
        around: Surroundings,
        catalog: Catalog,
        dispatcher: Dispatcher,
    ) -> None:
        self._devices, self._around, self._catalog = devices, around, catalog
        self._dispatcher, self._path = dispatcher, path

    async def reload(self, actor: str | None) -> Reloaded:
        """All of it, or nothing if any stored policy would suffer. With an actor, other instances follow."""
        journal = self._around.journal
        async with self._dispatcher.no_changes():
            old, new = self._dispatcher.inventory, await asyncio.to_thread(self._read)
            check_shareable(new, journal.is_shared)
            kept = [name for name in new.devices if name in old.devices]
            made = Reloaded(
                added=[name for name in new.devices if name not in old.devices],
                changed=[
                    n for n in kept if new.protected != old.protected or new.devices[n] != old.devices[n]
                ],
                removed=[name for name in old.devices if name not in new.devices],
            )
            active = list(self._catalog.active.values())
            await asyncio.to_thread(_check, active, old, new, {*made.added, *made.changed})
            written_to = await journal.run(Database.managed_devices)
            pauses = await journal.run(Pauses.read)
            events = [Event("inventory", actor, detail=made.model_dump())] if actor else []
            await journal.append(Batch(events=events), lambda _: self._apply(new, made, written_to, pauses))
        return made

    def _read(self) -> Inventory:
        if self._path is None:
            raise Conflict("this service was not started from an inventory file")
        try:
            return read_inventory(self._path)
        except InputError as error:
            raise InputError(*(Problem(f"{self._path}: {each}") for each in error.problems)) from None
        except OSError as error:
            raise Conflict(f"cannot read {self._path}: {error.strerror}") from None

    def _apply(self, new: Inventory, made: Reloaded, written_to: list[str], pauses: dict[str, float]) -> None:
        devices, self._dispatcher.inventory = self._devices, new
        select = cache(lambda targets: tuple(new.select(targets)))
        held: dict[str, dict[str, Taken]] = {name: {} for name in (*made.added, *made.changed)}
        for name, active in list(self._catalog.active.items()):
            if (targets := select(active.policy.targets)) != active.devices:
                self._catalog.put(name, active._replace(devices=targets))
            for target in held.keys() & targets:
                held[target][name] = Taken(active.policy, active.version.expires_at)
        for name in made.removed:
            for job in devices.pop(name).retire():
                self._dispatcher.strays.add(name, job.deployment)
        for name in made.added:
            device = devices[name] = ManagedDevice(name, new, self._around)
            device.wanted.taken, device.vetoes.is_ours = held[name], name in written_to
            device.leave_alone(pauses.get(name, 0))
            if not self._around.journal.is_shared:
                device.drive(is_changed=True)
        for name, device in devices.items():
            if name in made.changed:
                device.adopt(new, held[name])
            elif made.added or made.changed or made.removed:  # its exemptions name the other devices
                device.wanted.inventory = new
                device.refresh()
        self._dispatcher.strays.settle()


def check_shareable(inventory: Inventory, is_shared: bool) -> None:
    for name, device in inventory.devices.items() if is_shared else ():
        if device.transport == "local":
            raise Conflict(
                f"{name} has the local transport, which would mean another machine to each instance"
            )


def _check(policies: Iterable[Active], old: Inventory, new: Inventory, changed: set[str]) -> None:
    capacities = {name: _capacity(new, name) or 0 for name in changed}
    entries, strained = (
        Counter[str](),
        {n for n in changed if n in old.devices and _capacity(old, n) != capacities[n]},
    )
    for active in policies:
        check_suits(active.policy, new, partial(tuple, active.devices), changed)
        if limited := [name for name in new.select(active.policy.targets) if capacities.get(name)]:
            entries.update(dict.fromkeys(limited, extent.measure(active.policy).entries))
            strained.update(name for name in limited if name not in active.devices)
    for name in sorted(strained):
        if entries[name] > capacities[name]:
            raise Conflict(
                f"the policies of {name} would come to about {entries[name]:,} entries,"
                f" and its capacity is {capacities[name]:,}"
            )


def _capacity(inventory: Inventory, name: str) -> int | None:
    return PLATFORMS[inventory.devices[name].platform].capacity(inventory.devices[name])
