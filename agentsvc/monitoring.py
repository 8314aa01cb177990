"""What the service shows of itself: its log, and Prometheus metrics."""

import logging
from collections.abc import Callable, Iterator, Mapping

import structlog
from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from agentsvc.catalog import Catalog
from agentsvc.deployments import Deployment
from agentsvc.managed import ManagedDevice
from agentsvc.peers import Peers
from agentsvc.reports import DeviceReport
from agentsvc.store.journal import Journal
from agentsvc.store.records import Event

_BUCKETS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
_GAUGES: dict[str, tuple[str, Callable[[DeviceReport], float | None]]] = {
    "reachable": ("1 if the service is logged in", lambda d: d.reachable),
    "healthy": ("1 if it is reachable and has no error", lambda d: d.reachable and not d.error),
    "paused": ("1 if it is paused or released", lambda d: d.paused),
    "entries": ("Entries that it holds", lambda d: d.entries),
    "capacity": ("The most entries that it may hold", lambda d: d.capacity),
    "pending": ("Changes that have not reached it", lambda d: d.pending),
    "refused": ("Policies whose latest version it would not take", lambda d: len(d.refused)),
    "cpu_percent": ("Its latest CPU load", lambda d: d.cpu_percent),
}

log = logging.getLogger("agentsvc.events")


def set_up_logging(as_json: bool) -> None:
    """One line for each record, on standard error. Users' text is escaped in both forms."""
    processors = structlog.processors
    formatter = structlog.stdlib.ProcessorFormatter(
        foreign_pre_chain=[
            processors.TimeStamper("iso"),
            processors.add_log_level,
            structlog.stdlib.ExtraAdder(),
            processors.format_exc_info,
        ],
        processor=processors.JSONRenderer()
        if as_json
        else processors.LogfmtRenderer(key_order=("timestamp", "level", "event")),
    )
    handler = logging.StreamHandler()
    handler.setFormatter(formatter)
    logging.basicConfig(handlers=[handler])
    logging.getLogger("agentsvc").setLevel(logging.INFO)


class Monitor(Collector):
    def __init__(
        self, devices: Mapping[str, ManagedDevice], catalog: Catalog, journal: Journal, peers: Peers
    ) -> None:
        self._devices, self._catalog, self._journal, self._peers = devices, catalog, journal, peers
        self.registry = registry = CollectorRegistry()
        self._events = Counter(
            "agentsvc_events", "Rows added to the log", ("kind", "device"), registry=registry
        )
        self._deployments = Counter(
            "agentsvc_deployments", "Deployments that have reached a status", ("status",), registry=registry
        )
        self._seconds = Histogram(
            "agentsvc_enforce_seconds",
            "From a request to its read-back, without probes",
            ("device",),
            buckets=_BUCKETS,
            registry=registry,
        )
        self.problems = Counter("agentsvc_problems", "Requests turned down", ("status",), registry=registry)
        registry.register(self)
        ProcessCollector(registry=registry)

    def see(self, event: Event) -> None:
        self._events.labels(event.kind, event.device or "").inc()
        detail = event.detail or {}
        is_bad = event.kind in ("drift", "guard", "denied") or detail.get("error") or detail.get("errors")
        if log.isEnabledFor(level := logging.WARNING if is_bad else logging.INFO):
            fields = {
                name: getattr(event, name) for name in ("actor", "policy", "version", "device", "detail")
            }
            log.log(level, event.kind, extra={name: value for name, value in fields.items() if value})

    def follow(self, deployment: Deployment) -> None:
        """One instance counts each deployment, so that a sum over instances is right."""
        if (
            self._peers.is_in_charge(deployment.origin)
            and (status := deployment.status) != deployment.counted
        ):
            deployment.counted = status
            self._deployments.labels(status).inc()
            for result in deployment.results.values():
                if status == "enforced" and result.timing_ms:
                    self._seconds.labels(result.device).observe(result.timing_ms.total / 1000)

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("agentsvc_policies", "Active policies", len(self._catalog.active))
        yield GaugeMetricFamily(
            "agentsvc_store_writable", "0 if the last write failed", not self._journal.error
        )
        yield GaugeMetricFamily("agentsvc_instances", "Live instances", len(self._peers.live) or 1)
        reports = [device.report() for device in self._devices.values()]
        for name, (meaning, figure) in _GAUGES.items():
            family = GaugeMetricFamily(f"agentsvc_device_{name}", meaning, labels=["device"])
            for report in reports:
                if (value := figure(report)) is not None:
                    family.add_metric([report.name], value)
            yield family
