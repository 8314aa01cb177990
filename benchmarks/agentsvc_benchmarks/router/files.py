"""The flash file system, which lives in memory, and the commands that move configurations through it."""

import dataclasses
import hashlib
import re
import time

from agentsvc_benchmarks.router.session import Session
from agentsvc_benchmarks.router.words import Words

FLASH_BYTES = 256 << 20
ROLLED_BACK = "Total number of passes: 1\nRollback Done\n\n"
_SAVED = "Building configuration...\n[OK]\n"
_CONFIGS = ("running-config", "startup-config")


def flash_name(path: str) -> str:
    """The name in `flash:NAME` or `flash:/NAME`."""
    if not (match := re.fullmatch(r"(?:boot)?flash0?:/*(\S*)", path)):
        raise ValueError(path)
    return match[1]


def free_bytes(flash: dict[str, str]) -> int:
    return FLASH_BYTES - sum(map(len, flash.values()))


def _missing(name: str) -> str:
    return f"%Error opening flash:/{name} (No such file or directory)\n"


def save(session: Session) -> str:
    session.device.startup = session.device.config.text()
    return _SAVED


async def directory(session: Session, words: Words) -> str:
    wanted = words.value("flash:", flash_name) if words.peek() else ""
    words.end()
    flash = session.device.flash
    if wanted and wanted not in flash:
        return _missing(wanted)
    rows = "".join(
        f"{number:5}  -rw- {len(text):11}  <no date>  {name}\n"
        for number, (name, text) in enumerate(flash.items(), 1)
        if wanted in ("", name)
    )
    space = f"{FLASH_BYTES} bytes total ({free_bytes(flash)} bytes free)"
    return f"Directory of flash:/{wanted}\n\n{rows}\n{space}\n"


async def delete(session: Session, words: Words) -> str:
    name = words.value("flash:", flash_name)
    words.end()
    if session.device.flash.pop(name, None) is None:
        return f"%Error deleting flash:/{name} (No such file or directory)\n"
    return ""


async def verify(session: Session, words: Words) -> str:
    name = words.value("flash:", flash_name)
    words.end()
    if (text := session.device.flash.get(name)) is None:
        return _missing(name)
    digest = hashlib.md5(text.encode("latin-1", "replace"), usedforsecurity=False).hexdigest()
    return f".Done!\nverify /md5 (flash:/{name}) = {digest}\n\n"


async def copy(session: Session, words: Words) -> str:
    device = session.device
    source = words.maybe((*_CONFIGS, "null:")) or words.value("flash:", flash_name)
    target = words.maybe(_CONFIGS) or words.value("flash:", flash_name) or source
    words.end()
    if "file prompt quiet" not in device.config.switches:
        target = (await session.ask(f"Destination filename [{target}]? ", False)).strip() or target
    if (source, target) == _CONFIGS:
        return save(session)
    started = time.monotonic()
    stored = device.flash | {"startup-config": device.startup, "null:": ""}
    if (text := device.config.text() if source == "running-config" else stored.get(source)) is None:
        return _missing(source)
    said = ""
    if target == "running-config":
        said = await _merge(session, text)
    elif target == "startup-config":
        device.startup = text
    elif len(text) > free_bytes(device.flash):
        return f"%Error copying to flash:/{target} (Not enough space on device)\n"
    else:
        device.flash[target] = text
    seconds = max(time.monotonic() - started, 0.001)
    return f"{said}{len(text)} bytes copied in {seconds:.3f} secs ({len(text) / seconds:.0f} bytes/sec)\n"


async def _merge(session: Session, text: str) -> str:
    """Bad lines are reported and skipped, and the rest applied."""
    reader, said = dataclasses.replace(session), []
    reader.start_configuring()
    for line in text.splitlines():
        if not reader.editor:
            break
        indent = " " * len(reader.prompt)
        if reply := (await reader.run(line)).text:
            said.append(f"{line}\n{reply.removeprefix(indent)}")
    reader.stop_configuring()
    return "".join(said)


async def replace(session: Session, words: Words) -> str:
    name = words.value("flash:", flash_name)
    forced = words.maybe(("force",))
    words.end()
    if (text := session.device.flash.get(name)) is None:
        return _missing(name)
    if text.split()[-1:] != ["end"]:
        return "%The input file is not a valid config file.\n"
    question = (
        "This will apply all necessary additions and deletions\n"
        "to replace the current running configuration with the\n"
        "contents of the specified configuration file, which is\n"
        "assumed to be a complete configuration, not a partial\n"
        "configuration. Enter Y if you are sure you want to proceed. ? [no]: "
    )
    if not (forced or (await session.ask(question, False)).lower().startswith("y")):
        return ""
    await session.device.replace(text)
    return ROLLED_BACK


async def incremental_diffs(session: Session, words: Words) -> str:
    """The lines of a file that the running configuration lacks, each under its heading."""
    name = words.value("flash:", flash_name)
    words.maybe(("ignorecase",))
    words.end()
    if (text := session.device.flash.get(name)) is None:
        return _missing(name)
    present = {_compared(*place) for place in _placed(session.device.config.text())}
    new: dict[str, list[str]] = {}
    for heading, line in _placed(text):
        if _compared(heading, line) not in present:
            new.setdefault(heading, []).extend([line] * (line != heading))
    listing = "".join(f"{line}\n" for heading, lines in new.items() for line in (heading, *lines))
    return f"!List of Commands:\n{listing}end\n\n" + "!No changes were found\n" * (not new)


def _placed(text: str) -> list[tuple[str, str]]:
    heading, placed = "", []
    for line in text.splitlines():
        if line.strip() and not line.lstrip().startswith("!"):
            heading = heading if line[0].isspace() else line
            placed.append((heading, line))
    return placed


def _compared(heading: str, line: str) -> tuple[str, ...]:
    return tuple(f"{heading} {line}".lower().split())
