"""What only a device's driver can do, done by whichever instance that is."""

import asyncio
import json
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from agentsvc import drafts
from agentsvc.analyst import Analyst
from agentsvc.drafts import AddressList, Draft
from agentsvc.errors import Conflict
from agentsvc.managed import STATE, UNDRIVEN, DeviceState, ManagedDevice
from agentsvc.peers import Peers
from agentsvc.reconciler import Reconciler, describe_as_planned
from agentsvc.reports import DeviceResult, ProbeReading
from agentsvc_drivers.driver import RuleHits
from agentsvc_drivers.errors import Unreachable

Verb = Literal["hits", "probe", "idle", "release"]
_HANDOVER_SECONDS = 2.0
_HITS = TypeAdapter(list[RuleHits])


class Share(NamedTuple):
    """One device's part in a dry run."""

    holds: bool
    result: DeviceResult


_SHARES = TypeAdapter(list[Share])


class Errands:
    def __init__(self, devices: Mapping[str, ManagedDevice], peers: Peers, analyst: Analyst) -> None:
        self._devices, self._peers, self._analyst = devices, peers, analyst
        self.ask: Callable[[str, Any], Awaitable[Any]]  # another instance, which calls `respond`

    async def hits(self, device: ManagedDevice) -> list[RuleHits]:
        return _HITS.validate_python(await self._send(device, "hits"))

    async def probe(self, device: ManagedDevice) -> ProbeReading:
        return ProbeReading.model_validate(await self._send(device, "probe"))

    async def idle(self, device: ManagedDevice) -> None:
        await self._send(device, "idle")

    async def release(self, device: ManagedDevice) -> None:
        await self._send(device, "release")

    async def preview(self, draft: Draft, shares: Sequence[Share]) -> list[DeviceResult]:
        """What each device would be sent. An instance is asked once, for all its devices."""
        by_instance = defaultdict(list)
        for share in shares:
            by_instance[await self._elsewhere(self._devices[share.result.device])].append(share)
        groups = await asyncio.gather(*(self._preview_at(i, draft, s) for i, s in by_instance.items()))
        found = {result.device: result for group in groups for result in group}
        return [found[share.result.device] for share in shares]

    async def respond(self, question: dict[str, Any]) -> Any:
        if "verb" in question:
            answer = await self._do(question["device"], question["verb"])
            device = self._devices[question["device"]]
            return to_jsonable_python([answer, DeviceState(device.report(), device.wanted.facts)])
        draft = Draft(question["name"])
        if text := question["document"]:
            lists = {name: AddressList(*each) for name, each in question["lists"].items()}
            draft = await asyncio.to_thread(
                lambda: drafts.draft(json.loads(text), lists, strict=question["strict"])
            )
            draft = draft._replace(policy=draft.policy and await self._analyst.optimised(draft.policy))
        return to_jsonable_python(
            await self._preview_at(None, draft, _SHARES.validate_python(question["shares"]))
        )

    async def _preview_at(
        self, instance: str | None, draft: Draft, shares: list[Share]
    ) -> list[DeviceResult]:
        if instance is None:
            return await asyncio.gather(*(self._preview(draft, *share) for share in shares))
        question = {
            "name": draft.name,
            "document": draft.document and draft.document.body.decode(),
            "lists": dict(draft.lists),
            "strict": draft.strict,
            "shares": to_jsonable_python(shares),
        }
        try:
            return list(map(DeviceResult.model_validate, await self.ask(instance, question)))
        except Unreachable as error:
            return [describe_as_planned(share.result, str(error)) for share in shares]

    async def _preview(self, draft: Draft, holds: bool, result: DeviceResult) -> DeviceResult:
        try:
            await self._reconciler(result.device).preview(draft.name, draft.policy if holds else None, result)
        except Unreachable as error:
            describe_as_planned(result, str(error))
        return result

    async def _send(self, device: ManagedDevice, verb: Verb) -> Any:
        if not (instance := await self._elsewhere(device)):
            return await self._do(device.name, verb)
        answer, state = await self.ask(instance, {"verb": verb, "device": device.name})
        device.hear(STATE.validate_python(state))
        return answer

    async def _do(self, name: str, verb: Verb) -> Any:
        reconciler = self._reconciler(name)
        if verb == "release" and reconciler.paused_until != math.inf:
            raise Conflict(f"{name} has been resumed meanwhile")
        work: dict[Verb, Callable[[], Awaitable[Any]]] = {
            "hits": reconciler.hits,
            "probe": reconciler.probing.measure,
            "idle": reconciler.idle,
            "release": reconciler.release,
        }
        return await work[verb]()

    async def _elsewhere(self, device: ManagedDevice) -> str | None:
        """The other instance that drives it, if one does. One that is changing hands is given a moment."""
        for _ in range(20):
            if device.reconciler or not self._peers.may_drive:
                break
            if device.instance not in (None, self._peers.id):
                return device.instance
            await asyncio.sleep(_HANDOVER_SECONDS / 20)
        return None

    def _reconciler(self, name: str) -> Reconciler:
        if name not in self._devices or not (reconciler := self._devices[name].reconciler):
            raise Unreachable(UNDRIVEN)
        return reconciler
