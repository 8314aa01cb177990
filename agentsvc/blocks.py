"""Blocks of single addresses, each a policy of its own so that it can be lifted alone."""

from collections.abc import Sequence
from typing import Any

from agentsvc_policies import addresses
from agentsvc_policies.address_text import parse_addresses
from agentsvc_policies.addresses import EVERYTHING
from agentsvc_policies.errors import invalid


def claim_name(owner: str, tag: str, address: str, destination: bool) -> str:
    """One name for each owner, tag and address, however the address is written."""
    return claim_prefix(owner, tag, destination) + plain_address(address).replace("/", "_")


def plain_address(address: str) -> str:
    family, [part] = next(iter(parse_addresses([address]).items()))
    if part == EVERYTHING[family]:
        raise invalid("a block cannot cover every address")
    return next(addresses.describe(family, part))


def claim_prefix(owner: str, tag: str, destination: bool) -> str:
    return f"block:{owner}:{tag}:{'to' if destination else 'from'}:"


def claim_owner(name: str) -> str | None:
    return name.split(":")[1] if name.startswith("block:") else None


def block_document(
    name: str, address: str, destination: bool, ttl: str | float | None, targets: Sequence[str] | None
) -> dict[str, Any]:
    rule = {"action": "deny", "destination" if destination else "source": address}
    optional = {"ttl": ttl, "targets": targets}
    return {"name": name, "rules": [rule]} | {
        key: value for key, value in optional.items() if value is not None
    }
