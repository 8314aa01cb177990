"""Running the service on a socket."""

import asyncio
import gc
import signal
import socket
import ssl
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import uvicorn
import uvloop

from agentsvc.api.app import Api
from agentsvc.errors import Lost, ServiceError
from agentsvc.service import Service, Settings
from agentsvc.store.engines import Location
from agentsvc_drivers.driver import Scope
from agentsvc_drivers.inventory import Inventory
from agentsvc_policies.errors import invalid


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except OSError as error:
        raise ServiceError(
            f"cannot listen on {host} port {port}: {str(error.strerror).partition(' (')[0]}"
        ) from None


def url_of(listener: socket.socket, scheme: str = "http") -> str:
    host, port = listener.getsockname()[:2]
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def tls_context(certificate: Path, key: Path | None, client_ca: Path | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key, password="")
    except ssl.SSLError:
        raise invalid(
            f"{certificate} and {key or 'its key'} must be PEM files that match, with no password"
        ) from None
    if client_ca:
        context.verify_mode = ssl.CERT_REQUIRED
        try:
            context.load_verify_locations(client_ca)
        except ssl.SSLError:
            raise invalid(f"{client_ca} holds no PEM certificate") from None
    return context


class _Http(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn waits for each reply to end, and a stream of events has no end of its own."""
        cast(Api, self.config.app).state.feed.closed = True
        await super().shutdown(sockets)


class Server:
    def __init__(
        self,
        inventory: Inventory,
        database: Location,
        token: str,
        scope: Scope,
        settings: Settings | None = None,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        app = Api()
        self.service = Service(inventory, database, token, scope, settings or Settings())
        app.attach(self.service)
        config = uvicorn.Config(
            app,
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=3,
        )
        config.load()
        config.ssl = tls
        self._http = _Http(config)
        self._lost: Lost | None = None
        self.service.journal.on_lost = self._stop

    def run(self, listener: socket.socket, on_ready: Callable[[], object]) -> None:
        """Serve until a signal comes. Devices keep their rules afterwards."""

        async def serve() -> None:
            async with self.service.running():
                gc.freeze()
                gc.set_threshold(50_000, 20, 100)  # a full collection walks every long list
                sys.setswitchinterval(0.0003)  # a block hands over to a compiling thread dozens of times
                if is_main:
                    asyncio.get_running_loop().add_signal_handler(
                        signal.SIGHUP, self.service.reload_soon, "local:SIGHUP"
                    )
                on_ready()
                await self._http.serve([listener])

        if is_main := threading.current_thread() is threading.main_thread():
            for number in (
                signal.SIGINT,
                signal.SIGTERM,
            ):  # uvicorn raises the signal again once it has stopped
                signal.signal(number, self._http.handle_exit)
        uvloop.run(serve())
        if self._lost:
            raise self._lost

    def _stop(self, error: Lost) -> None:
        self._lost, self._http.should_exit, self.service.peers.lease_ends = error, True, 0

    @contextmanager
    def in_background(self) -> Iterator[str]:
        """Serve from a thread on a free loopback port, and give the URL."""
        ready: Future[None] = Future()

        def run() -> None:
            try:
                self.run(listener, lambda: ready.set_result(None))
            except Exception as error:
                ready.set_exception(error)

        with listen("127.0.0.1", 0) as listener:
            thread = threading.Thread(target=run)
            thread.start()
            try:
                ready.result()
                yield url_of(listener)
            finally:
                self._http.should_exit = True
                thread.join()
