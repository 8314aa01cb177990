"""Pinned HTTPS certificates. A router's own is self-signed, and seldom bears its name."""

import asyncio
import hashlib
import ssl

from agentsvc_drivers.device import Device
from agentsvc_drivers.errors import Unusable
from agentsvc_drivers.transports.stream import CONNECT_SECONDS, Trusted, reaching


def context(device: Device) -> ssl.SSLContext:
    """Accepts the pinned certificate alone; or, with none, what the system's authorities vouch for."""
    if not device.certificate:
        return ssl.create_default_context()
    pinned = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    pinned.check_hostname = False
    pinned.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    try:
        pinned.load_verify_locations(device.certificate)
    except OSError:
        raise Unusable(
            f"{device.certificate} holds no certificate; pin one with `agentsvc device trust`"
        ) from None
    return pinned


def explain(error: ssl.SSLError, device: Device) -> Unusable:
    if not isinstance(error, ssl.SSLCertVerificationError):
        return Unusable(f"TLS to {device.where} failed: {error.reason}")
    advice = "check it, then pin it with `certificate: FILE` and `agentsvc device trust`"
    return Unusable(f"the certificate of {device.where} is not trusted ({error.verify_message}); {advice}")


async def presented(device: Device) -> Trusted:
    if not (path := device.certificate):
        raise Unusable("set `certificate: FILE` in the inventory, to say where it is to be pinned")
    with reaching(device):
        address = (device.host or "", device.login_port)
        text = await asyncio.to_thread(ssl.get_server_certificate, address, timeout=CONNECT_SECONDS)
    pinned = path.read_text() if path.exists() else ""
    fingerprint = f"SHA256:{hashlib.sha256(ssl.PEM_cert_to_DER_cert(text)).hexdigest()}"
    known = "".join(text.split()) in "".join(pinned.split())
    return Trusted("certificate", fingerprint, path, None if known else text, replaces=bool(pinned))
