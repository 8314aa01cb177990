"""A policy that has been read and found sound, ready to be stored."""

import hashlib
import json
from typing import Any, NamedTuple

from pydantic_core import to_json

from agentsvc.store.database import Database, Document, Version
from agentsvc_policies.model import Policy
from agentsvc_policies.parsing import check_document, parse_policy


class Draft(NamedTuple):
    """With no policy, it withdraws the one of that name."""

    name: str
    policy: Policy | None = None
    document: Document | None = None


def draft(data: Any) -> Draft:
    checked = check_document(data)
    policy, body = parse_policy(checked), to_json(checked)
    return Draft(policy.name, policy, Document(hashlib.sha256(body).hexdigest(), body))


def stored_policy(body: bytes) -> Policy:
    return parse_policy(json.loads(body))


def stored_draft(database: Database, version: Version) -> Draft:
    if version.digest is None:
        return Draft(version.policy)
    document = database.document(version.digest)
    return Draft(version.policy, stored_policy(document.body), document)
