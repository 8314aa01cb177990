"""Errors in what a user wrote."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

Path = tuple[str | int, ...]


class Problem(NamedTuple):
    cause: str
    path: Path = ()
    line: int | None = None

    @property
    def field(self) -> str:
        """The path as users write it: `rules[2].source`."""
        return "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in self.path).removeprefix(".")

    def __str__(self) -> str:
        return ": ".join(filter(None, (f"line {self.line}" if self.line else "", self.field, self.cause)))


class InputError(Exception):
    """A policy, inventory or argument is wrong. Nothing has been changed."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__("; ".join(map(str, problems)))
        self.problems = problems


class TooComplex(Exception):
    """An exact analysis would pass its limit of time or memory. Nothing is known about the answer."""

    def __str__(self) -> str:
        return f"the exact analysis was stopped: {self.args[0]}"


def invalid(cause: str, *path: str | int) -> InputError:
    return InputError(Problem(cause, path))


@contextmanager
def at(*path: str | int) -> Iterator[None]:
    """Attribute any ValueError or InputError in the block to the field at `path`."""
    try:
        yield
    except ValueError as error:
        raise invalid(str(error), *path) from None
    except InputError as error:
        raise InputError(*(p._replace(path=path + p.path) for p in error.problems)) from None


def quoted(text: str) -> str:
    """Users' text as it may appear in a message: short, and on one line."""
    return repr(text if len(text) <= 100 else text[:100] + "...")
