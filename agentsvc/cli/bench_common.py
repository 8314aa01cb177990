"""What `bench-deploy` and `bench-firewall` share."""

import signal
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import click

from agentsvc import state
from agentsvc.cli.common import BadInput, service_that_manages
from agentsvc.cli.device import find_device
from agentsvc.errors import StoreError
from agentsvc_policies.errors import at
from agentsvc_policies.units import parse_bit_rate

if TYPE_CHECKING:
    from agentsvc.client import Client
    from agentsvc.experience import Experience
    from agentsvc_drivers.device import Device

FOLDER = click.Path(file_okay=False, writable=True, path_type=Path)
_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Bar:
    """A progress bar with the time left, on a terminal. It redraws seldom, so as not to disturb a trial."""

    def __init__(self) -> None:
        from rich import progress
        from rich.console import Console

        console = Console(stderr=True)
        self.is_shown = console.is_terminal
        self._progress = progress.Progress(
            progress.TextColumn("{task.description:45}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(compact=True),
            progress.TextColumn("left"),
            console=console,
            transient=True,
            disable=not self.is_shown,
            refresh_per_second=1,
            speed_estimate_period=900,
        )
        self._task = self._progress.add_task("setting up", total=None)

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.is_shown:
            self._progress.stop()

    def begin(self, total: float) -> None:
        self._progress.update(self._task, total=total)

    def show(self, text: str) -> None:
        self._progress.update(self._task, description=text)

    def advance(self, amount: float) -> None:
        self._progress.advance(self._task, amount)


@contextmanager
def interruptible() -> Iterator[None]:
    """The first signal ends the block. Later ones are ignored, so that the device is still restored."""

    def stop(*_: object) -> None:
        for number in before:
            signal.signal(number, lambda *_: None)
        raise KeyboardInterrupt

    before = {n: signal.signal(n, stop) for n in _STOPS if signal.getsignal(n) != signal.SIG_IGN}
    try:
        yield
    except KeyboardInterrupt:
        click.echo("Interrupted. What was measured is kept, and the benchmark's rules are removed.", err=True)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def need_extra() -> None:
    if not all(map(find_spec, ("dpkt", "jinja2", "matplotlib"))):
        raise click.ClickException("reports need the bench extra: run pip install '.[bench]' in the clone")


def link_bits(link: str | None) -> int | None:
    with at("--link"):
        bits = parse_bit_rate(link) if link else None
        if bits is not None and not 10**6 <= bits <= 10**10:
            raise ValueError("must be from 1M to 10G")
    return bits


def own_device(path: Path | None, name: str) -> "Device":
    if not path:
        raise click.UsageError("--device needs --inventory")
    device = find_device(path, name)
    if device.transport == "napalm":
        raise BadInput(
            "napalm saves every change, and a benchmark must not; give the device another transport"
        )
    return device.model_copy(update={"save": False})


def running_service(name: str, options: dict[str, Any]) -> "Client | None":
    return service_that_manages(name, options["url"], options["token"], options["folder"])


@contextmanager
def own_service(
    name: str, device: "Device", bound: bool, folder: Path, seeds_forecast: bool = False
) -> Iterator["Client"]:
    """A service of the benchmark's own, with its store on the disk that a real one would use."""
    import secrets

    from agentsvc.client import Client
    from agentsvc.server import Server
    from agentsvc_benchmarks.deploy import SCRATCH_NAME, scratch_list
    from agentsvc_drivers.driver import Scope
    from agentsvc_drivers.inventory import Inventory

    scope, token = Scope(SCRATCH_NAME, bound), secrets.token_urlsafe()
    with scratch_list(device, scope), state.scratch_database(folder) as database:
        server = Server(
            Inventory(devices={name: device.model_copy(update={"probes": None})}), database, token, scope
        )
        with server.in_background() as url:
            yield Client(url, token)
    if seeds_forecast:
        _seed_forecast(folder / state.STORE, name, server.service.devices[name].experience)


def _seed_forecast(store: Path, name: str, measured: "Experience") -> None:
    """The benchmark's own figures are still worth printing if this fails."""
    from agentsvc import experience
    from agentsvc.store.database import Database

    try:
        state.prepare(store)
        with closing(Database(store)) as database:
            experience.add(database, name, measured)
    except (StoreError, OSError) as error:
        click.echo(f"The forecast for {name} was not seeded: {error}", err=True)
