"""The router's web server: many commands a request where it takes that form, and otherwise one."""

import html
import re
import ssl
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self
from urllib.parse import quote

import httpx2

from agentsvc_drivers.device import Device
from agentsvc_drivers.errors import LoginRefused, Refused, Unreachable, Unusable
from agentsvc_drivers.ios.cli import SLOW_COMMAND_SECONDS, Cli, refusal
from agentsvc_drivers.transports import certificates
from agentsvc_drivers.transports.stream import (
    CONNECT_SECONDS,
    SILENCE_SECONDS,
    TcpMeter,
    Traffic,
    reaching,
    take_up,
)
from agentsvc_policies.ios.planner import Block

_LINES_A_REQUEST = 200  # no limit is documented; a request that fails stops those after it
_OUTPUT = re.compile(r"! OUTPUT BEGIN\n(.*?)! OUTPUT END.*?PARSE_ERROR=\"(\d+)\"", re.DOTALL)
_PAGE = re.compile(r"<PRE>\n?(.*)</PRE>", re.DOTALL | re.IGNORECASE)
_FORM_TOKEN = re.compile(r"name=\"?csrf_token\"?[^>]*?value=\"?(\w+)", re.IGNORECASE)
_SUBMODES = {"interface ": "interface", "ip access-list extended ": "ipenacl"}


class Http(Cli):
    def __init__(self, device: Device, headers: Mapping[str, str] | None = None) -> None:
        host = f"[{device.host}]" if ":" in (device.host or "") else device.host
        self._device = device
        self._client = httpx2.AsyncClient(
            base_url=f"{device.transport}://{host}:{device.login_port}",
            auth=(device.username or "", device.password.get_secret_value() if device.password else ""),
            verify=certificates.context(device) if device.transport == "https" else False,
            timeout=httpx2.Timeout(SILENCE_SECONDS + SLOW_COMMAND_SECONDS, connect=CONNECT_SECONDS),
            trust_env=False,
        )
        self._client.headers.clear()  # the router needs none of the usual ones
        self._client.headers.update(headers)
        self._token: str | None = None
        self._meter: TcpMeter | None = None
        self._earlier = Traffic()  # of connections that have ended
        self.takes_many = True

    @classmethod
    async def open(cls, device: Device) -> Self:
        http = cls(device)
        try:
            await http._fetch_token()
            try:
                await http._many(["show privilege"], configuring=False)
            except Refused:
                http.takes_many = False
                await http._one("exec", "show privilege")
        except BaseException as error:
            await http.close()
            if isinstance(error, Refused):
                raise Unusable(f"{device.where} runs no commands over HTTP: {error}") from None
            raise
        return http

    async def run(self, command: str) -> str:
        return (
            (await self._many([command], False))[0] if self.takes_many else await self._one("exec", command)
        )

    async def configure(self, blocks: Sequence[Block]) -> None:
        for block in blocks:
            if self.takes_many:
                for lines in _requests(block):
                    for line, output in zip(lines, await self._many(lines, configuring=True), strict=False):
                        if output.strip():
                            raise refusal(line, output)
                continue
            mode = _classic_mode(block.header)
            for line in block.lines:
                if (output := await self._one(mode, line)).strip():
                    raise refusal(line, output)

    def traffic(self) -> Traffic:
        return self._earlier.plus(self._meter.read()) if self._meter else self._earlier

    async def close(self) -> None:
        await self._client.aclose()

    async def _fetch_token(self) -> None:
        response = await self._request("GET", "/get_csrf")
        self._token = (
            response.text.strip() if response.status_code == 200 and len(response.text) < 200 else None
        )

    async def _many(self, lines: Sequence[str], configuring: bool) -> list[str]:
        options = [
            '! COMMANDSET VERSION="1.0"',
            "! OPTIONS BEGIN",
            f'! MODE="{configuring:d}"',
            "! OPTIONS END",
        ]
        body = "\n".join([*options, *lines, "! END", "! COMMANDSET END", ""])
        for retry in (True, False):
            headers = {"X-Csrf-Token": self._token} if self._token else {}
            response = await self._request("POST", "/ios_web_exec/commandset", content=body, headers=headers)
            if response.status_code != 403 or not retry:
                break
            await self._fetch_token()  # it expires, and a reload changes it
        text = response.text.replace("\r", "")
        outputs = [
            output or ("" if code == "0" else f"% Error {code}") for output, code in _OUTPUT.findall(text)
        ]
        if 'STATUS="0"' not in text or not outputs or (len(outputs) < len(lines) and not outputs[-1].strip()):
            raise Refused(f"the router did not run the commands (HTTP {response.status_code})")
        return outputs

    async def _one(self, mode: str, command: str) -> str:
        path = f"/level/15/{mode}/-"
        if "/" in command or self._token:
            form = {"command": command, "command_url": path} | (
                {"csrf_token": self._token} if self._token else {}
            )
            response = await self._request("POST", "/level/15/exec/-/configure/http", data=form)
        else:
            words = (quote(word, safe="") for word in command.split())
            response = await self._request("GET", "/".join([path, *words, "CR"]))
        text = response.text.replace("\r", "")
        if token := _FORM_TOKEN.search(text):
            self._token = token[1]
        if "command completed" not in text:  # silence is never an empty list
            raise refusal(command, f"HTTP {response.status_code}, with no `command completed`")
        page = _PAGE.search(text)
        return html.unescape(re.sub(r"<[^>]*>", "", page[1])) if page else ""

    async def _request(self, method: str, path: str, **options: Any) -> httpx2.Response:
        with reaching(self._device):
            try:
                response = await self._client.request(
                    method, path, extensions={"trace": self._count}, **options
                )
            except httpx2.ConnectTimeout:
                raise TimeoutError from None
            except httpx2.ConnectError as error:
                raise _root_cause(error, self._device) from None
            except httpx2.HTTPError as error:
                raise Unreachable(f"the HTTP request failed: {str(error) or type(error).__name__}") from None
        if response.status_code == 401:
            cause = "wrong user name or password, or no privilege 15"
            raise LoginRefused(f"{self._device.where} refused the login of {self._device.username}: {cause}")
        return response

    async def _count(self, event: str, details: dict[str, Any]) -> None:
        if event in ("connection.connect_tcp.complete", "connection.start_tls.complete"):
            if event.startswith("connection.connect"):
                self._earlier = self.traffic()
            self._meter = take_up(details["return_value"].get_extra_info("socket"))
        elif event == "http11.response_closed.started":
            self.traffic()  # the last reading of a connection that may be about to close


def _requests(block: Block) -> Iterator[list[str]]:
    """Each request starts afresh in global mode, so each repeats the header."""
    for start in range(0, len(block.lines), _LINES_A_REQUEST):
        yield [*filter(None, [block.header]), *block.lines[start : start + _LINES_A_REQUEST]]


def _classic_mode(header: str | None) -> str:
    if header is None:
        return "configure"
    for start, mode in _SUBMODES.items():
        if header.startswith(start):
            return f"{mode}/{quote(header.removeprefix(start), safe='/').replace('/', '%5C/')}"
    raise Refused("this router takes one command a request, and no address is known for IPv6 lists; use ssh")


def _root_cause(error: BaseException, device: Device) -> Exception:
    while not isinstance(error, ssl.SSLError) and (cause := error.__cause__ or error.__context__):
        error = cause
    if isinstance(error, ssl.SSLError):
        return certificates.explain(error, device)
    return error if isinstance(error, OSError) else OSError(str(error))
