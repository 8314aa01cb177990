"""/alerts: detectors' messages, in agentsvc's own form, Alertmanager's or Suricata's."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.routing import APIRoute
from pydantic import BeforeValidator, Field, TypeAdapter, WithJsonSchema
from starlette.exceptions import HTTPException

from agentsvc import dispatch
from agentsvc.api.blocks import Tag
from agentsvc.api.common import Strict
from agentsvc.api.gate import Call, Writer
from agentsvc.integrations import alertmanager, suricata
from agentsvc.integrations.alerts import MAX_ALERTS, Alert, Kind, Outcome, Reading
from agentsvc.reports import Report
from agentsvc_drivers.threads import compute
from agentsvc_policies import documents
from agentsvc_policies.address_text import parse_addresses
from agentsvc_policies.errors import at
from agentsvc_policies.units import parse_seconds

Seconds = Annotated[float, BeforeValidator(parse_seconds), WithJsonSchema({"type": ["string", "number"]})]


class _Route(APIRoute):
    """Alertmanager, like most forwarders, drops what gets a 429 and sends again what gets a 503."""

    def get_route_handler(self) -> Callable[[Request], Any]:
        handle: Callable[[Request], Awaitable[Response]] = super().get_route_handler()

        async def shedding(http: Request) -> Response:
            try:
                return await handle(http)
            except HTTPException as error:
                error.status_code = 503 if error.status_code == 429 else error.status_code
                raise

        return shedding


router = APIRouter(prefix="/alerts", tags=["detectors"], route_class=_Route)


class AlertOptions(Strict):
    tag: Tag = "alert"
    """Keeps one detector's blocks apart from another's that has the same token."""
    targets: list[str] = []  # noqa: RUF012
    """Devices or groups. Default: every device that the sender may change."""
    ttl: Seconds | None = None
    """For an alert that gives none. Default: an agent's own default, or else 1h."""
    wait: Annotated[float, Field(ge=0, le=3600)] = 5
    """Seconds to wait for the devices."""
    dry_run: bool = False


class AlertmanagerOptions(AlertOptions):
    tag: Tag = "alertmanager"
    ttl: Seconds = 5 * 3600
    """Keep it above the route's `repeat_interval`."""
    label: str = "source_ip"
    """The label that holds the attacker's address."""


class SuricataOptions(AlertOptions):
    tag: Tag = "suricata"
    home: list[str] = []  # noqa: RUF012
    """Your networks, besides the protected addresses. Default: the private ranges."""
    severity: Annotated[int, Field(ge=1, le=255)] = 2
    """Act on this severity and worse. 1 is the worst."""
    any_protocol: bool = False
    """Also act on UDP and ICMP, whose sources are easily forged."""


class OwnAlert(Strict):
    address: Annotated[str, Field(examples=["198.51.100.7"])]
    status: Literal["firing", "resolved"] = "firing"
    ttl: Seconds | None = None
    reason: Annotated[str, Field(pattern=r"^[A-Za-z0-9._:@+-]{1,200}$")] | None = None
    """The block is lifted when each of its reasons is resolved."""


class OwnAlerts(Strict):
    alerts: Annotated[list[OwnAlert], Field(max_length=MAX_ALERTS)]
    destination: bool = False
    """Deny traffic to the addresses, not from them."""
    complete: bool = False
    """These are all that are firing: lift the sender's other blocks with this tag."""


class Outcomes(Report):
    outcomes: list[Outcome]


OWN, WEBHOOK = TypeAdapter(OwnAlerts), TypeAdapter(alertmanager.Webhook)


def _body(schema: dict[str, Any], media_type: str = "application/json") -> dict[str, Any]:
    """Bodies are read by hand, so that a long one is read off the event loop."""
    return {"requestBody": {"required": True, "content": {media_type: {"schema": schema}}}}


@router.post("", response_model=Outcomes, openapi_extra=_body({"$ref": "#/components/schemas/OwnAlerts"}))
async def take_alerts(call: Writer, options: Annotated[AlertOptions, Query()], http: Request) -> Response:
    """Block and unblock addresses. A repeat costs nothing, and one that is refused takes no other with it."""
    raw = await http.body()
    body = await compute(len(raw) // 30, lambda: documents.validate(OWN, documents.load(raw)))
    alerts = [Alert(a.address, a.status == "firing", a.ttl or options.ttl, a.reason) for a in body.alerts]
    return await _take(call, options, http, Reading(alerts), body.destination, body.complete)


@router.post(
    "/alertmanager", response_model=Outcomes, openapi_extra=_body({"$ref": "#/components/schemas/Webhook"})
)
async def take_alertmanager(
    call: Writer, options: Annotated[AlertmanagerOptions, Query()], http: Request
) -> Response:
    """Alertmanager's webhook. An address is blocked while any alert that names it is firing."""
    raw = await http.body()

    def read() -> Reading:
        message = documents.validate(WEBHOOK, documents.load(raw))
        return alertmanager.read(message, options.label, options.ttl)

    return await _take(call, options, http, await compute(len(raw) // 100, read))


@router.post("/suricata", response_model=Outcomes, openapi_extra=_body({"type": "string"}, "text/plain"))
async def take_suricata(
    call: Writer, options: Annotated[SuricataOptions, Query()], http: Request
) -> Response:
    """EVE records, one on each line or as a JSON array. The attacker in each alert is blocked."""
    with at("home"):
        parse_addresses(options.home)
    raw, service = await http.body(), call.service
    known = (device.wanted.facts for device in service.devices.values())
    home = [*(options.home or suricata.PRIVATE), *service.inventory.protected]
    home += (address for facts in known if facts for address in facts.addresses)
    reading = await compute(
        len(raw) // 100, lambda: suricata.read(raw, home, options.severity, options.any_protocol, options.ttl)
    )
    return await _take(call, options, http, reading)


async def _take(
    call: Call,
    options: AlertOptions,
    http: Request,
    reading: Reading,
    destination: bool = False,
    complete: bool = False,
) -> Response:
    kind = Kind(options.tag, options.targets or None, destination, complete)
    request = dispatch.Request(call.sender, options.wait, options.dry_run)
    outcomes = await http.app.state.alerts.take(reading, kind, request)
    return Response(Outcomes(outcomes=outcomes).model_dump_json(), media_type="application/json")
