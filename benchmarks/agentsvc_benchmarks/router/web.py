"""The HTTP and HTTPS servers."""

import asyncio
import ssl
import tempfile
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from http import HTTPStatus
from ipaddress import ip_address
from itertools import count
from pathlib import Path

import h11
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from agentsvc_benchmarks.router.device import Connection, Device
from agentsvc_benchmarks.router.pages import Page, Request, Site
from agentsvc_benchmarks.router.session import Hang, Hangup
from agentsvc_benchmarks.router.terminal import on_the_wire


async def listen(site: Site, port: int, tls: ssl.SSLContext | None = None) -> asyncio.Server:
    return await asyncio.start_server(partial(_serve, site), site.device.settings.host, port, ssl=tls)


def self_signed(device: Device) -> ssl.SSLContext:
    """A fresh certificate for the listening address, loopback and the interfaces."""
    settings = device.settings
    names: list[x509.GeneralName] = [x509.DNSName("localhost")]
    hosts = [
        str(each.ip) for interface in device.interfaces.values() for each in interface.ipv4 + interface.ipv6
    ]
    for host in dict.fromkeys([settings.host, "127.0.0.1", "::1", *hosts]):
        try:
            names.append(x509.IPAddress(ip_address(host)))
        except ValueError:
            names.append(x509.DNSName(host))
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name.from_rfc4514_string("CN=IOS-Self-Signed-Certificate")
    builder = x509.CertificateBuilder(
        subject,
        subject,
        key.public_key(),
        x509.random_serial_number(),
        now - timedelta(1),
        now + timedelta(365),
    ).add_extension(x509.SubjectAlternativeName(names), critical=False)
    pem = serialization.Encoding.PEM
    certificate = builder.sign(key, hashes.SHA256()).public_bytes(pem)
    if settings.cert_file:
        Path(settings.cert_file).write_bytes(certificate)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with tempfile.NamedTemporaryFile() as file:  # the ssl module loads keys only from files
        secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        Path(file.name).write_bytes(secret + certificate)
        context.load_cert_chain(file.name)
    return context


async def _serve(site: Site, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    device, http = site.device, h11.Connection(h11.SERVER)
    connection = Connection.over(writer.transport)
    device.connect(connection, vty=False)
    try:
        for number in count(1):
            request = await _receive(http, reader, device.settings.http_body_bytes)
            page = request if isinstance(request, Page) else await site.answer(request, connection)
            last = isinstance(request, Page) or 0 < device.settings.http_requests <= number
            writer.write(_response(http, page, last))
            await writer.drain()
            if http.our_state is not h11.DONE:
                break
            http.start_next_cycle()
    except Hang:
        with suppress(OSError):
            while await reader.read(65536):
                pass
    except (EOFError, OSError, Hangup, h11.LocalProtocolError):
        pass
    finally:
        device.disconnect(connection)
        writer.close()


async def _receive(http: h11.Connection, reader: asyncio.StreamReader, limit: int) -> Request | Page:
    """The next request, or the page that refuses it."""
    body = bytearray()
    while True:
        try:
            event = http.next_event()
        except h11.RemoteProtocolError:
            return Page(400)
        if event is h11.NEED_DATA:
            http.receive_data(await reader.read(65536))
        elif isinstance(event, h11.Request):
            head = event
        elif isinstance(event, h11.Data):
            if (
                len(body) <= limit
            ):  # the rest is read all the same, so that the client gets to see the refusal
                body += event.data
        elif not isinstance(event, h11.EndOfMessage):
            raise EOFError
        elif len(body) > limit:
            return Page(413)
        else:
            headers = {name.decode(): value.decode("latin-1") for name, value in head.headers}
            return Request(
                head.method.decode(), head.target.decode("latin-1"), headers, body.decode("latin-1")
            )


def _response(http: h11.Connection, page: Page, last: bool) -> bytes:
    phrase = HTTPStatus(page.status).phrase
    body = on_the_wire(page.text or f"{page.status} {phrase}\n")
    headers = [("Server", "cisco-IOS"), ("Content-Type", page.type), ("Content-Length", str(len(body)))]
    if page.status == 401:
        headers.append(("WWW-Authenticate", 'Basic realm="level_15_access"'))
    if last:
        headers.append(("Connection", "close"))
    head = h11.Response(status_code=page.status, reason=phrase, headers=headers)
    return b"".join(http.send(event) or b"" for event in (head, h11.Data(body), h11.EndOfMessage()))
