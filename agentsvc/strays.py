"""Deployments that wait for a device which is not in this instance's inventory."""

from collections.abc import Mapping

from agentsvc.catalog import Catalog
from agentsvc.deployments import Deployment, Job
from agentsvc.managed import ManagedDevice
from agentsvc.peers import Peers


class Strays:
    """Another instance may have the device for a while, since inventories are not all reloaded at once."""

    def __init__(self, devices: Mapping[str, ManagedDevice], peers: Peers, catalog: Catalog) -> None:
        self._devices, self._peers, self._catalog = devices, peers, catalog
        self._waiting: dict[str, set[Deployment]] = {}  # by device

    def add(self, device: str, deployment: Deployment) -> None:
        self._waiting.setdefault(device, set()).add(deployment)

    def settle(self) -> None:
        """Stop waiting for devices that no instance has, and take up those that this one has now."""
        for name, deployments in list(self._waiting.items()):
            pending = {d for d in deployments if name in d.results and d.results[name].status == "pending"}
            self._waiting[name] = pending
            if name in self._devices or not (pending and name in self._peers.devices):
                del self._waiting[name]
                for deployment in sorted(pending, key=lambda each: each.version.number):
                    self._resolve(name, deployment)

    def _resolve(self, name: str, deployment: Deployment) -> None:
        active = self._catalog.active.get(deployment.version.policy)
        policy = active.policy if active and name in active.devices else None
        job = Job(deployment, deployment.results[name], policy, deployment.probe, is_checked=False)
        if name not in self._devices:
            del deployment.results[name]
            job.announce(last=True)
        elif active and active.version != deployment.version:
            job.end("superseded")
        else:
            self._devices[name].submit(job)
