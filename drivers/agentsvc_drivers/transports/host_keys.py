"""Pinned SSH host keys, and what to tell a user when an SSH login fails."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import asyncssh

from agentsvc_drivers.device import Login
from agentsvc_drivers.errors import LoginRefused, Unreachable, Unusable

CONNECT_SECONDS = 10


class Trusted(NamedTuple):
    algorithm: str
    fingerprint: str
    known_hosts: str
    added: bool


async def trust(login: Login, fingerprint: str | None = None, replace: bool = False) -> Trusted:
    """Pin the key that the host presents now."""
    with explained(login):
        path, pinned = _file(login), _keys_in(known_hosts(login), login)
        preferred = ",".join(name.decode() for key in pinned for name in key.sig_algorithms)
        async with asyncio.timeout(CONNECT_SECONDS):
            key = await asyncssh.get_server_host_key(
                login.host or "",
                login.port or 22,
                config=[],
                server_host_key_algs=f"^{preferred}" if pinned else (),
            )
    assert key
    found = Trusted(key.get_algorithm(), key.get_fingerprint(), str(path), added=key not in pinned)
    presents = f"{_where(login)} presents {found.algorithm} {found.fingerprint}"
    if fingerprint not in (None, found.fingerprint):
        raise Unusable(f"{presents}, not the fingerprint given")
    if found.added and pinned and not replace:
        raise Unusable(f"{presents}, but another key is pinned; if that is expected, add --replace")
    if found.added:
        kept = [row for row in known_hosts(login).splitlines() if not _keys_in(row, login)]
        name = login.host if login.port in (None, 22) else f"[{login.host}]:{login.port}"
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.write_text("\n".join([*kept, f"{name} {key.export_public_key().decode()}"]))
    return found


def known_hosts(login: Login) -> str:
    path = _file(login)
    return path.read_text() if path.exists() else ""


@contextmanager
def explained(login: Login) -> Iterator[None]:
    where = _where(login)
    try:
        yield
    except asyncssh.HostKeyNotVerifiable:
        state = "differs from the one" if _keys_in(known_hosts(login), login) else "is not"
        advice = "check it, then pin it with `agentsvc device trust`"
        raise Unusable(f"the host key of {where} {state} in {_file(login)}; {advice}") from None
    except asyncssh.PermissionDenied:
        secret = "password" if login.password and not login.ssh_key else "key"
        user = login.username or "this user"
        raise LoginRefused(f"{where} refused the login of {user}: wrong user name or {secret}") from None
    except (asyncssh.KeyImportError, asyncssh.KeyEncryptionError) as error:
        raise Unusable(f"cannot use the SSH key {login.ssh_key}: {error}") from None
    except asyncssh.KeyExchangeFailed as error:
        raise Unusable(
            f"{where} and agentsvc have no SSH algorithm in common: {error.reason[:200]}"
        ) from None
    except ValueError as error:
        raise Unusable(f"cannot use {_file(login)}: {error}") from None
    except asyncssh.Error as error:
        raise Unreachable(f"SSH to {where} failed: {error.reason}") from None
    except TimeoutError:
        raise Unreachable(f"cannot reach {where}: no answer in {CONNECT_SECONDS} s") from None
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror or str(error)
        raise Unreachable(f"cannot reach {error.filename or where}: {cause.lower()}") from None


def _where(login: Login) -> str:
    return f"{login.host} port {login.port or 22}"


def _file(login: Login) -> Path:
    return login.known_hosts or Path.home() / ".ssh" / "known_hosts"


def _keys_in(text: str, login: Login) -> list[asyncssh.SSHKey]:
    port = None if login.port == 22 else login.port
    return list(asyncssh.import_known_hosts(text).match(login.host or "", "", port)[0])
