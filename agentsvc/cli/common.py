"""Options, errors and output that the commands share."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click
from click.core import ParameterSource

from agentsvc import state
from agentsvc.errors import ServiceError
from agentsvc_drivers.errors import DeviceError
from agentsvc_policies.errors import InputError, TooComplex, at
from agentsvc_policies.units import parse_seconds

if TYPE_CHECKING:
    from agentsvc.client import Client
    from agentsvc.store.engines import Location
    from agentsvc_drivers.inventory import Inventory

F = TypeVar("F", bound=Callable[..., Any])
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


class BadInput(click.ClickException):
    exit_code = 2


class Commands(click.Group):
    """Shows each failure that we expect as one line."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except InputError as error:
            raise BadInput(str(error)) from None
        except (ServiceError, DeviceError, TooComplex) as error:
            at_fault = getattr(error, "status", None) in (404, 413, 422)
            raise (BadInput if at_fault else click.ClickException)(str(error)) from None
        except BrokenPipeError:
            raise
        except OSError as error:
            raise click.ClickException(
                f"{error.filename}: {error.strerror}" if error.filename else str(error)
            ) from None


def option(flag: str, *names: str, **settings: Any) -> Callable[[F], F]:
    return click.option(
        flag, *names, envvar="AGENTSVC_" + flag.split("/")[0][2:].upper().replace("-", "_"), **settings
    )


def together(*options: Callable[[F], F]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for each in reversed(options):
            function = each(function)
        return function

    return decorate


def _remember(context: click.Context, parameter: click.Parameter, value: Path | None) -> None:
    context.meta[str(parameter.name)] = value


_TLS_FILE = {"type": FILE, "expose_value": False, "callback": _remember}  # `connect` finds them
json_option = option("--json", "as_json", is_flag=True, help="Print JSON alone on standard output.")
state_option = option(
    "--state",
    "folder",
    type=click.Path(file_okay=False, path_type=Path),
    default=state.default_folder,
    help="The service's state folder.  [default: ~/.local/state/agentsvc]",
)
database_option = option(
    "--database",
    metavar="URL",
    help="Like postgresql://USER@HOST/NAME.  [default: SQLite in the state folder]",
)
service_options = together(
    option("--url", default="http://127.0.0.1:8470", show_default=True, help="Where the service listens."),
    option("--token", help="Default: AGENTSVC_ADMIN_TOKEN, or admin.token in the state folder."),
    option("--ca-cert", help="Trust this authority for an https URL.", **_TLS_FILE),
    option(
        "--client-cert",
        help="A PEM file with a certificate and its key, if the service wants one.",
        **_TLS_FILE,
    ),
    state_option,
    json_option,
)


def given(parameter: str, environment: bool = True) -> bool:
    """Whether the user set an option, on the command line or perhaps through its variable."""
    source = click.get_current_context().get_parameter_source(parameter)
    return source is ParameterSource.COMMANDLINE or (environment and source is ParameterSource.ENVIRONMENT)


def connect(url: str, token: str | None, folder: Path) -> "Client":
    from agentsvc.client import Client

    if not (token := token or state.find_admin_token(folder)):
        raise ServiceError(f"no token in {folder}: start `agentsvc serve`, or give --state or --token")
    files = click.get_current_context().meta
    return Client(url, token, ca_cert=files.get("ca_cert"), client_cert=files.get("client_cert"), retries=2)


def service_that_manages(device: str, url: str, token: str | None, folder: Path) -> "Client | None":
    from agentsvc.client import ApiError

    try:
        client = connect(url, token, folder)
        return client if any(each["name"] == device for each in client.get("/devices")["devices"]) else None
    except ApiError:
        raise
    except ServiceError:  # none is running
        return None


def store_location(database: str | None, folder: Path) -> "Location":
    from agentsvc.store.engines import locate

    return locate(database) if database else folder / state.STORE


def duration(flag: str, value: str) -> float:
    with at(flag):
        return parse_seconds(value)


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Put a file's name in front of what is wrong in it."""
    try:
        yield
    except InputError as error:
        raise BadInput("\n".join(f"{name}: {problem}" for problem in error.problems)) from None


def load_inventory(path: Path) -> "Inventory":
    from agentsvc_drivers.inventory import read_inventory

    with reading(path):
        return read_inventory(path)


def print_json(data: Any) -> None:
    click.echo(json.dumps(data, indent=2))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Cells are never cut short, and are shown as text whatever they hold."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(
        *(Column(header, overflow="fold") for header in headers),
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        show_edge=False,
    )
    for row in rows:
        table.add_row(*("-" if cell is None else str(cell) for cell in row))
    Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 300).print(
        table
    )


def before_and_after(probes: dict[str, Any] | None, figure: str, form: str) -> str | None:
    values = [((probes or {}).get(when) or {}).get(figure) for when in ("before", "after")]
    shown = ["-" if value is None else format(value, form) for value in values]
    return None if shown == ["-", "-"] else " > ".join(shown)
