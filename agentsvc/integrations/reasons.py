"""Why an address is blocked. The reasons are the words of the block's description, so the store has them."""

import json
from collections.abc import Iterable

from agentsvc.catalog import Active
from agentsvc.service import Service

_MOST = 50
_UNNAMED = frozenset({"(unnamed)"})
_MANY = frozenset({"(many)"})  # too many to keep; no reason resolves it


def after(reasons: frozenset[str], alerts: Iterable[tuple[bool, str | None]]) -> frozenset[str]:
    """Each alert is whether it is firing, and its reason. One that resolves no reason resolves all."""
    found = set(reasons)
    for firing, reason in alerts:
        if firing:
            found.update([reason] if reason else _UNNAMED)
        elif reason:
            found.discard(reason)
        else:
            found.clear()
    return _MANY if len(found) > _MOST or found >= _MANY else frozenset(found)


def described(reasons: frozenset[str]) -> dict[str, str]:
    """The fields that hold them in a policy."""
    return {} if reasons == _UNNAMED else {"description": " ".join(sorted(reasons))}


class StoredReasons:
    """A cache, since a repeated alert must not cost a look at the store."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._known: dict[str, tuple[str, frozenset[str]]] = {}  # by policy, with its document's digest

    async def of(self, active: Active) -> frozenset[str]:
        name, digest = active.policy.name, active.version.digest or ""
        read_from, reasons = self._known.get(name, (None, _UNNAMED))
        if read_from != digest:
            stored = await self._service.journal.run(lambda store: store.document(digest))
            reasons = frozenset(json.loads(stored.body).get("description", "").split()) or _UNNAMED
            self._known[name], held = (digest, reasons), self._service.catalog.active
            if len(self._known) > 2 * len(held) + 1000:  # blocks that have ended leave entries behind
                self._known = {name: known for name, known in self._known.items() if name in held}
        return reasons
