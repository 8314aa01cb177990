"""The tokens of a store, changed directly. A service that is running on it follows."""

import getpass
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Literal

from agentsvc import state
from agentsvc.access import tokens
from agentsvc.access.keyring import REFRESH_SECONDS
from agentsvc.access.tokens import NewToken, Token
from agentsvc.errors import ServiceError
from agentsvc.fleet.leases import any_is_live
from agentsvc.store.database import Database
from agentsvc.store.engines import Location

_WITHDRAW_SECONDS = 60


def create(store: Location, new: NewToken) -> tuple[str, Token]:
    secret, token = tokens.mint(new)
    if isinstance(store, Path):
        state.prepare(store)
    with _stores(store, "create") as stores:
        for database in stores.values():
            tokens.check_free(tokens.stored(database), new.name)
        for database in stores.values():
            database.write([tokens.creation(token, _actor())])
    return secret, token


def listed(store: Location) -> list[Token]:
    with _stores(store) as stores:
        found = {name: t for database in stores.values() for name, t in tokens.stored(database).items()}
    return sorted(found.values())


def revoke(store: Location, name: str, withdraw: bool) -> bool:
    """Returns once running services have followed, and says whether any is running."""
    with _stores(store) as stores:
        held = {path: token for path, db in stores.items() if (token := tokens.stored(db).get(name))}
        if not held:
            tokens.revocation(None, name, _actor(), withdraw)
        for path, token in held.items():
            stores[path].write([tokens.revocation(token, name, _actor(), withdraw)])
        running = [stores[path] for path in held if _is_in_use(path, stores[path])]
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
    with _stores(folder / state.STORE, "create") as stores:
        if real := stores.get(folder / state.STORE):
            lab = stores[folder / state.LAB_STORE]
            known = tokens.stored(lab)
            lab.write(
                [tokens.creation(t, _actor()) for n, t in tokens.stored(real).items() if n not in known]
            )


@contextmanager
def _stores(
    store: Location, may: Literal["create", "upgrade"] = "upgrade"
) -> Iterator[dict[Location, Database]]:
    """A state folder's store comes with that of its lab."""
    found = [store]
    if isinstance(store, Path):
        beside = [store.with_name(state.LAB_STORE)] if store.name == state.STORE else []
        if not (found := [path for path in (*beside, store) if path.exists()]):
            raise ServiceError(
                f"there is no store in {store.parent}; give the service's --state or --database"
            )
    with ExitStack() as stack:
        yield {each: stack.enter_context(closing(Database(each, may=may))) for each in found}


def _is_in_use(store: Location, database: Database) -> bool:
    return state.is_claimed(store) if isinstance(store, Path) else any_is_live(database)


def _actor() -> str:
    return f"local:{getpass.getuser()}"
