"""Changes that are rolled back unless a person confirms them in time."""

import asyncio
import time

from agentsvc.deployments import Deployment
from agentsvc.dispatch import Dispatcher
from agentsvc.errors import Conflict
from agentsvc.reports import DeploymentReport
from agentsvc.store.journal import Journal
from agentsvc.store.records import Batch, Event
from agentsvc.store.tables import deployments


class Confirmations:
    def __init__(self, journal: Journal, dispatcher: Dispatcher) -> None:
        self._journal, self._dispatcher = journal, dispatcher
        self._waiting: dict[str, tuple[Deployment, asyncio.TimerHandle]] = {}  # by policy

    def follow(self, deployment: Deployment) -> None:
        """Start the clock of a new deployment. A later version stops that of an earlier one."""
        if not deployment.is_new:
            return
        if earlier := self._waiting.pop(deployment.version.policy, None):
            earlier[1].cancel()
        if deployment.confirm_by:
            self._watch(deployment)

    async def confirm(self, id: str, actor: str) -> DeploymentReport:
        report = await self._dispatcher.report(id)
        if report.confirm_by is None:
            return report
        deployment, timer = self._waiting.get(report.policy, (None, None))
        if not (deployment and timer) or deployment.version.deployment != id or deployment.outcome:
            raise Conflict(
                f"it is too late to confirm {id}: {report.reason or 'a later version has replaced it'}"
            )
        timer.cancel()
        batch = Batch(
            statements=[deployments.update().where(deployments.c.id == id).values(confirm_by=None)],
            events=[Event("confirm", actor, report.policy, report.version, detail={"deployment": id})],
        )
        try:
            await self._journal.append(batch, lambda _: setattr(deployment, "confirm_by", None))
        finally:
            if self._waiting.get(report.policy) == (deployment, timer):
                del self._waiting[report.policy]
                if deployment.confirm_by:
                    self._watch(deployment)
        return deployment.report()

    def _watch(self, deployment: Deployment) -> None:
        left = (deployment.confirm_by or 0) - time.time()
        timer = asyncio.get_running_loop().call_later(max(0, left), self._lapse, deployment)
        self._waiting[deployment.version.policy] = deployment, timer

    def _lapse(self, deployment: Deployment) -> None:
        del self._waiting[deployment.version.policy]
        if deployment.confirm_by:
            deployment.reason = deployment.reason or "it was not confirmed in time"
            deployment.updated()
