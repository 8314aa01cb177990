"""/deployments"""

from typing import Annotated

from fastapi import APIRouter, Query

from agentsvc.api import problems
from agentsvc.api.common import Page
from agentsvc.api.gate import Caller
from agentsvc.deployments import stored_report
from agentsvc.errors import NotFound
from agentsvc.reports import DeploymentReport, Report, Status
from agentsvc_policies.errors import quoted

router = APIRouter(prefix="/deployments", tags=["deployments"])


class DeploymentFilter(Page):
    policy: str | None = None
    status: Status | None = None


class DeploymentPage(Report):
    deployments: list[DeploymentReport]
    next: str | None


@router.get("")
async def list_deployments(call: Caller, query: Annotated[DeploymentFilter, Query()]) -> DeploymentPage:
    """Newest first."""
    equal = query.model_dump(include={"policy", "status"}, exclude_none=True)
    await call.service.journal.flush()
    rows = await call.service.journal.run(
        lambda store: store.deployments(query.cursor, query.limit + 1, **equal)
    )
    page = rows[: query.limit]
    return DeploymentPage(
        deployments=list(map(stored_report, page)), next=page[-1].id if page != rows else None
    )


@router.get("/{id}", responses=problems.described(404))
async def get_deployment(call: Caller, id: str) -> DeploymentReport:
    await call.service.journal.flush()
    rows = await call.service.journal.run(lambda store: store.deployments(id=id))
    if not rows:
        raise NotFound(f"there is no deployment {quoted(id)}")
    return stored_report(rows[0])
