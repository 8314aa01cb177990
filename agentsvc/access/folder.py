"""The tokens of a state folder, changed directly. A service that is running there follows."""

import getpass
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from agentsvc import state
from agentsvc.access import tokens
from agentsvc.access.keyring import REFRESH_SECONDS
from agentsvc.access.tokens import NewToken, Token
from agentsvc.errors import ServiceError
from agentsvc.store.database import Database

_WITHDRAW_SECONDS = 60


def create(folder: Path, new: NewToken) -> tuple[str, Token]:
    secret, token = tokens.mint(new)
    state.prepare(folder / state.STORE)
    with _stores(folder) as stores:
        for database in stores.values():
            tokens.check_free(database, new.name)
        for database in stores.values():
            database.write([tokens.creation(token, _actor())])
    return secret, token


def listed(folder: Path) -> list[Token]:
    with _stores(folder) as stores:
        found = {name: t for database in stores.values() for name, t in tokens.stored(database).items()}
    return sorted(found.values())


def revoke(folder: Path, name: str, withdraw: bool) -> bool:
    """Returns once running services have followed, and says whether any is running."""
    with _stores(folder) as stores:
        held = {path: token for path, db in stores.items() if (token := tokens.stored(db).get(name))}
        if not held:
            tokens.revocation(None, name, _actor(), withdraw)
        for path, token in held.items():
            stores[path].write([tokens.revocation(token, name, _actor(), withdraw)])
        running = [stores[path] for path in held if state.is_claimed(path)]
        deadline = time.monotonic() + _WITHDRAW_SECONDS
        while running:
            time.sleep(2 * REFRESH_SECONDS)
            if not any(tokens.stored(database)[name].withdrawer for database in running):
                break
            if time.monotonic() > deadline:
                raise ServiceError(f"{name} is revoked, but the service has yet to withdraw its policies")
    return bool(running)


def share_with_lab(folder: Path) -> None:
    """The folder's tokens work on its lab too. Those made through the lab's API work only there."""
    with _stores(folder) as stores:
        if real := stores.get(folder / state.STORE):
            lab = stores[folder / state.LAB_STORE]
            known = tokens.stored(lab)
            lab.write(
                [tokens.creation(t, _actor()) for n, t in tokens.stored(real).items() if n not in known]
            )


@contextmanager
def _stores(folder: Path) -> Iterator[dict[Path, Database]]:
    with ExitStack() as stack:
        paths = [path for name in (state.LAB_STORE, state.STORE) if (path := folder / name).exists()]
        if not paths:
            raise ServiceError(f"there is no store in {folder}; give the service's --state")
        yield {path: stack.enter_context(closing(Database(path))) for path in paths}


def _actor() -> str:
    return f"local:{getpass.getuser()}"
