"""What the service needs from a platform."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from agentsvc_drivers.cpu import CpuSource
from agentsvc_drivers.device import Device
from agentsvc_drivers.transports.stream import Traffic
from agentsvc_policies.composition import Connection
from agentsvc_policies.model import Policy


@dataclass(frozen=True)
class Facts:
    """What a device says about itself."""

    addresses: tuple[str, ...]
    interfaces: frozenset[str]
    connection: Connection | None  # ours, as the device sees it
    software: str
    cautions: tuple[str, ...] = ()


class RuleHits(NamedTuple):
    policy: str
    rule: str
    packets: int
    bytes: int | None


class Work(NamedTuple):
    """What a plan's time depends on."""

    kind: str  # plans of one kind have the same fixed cost; `cleanup` changes nothing that packets meet
    lines: int  # set elements, or lines of an access list
    rules: int  # kernel rules, which cost more
    depth: int  # how many rules a packet may have to walk afterwards


class Spent(NamedTuple):
    """Work that was done for a change before its last push."""

    seconds: Mapping[str, float]  # by phase
    traffic: Traffic | None


class Plan(Protocol):
    @property
    def is_empty(self) -> bool: ...
    @property
    def added(self) -> int: ...
    @property
    def removed(self) -> int: ...
    @property
    def entries(self) -> int:
        """How many the device holds afterwards."""

    @property
    def peak(self) -> int:
        """The most that it holds on the way; 0 if nothing is added."""


PlanT = TypeVar("PlanT", bound=Plan)


class Driver(ABC, Generic[PlanT]):
    """Keeps what one device should hold and what it was last seen to hold, and closes the gap.

    The methods that are not `async` only compute, and may run in a thread. No two calls overlap.
    """

    wants_turn: Callable[[], bool] = staticmethod(lambda: False)
    """While this is true, a long `push` may stop and raise Interrupted.

    Packets then meet what they met before, and the device need not be read again. Put back the earlier
    policies, make the other change, and put the long one again: its plan goes on from where it stopped.
    """

    @property
    def trouble(self) -> str | None:
        """Something wrong with the device that no plan can mend."""
        return None

    @abstractmethod
    async def connect(self) -> None:
        """Log in and check the prerequisites. Changes nothing."""

    @abstractmethod
    async def end_logins(self, addresses: Sequence[str]) -> None:
        """Log out the instance that drove the device before, which connects from these addresses."""

    async def take_charge(self) -> None:
        """After `connect`, deal with whatever an earlier connection left running on the device."""

    def would_prepare(self, policy: Policy) -> bool:
        return False

    async def prepare(self, policy: Policy) -> Spent | None:
        """Do most of a large change's work ahead of its `put`, where no packet meets it.

        It uses a connection of its own, and may overlap any call but itself. `abandon` must follow.
        """
        return None

    def abandon(self) -> None:
        """Forget what was prepared, unless it has been put."""

    async def scan(self) -> None:
        """Go through long lists once, slowly, so that the next `read` sees what differs.

        It uses a connection of its own, and may overlap any other call.
        """

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    async def facts(self) -> Facts: ...

    @abstractmethod
    async def read(self, thorough: bool) -> bool:
        """Look at the device, at known lists only if `thorough`. Returns whether it has rules of ours."""

    @abstractmethod
    def put(self, name: str, policy: Policy | None) -> None:
        """Replace or remove a policy in what the device should hold."""

    @abstractmethod
    def plan(self) -> PlanT: ...

    @abstractmethod
    def work(self, plan: PlanT) -> Work: ...

    @abstractmethod
    def commands(self, plan: PlanT) -> list[str]: ...

    @abstractmethod
    async def push(self, plan: PlanT) -> None:
        """After a failure here or in `verify`, read the device again before the next plan."""

    @abstractmethod
    async def verify(self, plan: PlanT) -> None:
        """Read the change back, raise Refused unless packets now meet it, and `settle`."""

    @abstractmethod
    def settle(self, plan: PlanT) -> None:
        """Take it as known that the device is as planned."""

    @abstractmethod
    async def hits(self) -> list[RuleHits]: ...

    @abstractmethod
    async def release(self) -> None:
        """Remove everything of ours."""

    @abstractmethod
    def traffic(self) -> Traffic | None:
        """What the present connection has carried, if the transport can count it."""


class Scope(NamedTuple):
    """What a driver calls its things on the device, and whether packets meet them."""

    name: str = "agentsvc"
    bound: bool = True


class Platform(ABC):
    """A compiler and a driver."""

    transports: Sequence[str]
    own_settings: Sequence[str] = ()  # inventory keys that no other platform takes
    check_seconds: float  # how often the device is compared with what it should hold
    most_entries_checked: int  # up to this many, that comparison takes in every entry
    default_capacity: int | None = None

    def capacity(self, device: Device) -> int | None:
        return device.capacity or self.default_capacity

    @abstractmethod
    def check_device(self, device: Device) -> None:
        """Raise InputError for a setting that does not suit the platform."""

    @abstractmethod
    def check_policy(self, policy: Policy, device: Device, facts: Facts | None = None) -> None:
        """Raise InputError for anything in the policy that the device cannot express."""

    @abstractmethod
    def compile(self, policy: Policy, device: Device) -> list[str]:
        """The native rules of this policy alone."""

    @abstractmethod
    def driver(self, device: Device, scope: Scope) -> Driver[Any]: ...

    @abstractmethod
    async def cpu(self, device: Device) -> CpuSource:
        """Open a connection of its own for CPU readings."""
