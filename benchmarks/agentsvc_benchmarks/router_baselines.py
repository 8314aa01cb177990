"""Other agents on a router: the two of the 2006 study, and stock netmiko.

Each writes a numbered list, as the study did. Our own login checks that the number is unused, reads the list
back, binds it if asked, and removes it; none of that is timed. Nothing is saved.
"""

import asyncio
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from agentsvc_drivers.device import Device
from agentsvc_drivers.dialogue import Dialogue
from agentsvc_drivers.errors import Refused
from agentsvc_drivers.ios import router, swap
from agentsvc_drivers.ios.cli import Cli
from agentsvc_drivers.ios.http import Http
from agentsvc_drivers.ios.platform import log_in
from agentsvc_drivers.transports import netmiko_login, open_stream
from agentsvc_drivers.transports.stream import SILENCE_SECONDS, Traffic
from agentsvc_policies.ios import planner
from agentsvc_policies.ios.held import ListId
from agentsvc_policies.ios.output import Slot
from agentsvc_policies.ios.planner import Block

PUBLISHED = [
    {
        "agent": "http-2006",
        "bytes_sent": 213_245,
        "bytes_total": 1_792_591,
        "mean_packet_bytes": 213,
        "seconds": 212.5,
        "cpu_percent": 53,
    },
    {
        "agent": "telnet-2006",
        "bytes_sent": 1_247_644,
        "bytes_total": 3_833_479,
        "mean_packet_bytes": 62,
        "seconds": 56,
        "cpu_percent": 89.4,
    },
]
PUBLISHED_SETUP = "Saliou, Buchanan, Graves and Munoz (2006): 1,000 rules on a Cisco 2600 with IOS 12.3"


class RouterBaseline(ABC):
    name: str
    rounds = 1

    def __init__(self, device: Device, bind: bool) -> None:
        self._device, self._bind = device, bind
        self._cli: Cli | None = None
        self._list: ListId | None = None
        self._entries: list[str] = []
        self._bound: dict[Slot, str] = {}

    async def prepare(self, hosts: Sequence[str]) -> None:
        self._cli = await log_in(self._device)
        mentioned = set(
            re.findall(
                r"\b1\d\d\b(?![./])", await self._cli.show("show running-config | include 1[0-9][0-9]")
            )
        )
        if not (free := next((str(n) for n in range(101, 200) if str(n) not in mentioned), None)):
            raise Refused("the configuration mentions every list number from 101 to 199")
        self._list, self._entries = (
            ListId(4, free),
            [*(f"deny ip host {h} any" for h in hosts), "permit ip any any"],
        )
        await self._log_in()

    async def deploy(self) -> Traffic:
        assert self._list
        return await self._send([f"access-list {self._list.name} {entry}" for entry in self._entries])

    async def verify(self) -> bool:
        assert self._cli and self._list
        whole = list((await router.numbered(self._cli, self._list)).values()) == self._entries
        if whole and self._bind:
            wanted = {Slot(self._device.interfaces.outside[0], 4, "in"): self._list.name}
            if any(slot[1:] == (4, "in") for slot in await swap.bindings_of(self._cli, wanted)):
                raise Refused("a baseline binds its list only where none is bound")
            self._bound = wanted
            await self._cli.configure(planner.binding(wanted, {}))
        return whole

    async def clear(self) -> None:
        await self._log_out()
        if self._cli and self._list:
            unbinding = planner.binding(dict.fromkeys(self._bound), self._bound)
            await self._cli.configure([*unbinding, Block(None, [f"no access-list {self._list.name}"])])
        if self._cli:
            await self._cli.close()

    @abstractmethod
    async def _log_in(self) -> None: ...

    @abstractmethod
    async def _send(self, lines: list[str]) -> Traffic: ...

    @abstractmethod
    async def _log_out(self) -> None: ...


class Http2006(RouterBaseline):
    """One rule a GET, each on a connection of its own."""

    name = "http-2006"
    _http: Http | None = None

    async def _log_in(self) -> None:
        self._http = Http(self._device, headers={"Connection": "close"})
        self._http.takes_many = False

    async def _send(self, lines: list[str]) -> Traffic:
        assert self._http
        await self._http.configure([Block(None, lines)])
        return self._http.traffic()

    async def _log_out(self) -> None:
        if self._http:
            await self._http.close()


class Telnet2006(RouterBaseline):
    """One character a packet, each sent when the last has been echoed."""

    name = "telnet-2006"
    _dialogue: Dialogue | None = None

    async def _log_in(self) -> None:
        self._dialogue = dialogue = Dialogue(await open_stream(self._device), self._device, "\r")
        await dialogue.log_in(authenticated=False)
        await dialogue.learn_prompt()
        await dialogue.enable(self._device.enable_password)

    async def _send(self, lines: list[str]) -> Traffic:
        assert self._dialogue
        stream = self._dialogue.stream
        before = stream.traffic()
        for line in ("configure terminal", *lines, "end"):
            async with asyncio.timeout(SILENCE_SECONDS):
                for character in line.encode():
                    await stream.write(bytes([character]))
                    await stream.read()
            await self._dialogue.ask("")
        return stream.traffic().since(before)

    async def _log_out(self) -> None:
        if self._dialogue:
            await self._dialogue.stream.close()


class Netmiko(RouterBaseline):
    """`send_config_set`, with its defaults."""

    name = "netmiko"
    _connection: Any = None

    async def _log_in(self) -> None:
        self._connection = await netmiko_login.call(
            self._device, netmiko_login.connect, self._device, "cisco_ios"
        )

    async def _send(self, lines: list[str]) -> Traffic:
        meter = netmiko_login.meter(self._connection)
        before = meter.read()
        await netmiko_login.call(self._device, self._connection.send_config_set, lines)
        return meter.read().since(before)

    async def _log_out(self) -> None:
        if self._connection:
            await netmiko_login.call(self._device, self._connection.disconnect)


BY_TRANSPORT: dict[str, type[RouterBaseline]] = {"http": Http2006, "telnet": Telnet2006, "ssh": Netmiko}
