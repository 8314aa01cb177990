"""/blocks: a short way to send and lift one-address policies."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from agentsvc import blocks
from agentsvc.api.common import CHANGE_HEADERS, ChangeOptions, Options, Strict, change_responses, respond
from agentsvc.api.gate import Writer
from agentsvc.drafts import Draft
from agentsvc.reports import PolicySummary, Reply, Report
from agentsvc_drivers.threads import compute
from agentsvc_policies.address_text import parse_addresses
from agentsvc_policies.errors import InputError, Problem, at

router = APIRouter(prefix="/blocks", tags=["blocks"])
Tag = Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]{1,32}$")]


class Claims(Strict):
    addresses: Annotated[list[str], Field(min_length=1, max_length=1000, examples=[["198.51.100.7"]])]
    tag: Tag = "default"
    """Keeps one sender's reasons for blocking an address apart."""
    destination: bool = False
    """Deny traffic to the addresses, not from them."""

    def by_name(self, owner: str) -> dict[str, str]:
        named = {}
        for index, address in enumerate(self.addresses):
            with at("addresses", index):
                named[blocks.claim_name(owner, self.tag, address, self.destination)] = address
        return named


class NewClaims(Claims):
    ttl: str | Annotated[float, Field(strict=True)] | None = Field(None, examples=["15m"])
    targets: Annotated[list[str], Field(min_length=1)] | None = None


class LiftedClaims(Claims, ChangeOptions):
    pass


class Blocked(Report):
    replies: list[Reply]


class Unblocked(Blocked):
    not_claimed: list[str]
    """Addresses on which the sender had no claim under this tag."""
    remaining: list[PolicySummary]
    """Up to 100 blocks that still name one of the addresses."""


@router.post("", response_model=Blocked, responses=change_responses(Blocked), openapi_extra=CHANGE_HEADERS)
async def block(call: Writer, options: Options, claims: NewClaims, http: Request) -> Response:
    """Deny each address, as a policy of its own. If one is at fault, none is stored."""
    asked, named = await options.request(call, http), claims.by_name(call.sender.name)
    try:
        drafts = [
            call.service.draft(
                blocks.block_document(name, address, claims.destination, claims.ttl, claims.targets),
                call.sender,
            )
            for name, address in named.items()
        ]
        replies = await call.service.change(drafts, asked)
    except InputError as error:
        raise InputError(
            *(Problem(p.cause) if p.path[:1] == ("rules",) else p for p in error.problems)
        ) from None
    return respond(Blocked(replies=replies), replies)


@router.delete(
    "", response_model=Unblocked, responses=change_responses(Unblocked), openapi_extra=CHANGE_HEADERS
)
async def unblock(call: Writer, query: Annotated[LiftedClaims, Query()], http: Request) -> Response:
    """Lift the sender's own claims, and list the blocks that remain."""
    service, named = call.service, query.by_name(call.sender.name)
    asked = await query.request(call, http)
    held = {name: Draft(name) for name in named if service.knows(name)}
    replies = await service.change(list(held.values()), asked)
    lifted, others = parse_addresses(query.addresses), service.catalog.active.copy()
    remaining = await compute(
        len(others),
        lambda: [
            a for n, a in others.items() if a.policy.is_block and n not in held and a.policy.names(lifted)
        ],
    )
    lifted_names = {reply.policy for reply in replies}
    body = Unblocked(
        replies=replies,
        not_claimed=[address for name, address in named.items() if name not in lifted_names],
        remaining=[active.summary() for active in remaining[:100]],
    )
    return respond(body, replies)
