"""What the importers share."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from agentsvc_policies import addresses, ranges
from agentsvc_policies.address_text import parse_addresses
from agentsvc_policies.addresses import EVERYTHING, Family, Masked, Part
from agentsvc_policies.errors import InputError, Problem, quoted
from agentsvc_policies.model import Direction, Path
from agentsvc_policies.schema import MAX_RULES

Fields = dict[str, Any]  # of a rule, as a policy writes them
WHOLE = {4: "0.0.0.0/0", 6: "::/0"}  # `any` would take in the other family too


@dataclass
class Imported:
    name: str
    direction: Direction
    paths: Sequence[Path] = ()  # none: every path
    rules: list[Fields] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)  # where each rule came from
    networks: dict[str, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add(self, line: int, action: str, family: Family, fields: Fields, comment: str = "") -> None:
        if len(self.rules) == MAX_RULES:
            raise refusal(line, f"by here it comes to more than {MAX_RULES:,} rules")
        if "source" not in fields and "destination" not in fields:
            fields = {"source": WHOLE[family]} | fields
        plain = {key: v[0] if isinstance(v, list) and len(v) == 1 else v for key, v in fields.items()}
        self.rules.append({"action": action} | plain | ({"comment": comment} if comment else {}))
        self.lines.append(line)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


def refusal(line: int | None, cause: str) -> InputError:
    return InputError(Problem(cause, line=line))


def unsupported(what: str, word: str) -> ValueError:
    return ValueError(f"{what} {quoted(word)} has no equivalent in a policy")


@contextmanager
def on_line(line: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise refusal(line, str(error)) from None
    except IndexError:
        raise refusal(line, "the line ends too soon") from None
    except InputError as error:
        raise InputError(*(p if p.line else Problem(p.cause, line=line) for p in error.problems)) from None


def choose(kind: str, wanted: str | None, names: Iterable[str]) -> InputError:
    """The error for a file in which it is not clear which list is meant."""
    listed = list(dict.fromkeys(names))
    if not listed:
        return refusal(None, f"there is no {kind} in it")
    shown = ", ".join(listed[:100]) + (" and more" if len(listed) > 100 else "")
    cause = f"there is no {kind} {quoted(wanted)}" if wanted else f"it holds more than one {kind}"
    return refusal(None, f"{cause}; choose with --name: {shown}")


def number(word: str, limit: int, what: str) -> int:
    if not (word.isascii() and word.isdecimal() and len(word) < 12 and int(word) < limit):
        raise ValueError(f"{quoted(word)} is not a known {what}")
    return int(word)


def address_texts(family: Family, parts: Sequence[Part]) -> list[str]:
    texts = [text for part in parts for text in addresses.describe(family, part)]
    for text in texts if family == 6 else ():
        if "::ffff:" in text and 6 not in parse_addresses([text]):
            raise ValueError(f"{text} is IPv4-mapped; a policy would read it as IPv4")
    return texts


def address_fields(side: str, family: Family, parts: Sequence[Part]) -> Fields:
    if len(parts) == 1 and not isinstance(part := parts[0], Masked):
        if part == EVERYTHING[family]:
            return {}
        if (part[0], part[-1]) == EVERYTHING[family]:
            holes = ranges.subtract(EVERYTHING[family], part)
            return {side: WHOLE[family], f"{side}_except": address_texts(family, [holes])}
    return {side: address_texts(family, parts)}
