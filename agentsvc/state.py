"""The state folder: the admin token and the store's files."""

import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from agentsvc.errors import ServiceError

TOKEN_VARIABLE = "AGENTSVC_ADMIN_TOKEN"
TOKEN_FILE = "admin.token"
STORE = "agentsvc.db"
LAB_STORE = "lab.db"  # lab policies must never reach real devices


def default_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "agentsvc"


def find_admin_token(folder: Path) -> str | None:
    if token := os.environ.get(TOKEN_VARIABLE, "").strip():
        return token
    path = folder / TOKEN_FILE
    return path.read_text().strip() if path.exists() else None


def admin_token(folder: Path) -> str:
    """The admin token, made now if there is none."""
    if token := find_admin_token(folder):
        return token
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    path = folder / TOKEN_FILE
    path.touch(0o600)
    with path.open("r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # instances that share the folder may start together
        if not (token := file.read().strip()):
            print(token := secrets.token_urlsafe(32), file=file)
    return token


def prepare(database: Path) -> None:
    """Make the store's file, for its owner's eyes alone."""
    database.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not database.exists():  # closing a file drops every lock that this process has on it, SQLite's too
        database.touch(0o600)


def is_claimed(database: Path) -> bool:
    try:
        with claimed(database):
            return False
    except ServiceError:
        return True


@contextmanager
def claimed(database: Path) -> Iterator[None]:
    """Two services on one store would each undo the other's work on the devices."""
    prepare(database)
    with database.with_suffix(".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ServiceError(
                f"another agentsvc is using {database}; give this one its own --state, or share a --database"
            ) from None
        yield


@contextmanager
def scratch_database(folder: Path) -> Iterator[Path]:
    """A store that lasts as long as the block. Those of processes that were killed are swept up."""
    for old in folder.glob("scratch-*"):
        if not Path("/proc", old.name.removeprefix("scratch-")).exists():
            shutil.rmtree(old, ignore_errors=True)
    scratch = folder / f"scratch-{os.getpid()}"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        scratch.mkdir(exist_ok=True)
        yield scratch / "store.db"
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
