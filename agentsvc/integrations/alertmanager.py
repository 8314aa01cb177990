"""Alertmanager's webhook message."""

import hashlib
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from agentsvc.integrations.alerts import MAX_ALERTS, Alert, Reading
from agentsvc_policies.errors import quoted

State = Literal["firing", "resolved"]


class WebhookAlert(BaseModel):
    status: State | None = None
    labels: dict[str, str]
    fingerprint: Annotated[str, Field(pattern=r"^[0-9A-Za-z_-]{0,64}$")] = ""

    def identity(self) -> str:
        return self.fingerprint or hashlib.sha256(repr(sorted(self.labels.items())).encode()).hexdigest()[:16]


class Webhook(BaseModel):
    status: State
    alerts: Annotated[list[WebhookAlert], Field(max_length=MAX_ALERTS)]
    truncated: int = Field(0, alias="truncatedAlerts")


def read(message: Webhook, label: str, ttl: float) -> Reading:
    """A group can mix both statuses, and `endsAt` is no expiry."""
    reading = Reading()
    for alert in message.alerts:
        if address := alert.labels.get(label):
            firing = (alert.status or message.status) == "firing"
            reading.alerts.append(Alert(address, firing, ttl, alert.identity()))
        else:
            name = quoted(alert.labels.get("alertname", ""))
            reading.leave_out("refused", f"the alert {name} has no label {quoted(label)}")
    if message.truncated:
        reading.leave_out("refused", "Alertmanager left alerts out; set this receiver's max_alerts to 0")
    return reading
