"""The application, and its OpenAPI spec. `python -m agentsvc.api.app` prints the spec."""

import json
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.staticfiles import StaticFiles
from pydantic import TypeAdapter

from agentsvc import console
from agentsvc.api import (
    alerts,
    blocks,
    deployments,
    devices,
    examples,
    fleet,
    gate,
    identity,
    networks,
    openc2,
    policies,
    problems,
    tokens,
    watching,
)
from agentsvc.errors import StoreError
from agentsvc.feed import Feed
from agentsvc.integrations.alerts import Alerts
from agentsvc.integrations.openc2 import Consumer
from agentsvc.integrations.repeats import Repeats
from agentsvc.service import Service
from agentsvc_policies.schema import POLICY_SCHEMA


class Api(FastAPI):
    """Call `attach` before serving it."""

    def __init__(self) -> None:
        summary = "Turns a security decision into an enforced firewall rule, and reports what it cost."
        super().__init__(
            title="agentsvc",
            summary=summary,
            version=version("agentsvc"),
            docs_url=None,
            redoc_url=None,
            generate_unique_id_function=lambda route: route.name,
        )
        problems.install(self)
        self.add_route("/docs", show_spec, include_in_schema=False)
        self.mount("/docs", StaticFiles(packages=[("fastapi_offline", "static")]))
        self.add_middleware(gate.BodyGate)
        for module in (
            policies,
            blocks,
            alerts,
            networks,
            deployments,
            devices,
            tokens,
            identity,
            watching,
            fleet,
        ):
            self.include_router(
                module.router, responses=problems.described(400, 401, 403, 413, 422, 429, 503)
            )
        self.include_router(openc2.router)
        self.add_api_route("/healthz", health, tags=["service"], responses=problems.described(503))
        console.install(self)

    def attach(self, service: Service) -> None:
        repeats = Repeats(service)
        self.state.service, self.state.feed = service, Feed(service)
        self.state.alerts, self.state.openc2 = Alerts(service, repeats), Consumer(service, repeats)

    def openapi(self) -> dict[str, Any]:
        """Add what the routes do not declare through FastAPI."""
        spec = super().openapi()
        schemas = spec["components"]["schemas"]
        adapters: list[TypeAdapter[Any]] = [
            POLICY_SCHEMA,
            alerts.OWN,
            alerts.WEBHOOK,
            networks.NETWORK_SCHEMA,
            TypeAdapter(problems.ProblemDocument),
        ]
        for adapter in adapters:
            schema = adapter.json_schema(ref_template="#/components/schemas/{model}")
            schemas |= schema.pop("$defs", {}) | {schema["title"]: schema}
        schemas["Reply"]["examples"] = [examples.REPLY]
        return spec


async def show_spec(_: Request) -> Response:
    """With its scripts from here: one from elsewhere could read the console's token."""
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title="agentsvc",
        swagger_js_url="docs/swagger-ui-bundle.js",
        swagger_css_url="docs/swagger-ui.css",
        swagger_favicon_url="docs/favicon.png",
    )


async def health(http: Request) -> dict[str, str]:
    """The service is running, and is in touch with a store that it shares. It needs no token."""
    if not http.app.state.service.peers.may_drive:
        raise StoreError("this instance cannot reach the store")
    return {"status": "ok"}


if __name__ == "__main__":
    print(json.dumps(Api().openapi(), indent=2))
