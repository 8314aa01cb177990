"""Carrying out OpenC2 commands. Rule number N is the policy `openc2:N`."""

import hashlib
import json
import time
from itertools import count
from typing import Any

from agentsvc.access.roles import Limits, Sender
from agentsvc.dispatch import Request
from agentsvc.drafts import Draft, draft
from agentsvc.errors import Forbidden, NotFound
from agentsvc.integrations import openc2_commands as commands
from agentsvc.integrations.openc2_commands import Command, Refusal, Specifiers
from agentsvc.integrations.repeats import Repeats, is_same, outlasts, unchanged
from agentsvc.reports import DeploymentReport
from agentsvc.service import Service
from agentsvc.wanted import NOTHING_LEFT
from agentsvc_policies.errors import InputError
from agentsvc_policies.model import ANY

_FIRST_ASSIGNED = 10**9  # producers can keep their own numbers below this; ours fit 31 bits

Json = dict[str, Any]


class Consumer:
    def __init__(self, service: Service, repeats: Repeats) -> None:
        self._service, self._repeats = service, repeats

    async def respond(self, command: Command, sender: Sender) -> Json:
        """The OpenC2 response."""
        try:
            return await self._carry_out(command, sender)
        except Refusal as refusal:
            status, text = refusal.status, str(refusal)
        except Forbidden as error:
            status, text = 403, str(error)
        except InputError as error:
            status, text = 400, str(error)
        if status == 403 or command.args.response_requested == "none":
            self._repeats.refused(sender, f"openc2 {command.action}", text)
            self._service.keyring.refund(sender)
        return {"status": status, "status_text": text}

    async def _carry_out(self, command: Command, sender: Sender) -> Json:
        specifiers, [value] = commands.check_supported(command), command.target.values()
        request = Request(sender, wait=30 if command.args.response_requested == "complete" else 0)
        if command.action == "query":
            self._devices(specifiers)
            return _features(commands.checked(commands.FEATURES, value, "target", "features"), sender)
        if command.action == "delete":
            number = commands.checked(commands.NUMBER, value, "target", "slpf:rule_number")
            return await self._delete(number, self._devices(specifiers), request)
        document, seconds = commands.policy_of(command), command.args.seconds(time.time() * 1000)
        if seconds == 0:
            text = "its time has passed, so no rule was made"
            return {"status": 200 if request.wait else 102, "status_text": text}
        if devices := self._devices(specifiers):
            document["targets"] = devices
        try:
            return await self._add(document, seconds, command.args.slpf.insert_rule, request)
        except InputError as error:
            cause = "; ".join(problem.cause for problem in error.problems)
            if NOTHING_LEFT in cause:
                raise Forbidden(cause) from None
            raise Refusal(501, f"Option not supported: {cause}") from None
        except Forbidden as error:
            if len(document["rules"]) == 2 and "delegated" in str(error):
                hint = "a net matches destinations too; to deny a source alone, give a connection's src_addr"
                raise Forbidden(f"{error}: {hint}") from None
            raise

    async def _add(self, document: Json, seconds: float | None, chosen: int | None, request: Request) -> Json:
        """The same rule from the same sender gets the same number, so a repeat makes no second rule."""
        service, sender = self._service, request.sender
        digest = hashlib.sha256(json.dumps([sender.name, document]).encode()).digest()
        for number in count(_FIRST_ASSIGNED + int.from_bytes(digest) % 10**9) if chosen is None else [chosen]:
            name, ttl = f"openc2:{number}", {"ttl": seconds} if seconds else {}
            drafted = draft({"name": name, **document, **ttl}, limits=sender.limits, strict=True)
            policy = drafted.policy
            assert policy
            if any(rule.action != "permit" and rule.match == ANY for rule in policy.rules):
                raise Forbidden("a deny cannot cover every address")
            async with self._repeats.turn(name):
                active = service.catalog.active.get(name)
                if active and not (chosen is None and is_same(active, policy, sender)):
                    continue
                notes = [f"it expires in {policy.ttl:,.0f} s"] if policy.ttl and not seconds else []
                if not (active and outlasts(active, policy.ttl)):
                    self._repeats.make_way()
                    request.condition = unchanged(active)
                    [reply] = await service.change([drafted], request)
                    notes += [*reply.notes, *(f"shadowed by {other}" for other in reply.shadowed_by)]
                    return _outcome(reply.deployment, request, notes) | _numbered(number)
            service.keyring.refund(sender)
            await self._repeats.give_way()
            if policy.is_block:
                notes += (
                    f"shadowed by {other}" for other in service.catalog.shadowing(policy, active.devices)
                )
            await service.dispatcher.settled([active.version.deployment], request.wait)
            report = await service.dispatcher.report(active.version.deployment)
            return _outcome(report, request, notes) | _numbered(number)
        raise Refusal(501, "Rule number currently in use")

    async def _delete(self, number: int, devices: list[str] | None, request: Request) -> Json:
        name, failed = f"openc2:{number}", "Firewall rule not removed or updated"
        async with self._repeats.turn(name):
            active = self._service.catalog.active.get(name)
            if active and devices and not set(devices).issuperset(active.devices):
                raise Refusal(500, f"{failed}: it is on other devices too, and is deleted from all or none")
            try:
                [reply] = await self._service.change([Draft(name)], request)
            except NotFound:
                raise Refusal(500, f"{failed}: there is no rule {number}") from None
        return _outcome(reply.deployment, request, [])

    def _devices(self, wanted: Specifiers) -> list[str] | None:
        """Those that meet every specifier. None if there is no specifier."""
        if (wanted.hostname, wanted.named_group, wanted.asset_id) == (None, None, None):
            return None
        found = [
            name
            for name, device in self._service.inventory.devices.items()
            if wanted.hostname in (None, name, device.host)
            and wanted.asset_id in (None, name)
            and wanted.named_group in (None, *device.groups)
        ]
        if not found:
            raise Refusal(404, "actuator.slpf: no device in the inventory matches")
        return found


def _features(wanted: list[Any], sender: Sender) -> Json:
    rate = (sender.limits or Limits()).rate * 60
    known = {"versions": ["1.0"], "profiles": ["slpf"], "pairs": commands.PAIRS, "rate_limit": rate}
    return {"status": 200} | ({"results": {name: known[name] for name in wanted}} if wanted else {})


def _numbered(number: int) -> Json:
    return {"results": {"slpf": {"rule_number": number}}}


def _outcome(report: DeploymentReport, request: Request, notes: list[str]) -> Json:
    """200 is said only once every device enforces it."""
    status = {"enforced": 200 if request.wait else 102, "pending": 102}.get(report.status, 500)
    errors = [f"{result.device}: {result.error}" for result in report.devices if result.error]
    return {"status": status, "status_text": "; ".join([report.status, *errors, *notes])}
