"""Ways to move bytes to and from a device. Each is slow to import, so it loads when first used."""

from agentsvc_drivers.device import Device, Login
from agentsvc_drivers.errors import Unusable
from agentsvc_drivers.transports.stream import Stream, Trusted


async def open_stream(login: Login, command: str | None = None) -> Stream:
    """A terminal; or over SSH, `command` with no terminal."""
    if login.uses_telnet:
        from agentsvc_drivers.transports.telnet import TelnetStream

        return await TelnetStream.open(login)
    from agentsvc_drivers.transports.ssh import SshStream

    return await SshStream.open(login, command)


async def trust(login: Login, fingerprint: str | None, replace: bool) -> Trusted:
    """Pin the SSH host key, or the HTTPS certificate, that the host presents now."""
    from agentsvc_drivers.transports import certificates, host_keys

    is_https = isinstance(login, Device) and login.transport == "https"
    found = await (certificates.presented(login) if is_https else host_keys.presented(login))  # type: ignore[arg-type]
    presents = f"{login.where} presents {found.kind} {found.fingerprint}"
    if fingerprint not in (None, found.fingerprint):
        raise Unusable(f"{presents}, not the fingerprint given")
    if found.new_text is not None:
        if found.replaces and not replace:
            raise Unusable(f"{presents}, but another is pinned; if that is expected, add --replace")
        found.file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        found.file.write_text(found.new_text)
    return found
