"""/whoami"""

from fastapi import APIRouter

from agentsvc.access.roles import Role
from agentsvc.api.gate import Reader
from agentsvc.reports import Report

router = APIRouter(tags=["tokens"])


class Identity(Report):
    name: str
    role: Role


@router.get("/whoami")
async def get_identity(call: Reader) -> Identity:
    """The name and role of the token that is sent."""
    return Identity(name=call.sender.name, role=call.sender.role)
