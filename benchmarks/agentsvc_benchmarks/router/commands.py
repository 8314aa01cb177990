"""The table of exec commands, and those that concern the session or the emulator itself."""

import dataclasses
from functools import partial

from pydantic import ValidationError

from agentsvc_benchmarks.router import archive, files
from agentsvc_benchmarks.router.session import Command, Commands, Hangup, Session
from agentsvc_benchmarks.router.settings import CHANGEABLE, ENABLE_SECRET
from agentsvc_benchmarks.router.show import PRIVILEGED_SHOWS, USER_SHOWS, filtered, plain
from agentsvc_benchmarks.router.words import Grammar, Words


async def _enable(session: Session, words: Words) -> str:
    words.maybe_number(15, 15)
    words.end()
    for _ in range(3):
        if session.enabled or await session.ask("Password: ", True) == ENABLE_SECRET:
            session.enabled = True
            return ""
    return "% Bad secrets\n\n"


def _disable(session: Session) -> str:
    session.enabled = False
    return ""


def _exit(session: Session) -> str:
    raise Hangup


async def _terminal(session: Session, words: Words, dimension: str) -> str:
    size = words.number(0, 512)
    words.end()
    if not session.device.settings.ignore_terminal:
        setattr(session, dimension, size)
    return ""


async def _clear_line(session: Session, words: Words) -> str:
    number = words.number(0, 999)
    words.end()
    found = [each for each in session.device.connections if each.vty == number - 2]
    if session.connection in found:
        return "% Not allowed to clear current line [OK]\n"
    await session.ask("[confirm]", False)
    for connection in found:
        connection.abort()
    return " [OK]\n"


async def _set(session: Session, words: Words) -> str:
    """Without a value, the setting goes back to its default. In a banner, `\\n` starts a new line."""
    name, text = words.choose(CHANGEABLE), words.rest().strip()
    settings = session.device.settings
    value = (text.replace("\\n", "\n") if name == "banner" else text) or getattr(type(settings)(), name)
    try:
        session.device.settings = dataclasses.replace(settings, **{name: value})  # type: ignore[arg-type]
    except ValidationError as error:
        return f"% Bad value for {name}: {error.errors()[0]['msg']}\n"
    return ""


async def _reload(session: Session, words: Words) -> str:
    words.end()
    await session.device.reload()
    raise Hangup


def _shows(commands: dict[str, Command]) -> dict[str, Command]:
    return {f"show {keywords}": filtered(command) for keywords, command in commands.items()}


_USER: dict[str, Command] = {
    "enable": _enable,
    "disable": plain(_disable),
    "exit": plain(_exit),
    "logout": plain(_exit),
    "terminal length": partial(_terminal, dimension="length"),
    "terminal width": partial(_terminal, dimension="width"),
    **_shows(USER_SHOWS),
}
_PRIVILEGED: dict[str, Command] = {
    "configure terminal": plain(archive.configure),
    "configure terminal revert timer": archive.configure_with_timer,
    "configure confirm": plain(archive.confirm),
    "configure revert now": archive.revert_now,
    "configure replace": files.replace,
    "clear line": _clear_line,
    "copy": files.copy,
    "delete /force": files.delete,
    "dir": files.directory,
    "verify /md5": files.verify,
    "write": plain(files.save),
    "write memory": plain(files.save),
    "emulator set": _set,
    "emulator reload": _reload,
    **_shows(
        {
            **PRIVILEGED_SHOWS,
            "archive": plain(archive.show_archive),
            "archive config rollback timer": plain(archive.show_timer),
            "archive config incremental-diffs": files.incremental_diffs,
        }
    ),
}
COMMANDS = Commands(Grammar(_USER), Grammar(_USER | _PRIVILEGED))
