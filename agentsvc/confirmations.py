"""Changes that are rolled back unless a person confirms them in time."""

import asyncio
import time
from functools import partial

from agentsvc.deployments import Deployment
from agentsvc.dispatch import Dispatcher
from agentsvc.errors import Conflict, StoreError
from agentsvc.reports import DeploymentReport
from agentsvc.store.journal import Journal
from agentsvc.store.records import Batch, Event
from agentsvc.store.tables import deployments
from agentsvc.tasks import Tasks


class Confirmations:
    """A confirmation and a lapse are each decided in a commit, so only one of them can happen."""

    def __init__(self, journal: Journal, dispatcher: Dispatcher, tasks: Tasks) -> None:
        self._journal, self._dispatcher, self._tasks = journal, dispatcher, tasks
        self._waiting: dict[str, tuple[Deployment, asyncio.Future[None]]] = {}  # by policy

    def follow(self, deployment: Deployment) -> None:
        """Start the clock of a new deployment. A later version stops that of an earlier one."""
        if not deployment.is_new:
            return
        if earlier := self._waiting.pop(deployment.version.policy, None):
            earlier[1].cancel()
        if deployment.confirm_by:
            self._waiting[deployment.version.policy] = deployment, self._tasks.spawn(self._watch(deployment))

    async def confirm(self, id: str, actor: str) -> DeploymentReport:
        report = await self._dispatcher.report(id)
        if report.confirm_by is None:
            return report

        def check() -> None:
            deployment = self._dispatcher.live.get(id)
            reason = deployment.reason if deployment else report.reason
            if deployment and deployment.confirm_by is None:
                return
            if not (deployment and self._is_waiting(deployment)) or reason:
                raise Conflict(
                    f"it is too late to confirm {id}: {reason or 'a later version has replaced it'}"
                )
            if (deployment.confirm_by or 0) <= time.time():
                raise Conflict(f"it is too late to confirm {id}: its time is up")

        batch = Batch(
            statements=[deployments.update().where(deployments.c.id == id).values(confirm_by=None)],
            events=[Event("confirm", actor, report.policy, report.version, detail={"deployment": id})],
        )
        await self._journal.append(batch, lambda _: self.confirmed(id), check)
        return await self._dispatcher.report(id)

    def confirmed(self, id: str) -> None:
        if deployment := self._dispatcher.live.get(id):
            deployment.confirm_by = None
            if self._is_waiting(deployment):
                self._waiting.pop(deployment.version.policy)[1].cancel()

    def _is_waiting(self, deployment: Deployment) -> bool:
        return self._waiting.get(deployment.version.policy, (None,))[0] is deployment

    async def _watch(self, deployment: Deployment) -> None:
        while (left := (deployment.confirm_by or 0) - time.time()) > 0:
            await asyncio.sleep(left)
        while self._is_waiting(deployment):
            try:
                await self._journal.commit(Batch(), partial(self._lapse, deployment))
            except StoreError:
                await asyncio.sleep(1)

    def _lapse(self, deployment: Deployment) -> None:
        if self._is_waiting(deployment):
            del self._waiting[deployment.version.policy]
            deployment.reason = deployment.reason or "it was not confirmed in time"
            deployment.updated()
