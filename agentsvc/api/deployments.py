"""/deployments"""

from typing import Annotated

from fastapi import APIRouter, Query
from sqlalchemy import select

from agentsvc.api import problems
from agentsvc.api.common import NoOptions, Page
from agentsvc.api.gate import Operator, Reader
from agentsvc.deployments import stored_report
from agentsvc.reports import DeploymentReport, Report, Status
from agentsvc.store.tables import deployments, versions

router = APIRouter(prefix="/deployments", tags=["deployments"])


class DeploymentFilter(Page):
    policy: str | None = None
    status: Status | None = None


class DeploymentPage(Report):
    deployments: list[DeploymentReport]
    withdrawals: list[str]
    """The ids of those that take a policy off its devices."""
    next: str | None


@router.get("")
async def list_deployments(call: Reader, query: Annotated[DeploymentFilter, Query()]) -> DeploymentPage:
    """Newest first."""
    equal = query.model_dump(include={"policy", "status"}, exclude_none=True)
    rows = await call.service.journal.read(
        lambda store: store.deployments(query.cursor, query.limit + 1, **equal)
    )
    page = rows[: query.limit]
    same = (versions.c.policy == deployments.c.policy) & (versions.c.number == deployments.c.version)
    digests = (
        select(deployments.c.id, versions.c.digest)
        .join(versions, same)
        .where(deployments.c.id.in_([row.id for row in page]))
    )
    found = await call.service.journal.run(lambda store: store.rows(digests))
    return DeploymentPage(
        deployments=list(map(stored_report, page)),
        withdrawals=[id for id, digest in found if digest is None],
        next=page[-1].id if page != rows else None,
    )


@router.get("/{id}", responses=problems.described(404))
async def get_deployment(call: Reader, id: str) -> DeploymentReport:
    return await call.service.dispatcher.report(id)


@router.post("/{id}/confirm", responses=problems.described(404, 409))
async def confirm_deployment(call: Operator, id: str, _: NoOptions) -> DeploymentReport:
    """Keep a change that was sent with `?confirm`."""
    return await call.service.confirmations.confirm(id, call.sender.name)
