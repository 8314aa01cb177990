"""The configuration archive and the revert timer, which is one for the whole device."""

import asyncio
from datetime import UTC, datetime

from agentsvc_benchmarks.router.device import Connection, Device, PendingRevert
from agentsvc_benchmarks.router.files import ROLLED_BACK
from agentsvc_benchmarks.router.session import Session
from agentsvc_benchmarks.router.settings import USERNAME
from agentsvc_benchmarks.router.words import Words

_KEPT = 10
_NOTICE = "Rollback Confirmed Change: "
_IDLE = "%No Rollback Confirmed Change pending\n"
_ENTERED = "Enter configuration commands, one per line.  End with CNTL/Z.\n"


def configure(session: Session) -> str:
    session.start_configuring()
    return _ENTERED


async def configure_with_timer(session: Session, words: Words) -> str:
    minutes = words.number(1, 120)
    words.end()
    device = session.device
    if not device.config.archive_path:
        return "%Turn config archive on before using Rollback Confirmed Change\n"
    if device.revert:
        return "%Rollback Confirmed Change is already activated on a config\n"
    file = _next_file(device)
    device.archive_count += 1
    device.archived = [*device.archived, file][-_KEPT:]
    timer = asyncio.create_task(_count_down(device, session.connection, minutes))
    device.revert = PendingRevert(file, device.config.text(), minutes, datetime.now(UTC), timer)
    device.log(f"%ARCHIVE_DIFF-5-ROLLBK_CNFMD_CHG_BACKUP: Backing up current running config to {file}")
    return f"{_NOTICE}Backing up current running config to {file}\n\n{configure(session)}"


def confirm(session: Session) -> str:
    if not session.device.revert:
        return _IDLE
    session.device.cancel_revert()
    session.device.log(f"%ARCHIVE_DIFF-5-ROLLBK_CNFMD_CHG_CONFIRM: User: {USERNAME}: Confirm the change")
    return ""


async def revert_now(session: Session, words: Words) -> str:
    words.end()
    if not (pending := session.device.revert):
        return _IDLE
    session.device.cancel_revert()
    return await _roll_back(session.device, pending) + ROLLED_BACK


def show_archive(session: Session) -> str:
    device = session.device
    if not device.config.archive_path:
        return " Archive feature not enabled\n"
    files = [*device.archived[:-1], *(f"{file} <- Most Recent" for file in device.archived[-1:])]
    files += [""] * (_KEPT - len(files))
    return (
        f"The maximum archive configurations allowed is {_KEPT}.\n"
        f"There are currently {len(device.archived)} archive configurations saved.\n"
        f"The next archive file will be named {_next_file(device)}\n Archive #  Name\n"
    ) + "".join(f"   {number:<8} {file}".rstrip() + "\n" for number, file in enumerate(files, 1))


def show_timer(session: Session) -> str:
    if not (pending := session.device.revert):
        return _IDLE
    return (
        f"Time configured(or reconfigured): {pending.armed:%H:%M:%S UTC %a %b %d %Y}\n"
        f"Timer type: absolute timer\nTimer value: {pending.minutes} min\nUser: {USERNAME}\n"
    )


def _next_file(device: Device) -> str:
    return f"{device.config.archive_path}-{device.archive_count}"


async def _count_down(device: Device, owner: Connection, minutes: int) -> None:
    def tell(text: str) -> None:
        if owner.notify and owner in device.connections:
            owner.notify(text)

    await asyncio.sleep((minutes - 1) * device.settings.minute_seconds)
    tell(f'{_NOTICE}Rollback will begin in one minute.\nEnter "configure confirm" if you wish to keep it\n')
    await asyncio.sleep(device.settings.minute_seconds)
    if pending := device.revert:
        device.revert = None
        tell(await _roll_back(device, pending))


async def _roll_back(device: Device, pending: PendingRevert) -> str:
    device.log(f"%ARCHIVE_DIFF-5-ROLLBK_CNFMD_CHG_ROLLBACK_START: Start rolling to: {pending.file}")
    await device.replace(pending.text)
    return f"{_NOTICE}rolling to:{pending.file}\n\n"
