"""The changes that have cut us off from a device until its revert timer ran out."""

import time
from collections import Counter, deque
from collections.abc import Hashable

from agentsvc_drivers.errors import Final

Suspects = frozenset[Hashable]  # the parts of a change that could lock us out

_PAUSE_SECONDS = 600
_MOST_ALIKE = 2
_MOST_IN_ANY_COMPANY = 5  # above what halving a batch of two costs its innocent half


class Lockouts:
    def __init__(self) -> None:
        self._past: deque[tuple[float, Suspects]] = deque(maxlen=32)

    def add(self, suspects: Suspects) -> None:
        self._past.append((time.monotonic(), suspects))

    def check(self, suspects: Suspects) -> None:
        """Refuse what has cut us off twice, with anything added, and any part that keeps being involved."""
        related = [(at, earlier) for at, earlier in self._past if not earlier.isdisjoint(suspects)]
        if not related or time.monotonic() > related[-1][0] + _PAUSE_SECONDS:
            return
        involved = Counter(part for _, earlier in related for part in earlier & suspects)
        alike = sum(earlier <= suspects for _, earlier in related)
        if alike >= _MOST_ALIKE or max(involved.values()) >= _MOST_IN_ANY_COMPANY:
            raise Final("these rules have twice cut our connection; not trying them again for ten minutes")
