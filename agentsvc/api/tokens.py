"""/tokens"""

from typing import Annotated

from fastapi import APIRouter, Query

from agentsvc.access.tokens import NewToken, TokenReport
from agentsvc.api import problems
from agentsvc.api.common import NoOptions, Strict
from agentsvc.api.gate import Admin
from agentsvc.reports import Report
from agentsvc_policies.errors import at

router = APIRouter(prefix="/tokens", tags=["tokens"])


class MadeToken(TokenReport):
    token: str
    """Shown this once."""


class TokenList(Report):
    tokens: list[TokenReport]


class RevokeOptions(Strict):
    withdraw: bool = False
    """Withdraw every policy that it owns."""


class Revoked(Report):
    name: str
    withdrawn: list[str]


@router.post("", status_code=201, responses=problems.described(409))
async def create_token(call: Admin, new: NewToken, _: NoOptions) -> MadeToken:
    with at("limits"):
        call.service.inventory.check_targets((new.limits and new.limits.targets) or ())
    secret, token = await call.service.keyring.create(new, call.sender.name)
    return MadeToken(**dict(token.report()), token=secret)


@router.get("")
async def list_tokens(call: Admin) -> TokenList:
    await call.service.keyring.refresh()
    return TokenList(tokens=[token.report() for token in call.service.keyring.tokens.values()])


@router.delete("/{name}", responses=problems.described(404))
async def revoke_token(call: Admin, name: str, options: Annotated[RevokeOptions, Query()]) -> Revoked:
    return Revoked(
        name=name, withdrawn=await call.service.keyring.revoke(name, call.sender.name, options.withdraw)
    )
