"""/instances and /inventory"""

from fastapi import APIRouter

from agentsvc.api import problems
from agentsvc.api.common import NoOptions
from agentsvc.api.gate import Admin, Reader
from agentsvc.peers import InstanceReport
from agentsvc.reloading import Reloaded
from agentsvc.reports import Report

router = APIRouter(tags=["service"])


class InstanceList(Report):
    instances: list[InstanceReport]


@router.get("/instances")
async def list_instances(call: Reader) -> InstanceList:
    """Those that share the store, or did within the last week. Empty on SQLite."""
    return InstanceList(instances=call.service.fleet.sharing.reports() if call.service.fleet else [])


@router.post("/inventory/reload", responses=problems.described(409))
async def reload_inventory(call: Admin, _: NoOptions) -> Reloaded:
    """Read the inventory file again, and have every other instance read its own.

    Nothing changes if the file is at fault, or if a stored policy could no longer be enforced.
    """
    return await call.service.reloader.reload(call.sender.name)
