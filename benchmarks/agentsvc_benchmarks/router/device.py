"""The state that all of a router's connections share."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from ipaddress import IPv4Interface, IPv6Interface
from itertools import count
from typing import Any, Protocol

from agentsvc_benchmarks.router import editor
from agentsvc_benchmarks.router.access_list import AccessList
from agentsvc_benchmarks.router.config import Binding, Interface
from agentsvc_benchmarks.router.cpu import CpuMeter
from agentsvc_benchmarks.router.kernel import Kernel
from agentsvc_benchmarks.router.settings import Settings, StartError


class _Transport(Protocol):
    def get_extra_info(self, name: str, /) -> Any: ...
    def abort(self) -> None: ...


@dataclass(eq=False)
class Connection:
    local: tuple[str, int]
    foreign: tuple[str, int]
    abort: Callable[[], None]
    vty: int | None = None  # HTTP takes no line
    notify: Callable[[str], None] | None = None  # prints on its terminal, unasked
    last_used: float = field(default_factory=time.monotonic)

    @classmethod
    def over(cls, transport: _Transport) -> "Connection":
        local, foreign = (transport.get_extra_info(end)[:2] for end in ("sockname", "peername"))
        return cls(local, foreign, transport.abort)


@dataclass
class PendingRevert:
    file: str
    text: str
    minutes: int
    armed: datetime
    timer: asyncio.Task[None]


def syslog(message: str) -> str:
    now = datetime.now(UTC)
    return f"*{now:%b} {now.day:2} {now:%H:%M:%S}.{now.microsecond // 1000:03}: {message}"


class Device:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.kernel = Kernel(settings.interfaces, not settings.xe) if settings.interfaces else None
        self.interfaces = {name: Interface() for name in settings.interfaces} or {
            f"GigabitEthernet0/{port}": Interface(
                [IPv4Interface(f"198.{18 + port}.1.1/24")], [IPv6Interface(f"2001:2:0:{port + 1}001::1/64")]
            )
            for port in (0, 1)
        }
        first = f"hostname {settings.hostname}\nip scp server enable\n"
        first += "archive\npath flash:archive" * settings.archive
        self.config = editor.load(first, settings.xe, self.interfaces)
        if refused := editor.apply(self.config, settings.extra_config):
            raise StartError(f"the extra configuration has a line that is refused: {refused[0].strip()}")
        self.startup = ""
        self.flash: dict[str, str] = {}
        self.archived: list[str] = []
        self.archive_count = 0
        self.revert: PendingRevert | None = None
        self.connections: list[Connection] = []
        self.messages: deque[str] = deque(maxlen=200)
        self.cpu = CpuMeter()
        self.booted = time.monotonic()
        self._busy_until = 0.0
        self._unloaded: set[tuple[Binding, AccessList, int]] = set()

    async def start(self) -> None:
        await self.read_addresses()
        self.startup = self.config.text()
        await self.settle()

    async def read_addresses(self) -> None:
        if self.kernel:
            self.interfaces.update(await self.kernel.addresses())

    def connect(self, connection: Connection, *, vty: bool) -> bool:
        """Admit a connection, unless it needs a vty line and none is free."""
        if vty:
            taken = {other.vty for other in self.connections} - {None}
            if len(taken) >= self.settings.vty_lines:
                return False
            connection.vty = next(line for line in count() if line not in taken)
        self.connections.append(connection)
        return True

    def disconnect(self, connection: Connection) -> None:
        if connection in self.connections:
            self.connections.remove(connection)

    def log(self, message: str) -> None:
        self.messages.append(syslog(message))

    async def pay_for_line(self) -> None:
        """Lines queue for the one processor, whichever connection they come from."""
        now = time.monotonic()
        self._busy_until = max(now, self._busy_until) + self.settings.line_cost_ms / 1000
        if self._busy_until - now >= 0.001:  # timers are no finer, so smaller debts are left to add up
            await asyncio.sleep(self._busy_until - now)

    async def settle(self) -> None:
        """Put the configuration into effect."""
        filters = self._fit(self.config.in_force())
        if self.kernel:
            await self.kernel.enforce(filters)

    async def replace(self, text: str) -> None:
        self.config = editor.load(text, self.settings.xe, self.interfaces)
        await self.settle()

    def cancel_revert(self) -> None:
        if self.revert:
            self.revert.timer.cancel()
        self.revert = None

    async def reload(self) -> None:
        self.cancel_revert()
        self.messages.clear()
        self.booted = time.monotonic()
        self.log("%SYS-5-RESTART: System restarted --")
        await self.replace(self.startup)
        for connection in list(self.connections):
            connection.abort()

    def _fit(self, bound: dict[Binding, AccessList]) -> dict[Binding, AccessList | None]:
        """Give out the TCAM in the order of binding. Where a list finds no room, traffic is dropped."""
        filters: dict[Binding, AccessList | None] = dict(bound)
        unloaded = set()
        if room := self.settings.tcam_entries:
            for acl in dict.fromkeys(bound.values()):
                if len(acl.entries) <= room:
                    room -= len(acl.entries)
                else:
                    unloaded |= {(each, acl, len(acl.entries)) for each in bound if bound[each] is acl}
        for binding, acl, _ in unloaded - self._unloaded:
            self.log(
                f"%ACL_ERRMSG-4-UNLOADED: 1 fed: {binding.direction.title()}put IPv{binding.version} ACL"
                f" {acl.name} on interface {binding.interface} could not be programmed in hardware"
                " and traffic will be dropped."
            )
        self._unloaded = unloaded
        return filters | {binding: None for binding, _, _ in unloaded}
