"""What the web server answers: the classic one-command pages, and commandsets."""

import base64
import html
import re
import secrets
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import parse_qs, unquote

from agentsvc_benchmarks.router.commands import COMMANDS
from agentsvc_benchmarks.router.device import Connection, Device
from agentsvc_benchmarks.router.session import Session
from agentsvc_benchmarks.router.settings import PASSWORD, USERNAME

_LOGIN = "Basic " + base64.b64encode(f"{USERNAME}:{PASSWORD}".encode()).decode()
_CLASSIC = re.compile(r"/level/15/(?:(exec|configure)|(interface|ipenacl)/(.+?))/-(?:/(.*))?")
_SUBMODES = {"interface": "interface", "ipenacl": "ip access-list extended"}
_COMMANDSET = re.compile(
    r'! COMMANDSET VERSION="1\.0"\n! OPTIONS BEGIN\n! MODE="([01])"\n! OPTIONS END\n'
    r"(.*)! END\n! COMMANDSET END\s*",
    re.DOTALL,
)


class Request(NamedTuple):
    method: str
    path: str
    headers: Mapping[str, str]  # with names in lower case
    body: str


class Page(NamedTuple):
    status: int
    text: str = ""
    type: str = "text/plain"


class Site:
    def __init__(self, device: Device) -> None:
        self.device = device
        self._token = secrets.token_hex(20).upper()

    async def answer(self, request: Request, connection: Connection) -> Page:
        if request.headers.get("authorization") != _LOGIN:
            return Page(401)
        session = Session(self.device, connection, COMMANDS)
        try:
            return await self._route(request, session)
        finally:
            session.stop_configuring()
            await self.device.settle()

    async def _route(self, request: Request, session: Session) -> Page:
        settings = self.device.settings
        if settings.xe if settings.commandset is None else settings.commandset:
            if request[:2] == ("GET", "/get_csrf") and settings.csrf:
                return Page(200, self._token)
            if request[:2] == ("POST", "/ios_web_exec/commandset"):
                if settings.csrf and request.headers.get("x-csrf-token") != self._token:
                    return Page(403)
                return await _commandset(session, request.body)
        if request.method == "GET":
            return await _classic(session, request.path, None)
        if request[:2] == ("POST", "/level/15/exec/-/configure/http"):
            form = {name: values[0] for name, values in parse_qs(request.body, encoding="latin-1").items()}
            return await _classic(
                session, form.get("command_url", "/level/15/exec/-"), form.get("command", "")
            )
        return Page(404)


async def _classic(session: Session, path: str, command: str | None) -> Page:
    """The path names the mode. Without a posted command it also holds the words, one to a segment."""
    if not (match := _CLASSIC.fullmatch(unquote(path, "latin-1"))):
        return Page(404)
    mode, submode, subject, tail = match.groups("")
    if command is None:
        *words, last = (word.replace("\\/", "/") for word in re.split(r"(?<!\\)/", tail))
        if last != "CR":
            return Page(404)
        command = " ".join(words)
    if "\n" in command.strip():
        return Page(400)
    if mode != "exec":
        session.start_configuring()
    said = ""
    if submode:
        said = (await session.run(f"{_SUBMODES[submode]} " + subject.replace("\\/", "/"))).text
    said = said or (await session.run(command)).text
    hostname = session.device.config.hostname
    return Page(
        200,
        f"<HTML><HEAD><TITLE>{hostname} {_escape(path)}</TITLE></HEAD>\n<BODY><H1>{hostname}</H1>\n"
        f"<DL><H5>Command was: {_escape(command)}</H5></DL><HR>\n"
        f"<PRE>\n{_escape(said)}</PRE><HR>\ncommand completed.\n</BODY></HTML>\n",
        "text/html",
    )


def _escape(text: str) -> str:
    return html.escape(text, quote=False).replace('"', "&#34;")


async def _commandset(session: Session, body: str) -> Page:
    if not (match := _COMMANDSET.fullmatch(body.replace("\r\n", "\n"))):
        return Page(200, '! COMMANDSET VERSION="1.0"\n! COMMANDSET END STATUS="1"\n')
    if match[1] == "1":
        session.start_configuring()
    parts = ['! COMMANDSET VERSION="1.0"\n']
    for line in filter(str.strip, match[2].split("\n")):
        reply = await session.run(line)
        parts.append(
            f"! COMMAND BEGIN\n{line}\n! COMMAND END\n"
            f'! OUTPUT BEGIN\n{reply.text}! OUTPUT END\n! PARSE_ERROR="{reply.error}"\n'
        )
        if reply.error and session.device.settings.commandset_stops:
            break
    return Page(200, "".join(parts) + '! COMMANDSET END STATUS="0"\n')
