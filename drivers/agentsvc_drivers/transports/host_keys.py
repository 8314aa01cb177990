"""Pinned SSH host keys, and what to tell a user when an SSH login fails."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import asyncssh

from agentsvc_drivers.device import Login
from agentsvc_drivers.errors import LoginRefused, Unreachable, Unusable
from agentsvc_drivers.transports.stream import CONNECT_SECONDS, Trusted, reaching

_SHA1 = "diffie-hellman-group14-sha1,diffie-hellman-group-exchange-sha1,diffie-hellman-group1-sha1"


def algorithms(login: Login) -> dict[str, Any]:
    """Kinds of key that are pinned come first. So does AES-GCM, which costs asyncssh the least."""
    pinned = [name.decode() for key in _keys_in(known_hosts(login), login) for name in key.sig_algorithms]
    if login.legacy_ssh:
        return {
            "kex_algs": f"+{_SHA1}",
            "encryption_algs": "+aes256-cbc,aes128-cbc,3des-cbc",
            "server_host_key_algs": [
                *pinned,
                "ssh-ed25519",
                "ecdsa-sha2-nistp256",
                "rsa-sha2-256",
                "ssh-rsa",
            ],
        }
    modern = ",".join(name for name in pinned if name != "ssh-rsa")
    return {
        "kex_algs": "-*-sha1",
        "encryption_algs": "^aes128-gcm@openssh.com,aes256-gcm@openssh.com",
        "server_host_key_algs": f"^{modern}" if modern else (),
    }


async def presented(login: Login) -> Trusted:
    with explained(login):
        pinned = _keys_in(known_hosts(login), login)
        options = asyncssh.SSHClientConnectionOptions(config=[], **algorithms(login))
        async with asyncio.timeout(CONNECT_SECONDS):
            key = await asyncssh.get_server_host_key(login.host or "", login.login_port, options=options)
    assert key
    kept = [row for row in known_hosts(login).splitlines() if not _keys_in(row, login)]
    name = login.host if login.login_port == 22 else f"[{login.host}]:{login.port}"
    text = None if key in pinned else "\n".join([*kept, f"{name} {key.export_public_key().decode()}"])
    return Trusted(key.get_algorithm(), key.get_fingerprint(), _file(login), text, replaces=bool(pinned))


def known_hosts(login: Login) -> str:
    path = _file(login)
    return path.read_text() if path.exists() else ""


@contextmanager
def explained(login: Login) -> Iterator[None]:
    where = login.where
    try:
        with reaching(login):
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
        advice = (
            ""
            if login.legacy_ssh
            else "; an old device that offers only SHA-1 or CBC needs `legacy_ssh: true`"
        )
        raise Unusable(
            f"{where} shares no SSH algorithm with us ({error.reason.partition(',')[0]}){advice}"
        ) from None
    except ValueError as error:
        raise Unusable(f"cannot use {_file(login)}: {error}") from None
    except asyncssh.Error as error:
        raise Unreachable(f"SSH to {where} failed: {error.reason}") from None


def _file(login: Login) -> Path:
    return login.known_hosts or Path.home() / ".ssh" / "known_hosts"


def _keys_in(text: str, login: Login) -> list[asyncssh.SSHKey]:
    port = None if login.port == 22 else login.port
    return list(asyncssh.import_known_hosts(text).match(login.host or "", "", port)[0])
