"""This instance's place among those that share its store. On SQLite it is alone."""

import math
import time
from dataclasses import dataclass, field
from datetime import datetime

from agentsvc.reports import Report


class Profile(Report):
    """What an instance says of itself."""

    addresses: dict[str, list[str]]
    """For each device in its inventory, the addresses that it connects from."""
    able: set[str]
    """The devices to which it has shown that it can log in."""
    inventory: str
    """A digest, without secrets and paths."""


class InstanceReport(Report):
    name: str
    live: bool
    seen_at: datetime
    inventory: str
    """A digest. Instances that differ in it have yet to be given, or to reload, the same inventory."""
    drives: list[str]
    cannot_reach: list[str]
    """The devices to which it has not managed to log in, and which it would therefore not be given."""


@dataclass
class Peers:
    id: str = ""  # of this process
    live: dict[str, Profile] = field(default_factory=dict)  # by id
    devices: frozenset[str] = frozenset()  # in the inventories of the others
    lease_ends: float = math.inf  # on the monotonic clock

    @property
    def may_drive(self) -> bool:
        return time.monotonic() < self.lease_ends

    @property
    def is_senior(self) -> bool:
        return self.id == min(self.live, default=self.id)

    def is_in_charge(self, origin: str) -> bool:
        """A deployment is seen through by the instance that stored it, or else by the senior one."""
        return origin == self.id or (origin not in self.live and self.is_senior)
