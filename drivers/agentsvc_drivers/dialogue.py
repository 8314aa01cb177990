"""A command line at the far end of a stream: logging in, and commands that each end in a prompt."""

import asyncio
import re
import secrets
from collections.abc import Callable, Sequence

from pydantic import SecretStr

from agentsvc_drivers.device import Login
from agentsvc_drivers.errors import LoginRefused, Unreachable, Unusable, one_line
from agentsvc_drivers.transports.stream import SILENCE_SECONDS, Stream

_USER = re.compile(r"(?i)(?:^|\n)[^\n]{0,70}?(?:user ?name|login): $")
_PASSWORD = re.compile(r"(?i)(?:^|\n)[^\n]{0,40}password: $")
_ANY_PROMPT = re.compile(r"(?:^|\n)[^\n]*[\w)\]~/](?:[>#] ?|[$%] )$")
_REFUSED = re.compile(
    r"% ?(?:Login invalid|Authentication failed|Access denied|Bad )|Login incorrect|but none set"
)
_PAGER = re.compile(r" ?--More-- ?$")
_PAGER_ERASURE = re.compile("\x08+ +\x08+")
_QUESTION = re.compile(r"(?:\[confirm\]|\]\?) ?$")
_SYSLOG = re.compile(r"\n?^[*.\w :]{0,60}%[A-Z\d_]+(?:-[A-Z\d_]+)?-[0-7]-[A-Z\d_]+: .*\n", re.MULTILINE)
_NOTICE = re.compile(r'\n?Rollback Confirmed Change: Rollback will.*\n(?:Enter "configure confirm".*\n)?')
_SETTLE_SECONDS = 1.0  # of silence, before an unexpected prompt is believed not to be part of a banner
_WINDOW_BYTES = 2000  # half of the TCP window that IOS offers by default


class Dialogue:
    def __init__(self, stream: Stream, login: Login, newline: str = "\n") -> None:
        self.stream, self._login, self._newline = stream, login, newline
        self._text = ""  # received, and not yet handed out
        self._prompts = re.compile("")
        self.prompt = ""

    async def log_in(self, authenticated: bool) -> None:
        """Answer what the device asks, until it shows something like a prompt."""
        answered: set[re.Pattern[str]] = set()
        while True:
            if _REFUSED.search(self._text) and answered:
                raise self._refused()
            asked = next(
                (question for question in (_USER, _PASSWORD) if question.search(self._text[-200:])), None
            )
            if asked and not authenticated:
                if asked in answered:
                    if await self._receive_within(_SETTLE_SECONDS):  # it was text, like "Last login: ..."
                        continue
                    raise self._refused()
                answered.add(asked)
                self._text = ""
                await self._send(
                    [self._login.username or "" if asked is _USER else _reveal(self._login.password)]
                )
            elif _ANY_PROMPT.search(self._text[-200:]):
                if authenticated or _PASSWORD in answered or not await self._receive_within(_SETTLE_SECONDS):
                    return
            else:
                await self._receive()

    async def learn_prompt(self) -> None:
        """What follows the echo of a comment is the prompt; a banner that looks like one comes before it."""
        for _ in range(SILENCE_SECONDS // 2):  # some devices throw away what is typed too early
            comment = f"!{secrets.token_hex(2)}"
            await self._send([comment])
            echoed = re.compile(rf"{comment}\n+([^\n]+?[>#] ?)$")
            while not (found := echoed.search(self._text[-400:])) and await self._receive_within(2):
                pass
            if found:
                self.prompt, self._text = found[1], ""
                host = re.split(r"[(>#]", self.prompt)[0][:16]  # configuration prompts cut a long name short
                space = " " * self.prompt.endswith(" ")
                self._prompts = re.compile(rf"\n{re.escape(host)}[^\s>#]*[>#]{space}")
                return
        raise Unusable(f"{self._login.where} shows no prompt that we know: {one_line(self._text[-200:])}")

    async def enable(self, secret: SecretStr | None) -> None:
        if "#" in self.prompt:
            return
        passwords = [_reveal(secret)] if secret else []
        await self.ask("enable", lambda text: (passwords or [""]).pop() if _PASSWORD.search(text) else None)
        if "#" not in self.prompt:
            cause = "refused the enable_password" if secret else "needs an enable_password"
            raise LoginRefused(f"{self._login.where} {cause}")

    async def ask(
        self,
        command: str,
        answer: Callable[[str], str | None] | None = None,
        patience: float = 0,
        quiet: bool = True,
    ) -> str:
        """Run one command, turning pages and taking the default of any question. `quiet` drops syslog."""
        await self._send([command])
        parts: list[str] = []
        while not (end := self._prompts.search(self._text)):
            tail = self._text[-200:]
            reply = answer(tail) if answer else "" if _QUESTION.search(tail) else None
            if pager := _PAGER.search(tail):
                self._text = self._text.removesuffix(pager[0])
                await self.stream.write(b" ")
            elif reply is not None:
                self._text += " "
                await self._send([reply])
            parts.append(self._text[:-400])
            self._text = self._text[-400:]
            await self._receive(patience)
        text, self.prompt, self._text = (
            "".join([*parts, self._text[: end.start()]]),
            end[0][1:],
            self._text[end.end() :],
        )
        text = _PAGER_ERASURE.sub("", text) if "\x08" in text else text
        return (_quiet(f"{text}\n") if quiet else f"{text}\n").partition("\n")[2]

    async def type(self, lines: Sequence[str], window: int) -> list[str]:
        """Send lines that should print nothing, at most `window` ahead of their prompts.

        Returns what each printed. Once one prints something, no more are sent.
        """
        outputs: list[str] = []
        sent, last = 0, len(lines)
        while len(outputs) < max(sent, last):
            if sent < last and sent - len(outputs) <= window // 2:  # in halves, so that packets are full
                end, room = sent, _WINDOW_BYTES - sum(map(len, lines[len(outputs) : sent]))
                while end < min(last, len(outputs) + window) and (room > 0 or end == len(outputs)):
                    room -= len(lines[end])
                    end += 1
                await self._send(lines[sent:end])
                sent = end
            await self._receive()
            start = 0
            for prompt in self._prompts.finditer(self._text):
                said = self._text[start : prompt.start()]
                outputs.append(_quiet(f"{said}\n").partition("\n")[2].strip() if "\n" in said else "")
                start, self.prompt, last = prompt.end(), prompt[0][1:], 0 if outputs[-1] else last
            self._text = self._text[start:]
        return outputs

    async def _send(self, lines: Sequence[str]) -> None:
        await self.stream.write("".join(line + self._newline for line in lines).encode())

    async def _receive(self, patience: float = 0) -> None:
        try:
            received = await self._receive_within(SILENCE_SECONDS + patience)
        except Unreachable as error:
            last = self._text.strip().rpartition("\n")[2]
            said = f" after: {one_line(last)}" if last.startswith("%") or "none set" in last else ""
            raise Unreachable(f"{error}{said}") from None
        if not received:
            raise Unreachable(f"the device made no progress for {SILENCE_SECONDS + patience:.0f} s")

    async def _receive_within(self, seconds: float) -> bool:
        try:
            async with asyncio.timeout(seconds):
                data = await self.stream.read()
        except TimeoutError:
            return False
        self._text += data.translate(None, b"\r\0").decode("latin-1")
        return True

    def _refused(self) -> LoginRefused:
        user = self._login.username or "this user"
        return LoginRefused(f"{self._login.where} refused the login of {user}: wrong user name or password")


def _reveal(secret: SecretStr | None) -> str:
    return secret.get_secret_value() if secret else ""


def _quiet(text: str) -> str:
    """Without syslog messages and the revert timer's warning, which can land in the middle of any line."""
    text = _NOTICE.sub("", text) if "Rollback will" in text else text
    return _SYSLOG.sub("", text) if "%" in text else text
