"""A policy that has been read and found sound, ready to be stored."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from pydantic_core import PydanticSerializationError, to_json

from agentsvc.access import agents
from agentsvc.access.roles import Limits
from agentsvc.store.database import Database
from agentsvc.store.records import Change, ChangeKind, Document, Version
from agentsvc_policies.errors import invalid
from agentsvc_policies.model import Policy
from agentsvc_policies.parsing import check_document, parse_policy
from agentsvc_policies.schema import PolicyDocument


class AddressList(NamedTuple):
    """The contents of a shared network."""

    digest: str
    addresses: Sequence[str]


Shared = Mapping[str, AddressList]


class Draft(NamedTuple):
    """With no policy, it withdraws the one of that name."""

    name: str
    policy: Policy | None = None
    document: Document | None = None
    networks: Mapping[str, str] = {}  # the digest of each shared network that it was read with
    strict: bool = False
    lists: Shared = MappingProxyType({})  # those networks themselves

    def change(self, kind: ChangeKind, actor: str, owner: str, **more: Any) -> Change:
        networks = json.dumps(self.networks, sort_keys=True) if self.networks else None
        return Change(
            kind, actor, self.name, owner, self.document, networks=networks, strict=self.strict, **more
        )

    def with_networks(self, shared: Shared) -> "Draft":
        """The same document, read again if a network that it uses has changed."""
        if all(name in shared and shared[name].digest == digest for name, digest in self.networks.items()):
            return self
        assert self.document
        return _read(json.loads(self.document.body), self.document, shared, self.strict)


def draft(
    data: Any, shared: Shared | None = None, limits: Limits | None = None, strict: bool = False
) -> Draft:
    """An agent, which has `limits`, cannot use shared networks: they could outgrow its caps later."""
    checked = check_document(data)
    if limits:
        agents.fill_in(checked, limits)
    try:
        body = to_json(checked)
    except PydanticSerializationError:
        raise invalid(
            "some text holds half a Unicode surrogate pair, such as \\ud800, which is no character"
        ) from None
    document = Document(hashlib.sha256(body).hexdigest(), body)
    return _read(checked, document, {} if limits else shared or {}, strict=strict or bool(limits))


def stored_draft(database: Database, version: Version, body: bytes | None = None) -> Draft:
    """A version as it was read when it was made."""
    if version.digest is None:
        return Draft(version.policy)
    document = Document(version.digest, body) if body else database.document(version.digest)
    return _read(json.loads(document.body), document, stored_networks(database, version), version.strict)


def stored_networks(database: Database, version: Version) -> Shared:
    return {
        name: AddressList(digest, json.loads(database.document(digest).body))
        for name, digest in (json.loads(version.networks) if version.networks else {}).items()
    }


def _read(data: PolicyDocument, document: Document, shared: Shared, strict: bool) -> Draft:
    lookups = _Lookups(shared)
    policy = parse_policy(data, shared=lookups, strict=strict)
    return Draft(policy.name, policy, document, lookups.used, strict, {n: shared[n] for n in lookups.used})


class _Lookups(Mapping[str, Sequence[str]]):
    """Shared networks that remember which of them were read."""

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self.used: dict[str, str] = {}

    def __getitem__(self, name: str) -> Sequence[str]:
        self.used[name], addresses = self._shared[name]
        return addresses

    def __contains__(self, name: object) -> bool:
        return name in self._shared

    def __iter__(self) -> Iterator[str]:
        return iter(self._shared)

    def __len__(self) -> int:
        return len(self._shared)
