"""Tokens as they are stored. The service and the `token` commands both write them."""

import hashlib
import secrets
import time
from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple, Self

from pydantic import BaseModel, ConfigDict, model_validator
from sqlalchemy import select

from agentsvc.access.roles import Limits, Role, Sender, TokenName
from agentsvc.errors import Conflict, NotFound
from agentsvc.reports import Report
from agentsvc.store.database import Database
from agentsvc.store.records import Batch, Event
from agentsvc.store.tables import tokens
from agentsvc_policies.errors import quoted


class NewToken(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    name: TokenName
    """It owns the token's policies. A revoked name can be used again, and keeps them."""
    role: Role
    limits: Limits | None = None

    @model_validator(mode="after")
    def _limits_are_for_agents(self) -> Self:
        if self.role == "agent":
            self.limits = self.limits or Limits()
        elif self.limits:
            raise ValueError(f"only an agent has limits; they would mean nothing for the role {self.role}")
        return self


class TokenReport(Report):
    name: str
    role: Role
    limits: Limits | None
    created_at: datetime
    revoked_at: datetime | None


class Token(NamedTuple):
    name: str
    role: Role
    digest: str
    limits: str | None
    created_at: float
    revoked_at: float | None = None
    withdrawer: str | None = None

    def sender(self) -> Sender:
        return Sender(self.name, self.role, Limits.model_validate_json(self.limits) if self.limits else None)

    def report(self) -> TokenReport:
        return TokenReport.model_validate(self._asdict() | {"limits": self.sender().limits})


def digest_of(secret: str) -> str:
    """A token is 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(secret.encode()).hexdigest()


def mint(new: NewToken) -> tuple[str, Token]:
    secret, limits = f"asv_{secrets.token_urlsafe(32)}", new.limits.model_dump_json() if new.limits else None
    return secret, Token(new.name, new.role, digest_of(secret), limits, time.time())


def stored(database: Database) -> dict[str, Token]:
    return {row.name: Token(*row) for row in database.rows(select(tokens).order_by(tokens.c.name))}


def check_free(known: Mapping[str, Token], name: str) -> None:
    if (earlier := known.get(name)) and (earlier.revoked_at is None or earlier.withdrawer):
        state = (
            "has policies that are yet to be withdrawn" if earlier.revoked_at else "exists; revoke it first"
        )
        raise Conflict(f"the token {name} {state}")


def creation(token: Token, actor: str) -> Batch:
    detail = token.report().model_dump(mode="json", include={"name", "role", "limits"})
    replace = [tokens.delete().where(tokens.c.name == token.name), tokens.insert().values(token._asdict())]
    return Batch(statements=replace, events=[Event("token", actor, detail=detail)])


def revocation(token: Token | None, name: str, actor: str, withdraw: bool) -> Batch:
    if token is None:
        raise NotFound(f"there is no token named {quoted(name)}")
    update = tokens.update().where(tokens.c.name == name)
    update = update.values(revoked_at=token.revoked_at or time.time(), withdrawer=actor if withdraw else None)
    return Batch(
        statements=[update], events=[Event("revoke", actor, detail={"name": name, "withdraw": withdraw})]
    )


def withdrawn(name: str) -> Batch:
    return Batch(statements=[tokens.update().where(tokens.c.name == name).values(withdrawer=None)])
