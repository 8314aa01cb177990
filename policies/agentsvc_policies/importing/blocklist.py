"""Block lists as they are published: plain, with comments, as tables, or as JSON."""

import csv
import json
import re
from collections.abc import Iterator
from typing import Any

from agentsvc_policies.address_text import parse_addresses, parse_ip
from agentsvc_policies.addresses import BITS, EVERYTHING
from agentsvc_policies.errors import InputError, quoted
from agentsvc_policies.importing.common import Imported, on_line, refusal
from agentsvc_policies.model import Subject

_LIKE_ADDRESS = re.compile(
    r"\d+\.\d+\.\d+\.\d+[\d./:-]*|[0-9a-f:.]*(?:::|(?::[0-9a-f]+){7})[0-9a-f:./-]*", re.I
)
_LIKE_ENTRY = re.compile(r"\d+\.\d+\.\d+\.|::|^\W*[\w-]+(?:\.[\w-]+)+(?:/\S*)?\W*$")  # so it is no title
_DOTTED = re.compile(r"\d+\.\d+\.\d+\.\d+")
_COMMENT = re.compile(r'("[^"]*")|\s(?:#|//).*')
_OPEN_QUOTE = re.compile(r'(?:^|[\t,;|])"[^"]*$')
_DASH = re.compile(r"(?<=[0-9a-fA-F]) +- +(?=\d+\.\d+\.|[0-9a-fA-F]+:[0-9a-fA-F]*:)")
_SIMPLE = re.compile(r"(\d+\.\d+\.\d+\.\d+(?:/\d+)?)(?:\s+\d+|\s*;\s*SBL\d+)?")
_DESTINATION = re.compile(r"(?:^|[^a-z])(?:dst|dest)", re.IGNORECASE)
_LENGTH = re.compile(r"cidr|(?:(?:net|subnet)?[ _-]?mask|prefix|cidr)(?:[ _-]?(?:len|length|bits|size))?")
_NOWHERE = ("0.0.0.0", "127.0.0.1", "::", "::1")  # where a hosts file sends names
_ALLOWED = {"allow", "allowed", "permit", "accept", "whitelist", "allowlist"}

Row = tuple[int, list[str], list[str]]  # its line, its cells, and the names of those if it has any


def read(text: str, side: Subject | None, column: str | None) -> Imported:
    result = Imported("", "both")
    entries: dict[str, int] = {}
    headings: set[str] = set()
    is_json = re.match(r'\s*(?:\{\s*"|\[\s*["{])', text)
    for line, cells, names in _json_rows(text) if is_json else _text_rows(text, column, result):
        if len(cells) == 1 and not names and not column:
            entries.setdefault(cells[0], line)
            continue
        with on_line(line):
            place, entry = _entry(cells, names, column)
            entries.setdefault(entry, line)
            headings.update(names[place : place + 1])
    if not entries:
        raise refusal(None, "there is no address in it")
    _check(entries)
    if not side and headings and all(map(_DESTINATION.search, headings)):
        side = "destination"
        result.note(
            f"the column {quoted(min(headings))} holds destinations; `import --source` makes them sources"
        )
    result.add(min(entries.values()), "deny", 4, {side or "source": list(entries)})
    return result


def _text_rows(text: str, column: str | None, result: Imported) -> Iterator[Row]:
    names: list[str] = []
    started = False
    for line, raw in enumerate(text.split("\n"), 1):
        row = raw.strip()
        if not names and not column and (simple := _SIMPLE.fullmatch(row)):  # most of a long list
            started = True
            yield line, [simple[1]], names
            continue
        if re.match(r'"?(?:#|//)|;\s', row) or not row.strip(',;|"\t '):
            continue
        with on_line(line):
            whole = _DASH.sub("-", row)
            cells = _cells(row := _COMMENT.sub(r"\1", whole))
            if len(cells) < len(names) == len(_cells(whole)) and re.search(r"[\t,;|]", whole):
                cells = _cells(whole)  # a # inside a cell
            if row.count('"') % 2 and _OPEN_QUOTE.search(row):
                raise ValueError("a quoted cell goes on to the next line; keep each row on one")
        if row[0] == ";" and not (names and len(cells) == len(names)):
            continue
        if started or any(map(_LIKE_ADDRESS.fullmatch, cells)) or _LIKE_ENTRY.search(row):
            started = True
            if (
                not column
                and not re.search(r"[\t,;|]", row)
                and any(map(_LIKE_ADDRESS.fullmatch, cells[1:]))
                and cells[0].isalpha()
            ):
                raise refusal(
                    line, f"{quoted(row)} looks like a rule in another syntax; if not, give --column"
                )
            yield line, cells, names if len(names) == len(cells) or len(names) > 2 else []
        elif cells != names:
            if len(cells) < 2 or " " in row:
                result.note(f"line {line} has no address, and was read as a heading")
            names = cells


def _cells(row: str) -> list[str]:
    separator = max("\t,;|", key=row.count)
    if separator not in row:
        return [word.strip("\"'") for word in row.split()]
    try:
        cells = [
            cell.strip(" '\t\xa0")
            for cell in next(csv.reader([row], delimiter=separator, skipinitialspace=True))
        ]
    except csv.Error as error:
        raise ValueError(str(error)) from None
    return cells


def _json_rows(text: str) -> Iterator[Row]:
    """One value a line, or one list of them."""
    decoder, at, line = json.JSONDecoder(), 0, 1
    space = re.compile(r"\s*")
    while (start := space.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", at, start)
        try:
            value, at = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise refusal(
                getattr(error, "lineno", line), f"not valid JSON: {getattr(error, 'msg', error)}"
            ) from None
        items: list[Any] = value if isinstance(value, list) else [value]
        for item in items:
            if not isinstance(item, dict):
                yield line, [str(item).strip()], []
            elif item.get("type") != "metadata":
                yield line, [str(cell).strip() for cell in item.values()], list(item)
        line += text.count("\n", start, at)


def _entry(cells: list[str], names: list[str], column: str | None) -> tuple[int, str]:
    """The row's address, and the place of its cell."""
    lowered = [name.lower() for name in names]
    if column:
        if not (column.lower() in lowered or (column.isdecimal() and int(column[:9]) > 0)):
            raise ValueError(f"there is no column {quoted(column)}")
        place = lowered.index(column.lower()) if column.lower() in lowered else int(column[:9]) - 1
        return place, cells[place]
    places = [place for place, cell in enumerate(cells) if _LIKE_ADDRESS.fullmatch(cell)]
    if not places:
        raise ValueError(f"{quoted(' '.join(cells))} holds no IP address")
    first = places[0]
    if cells[0] in _NOWHERE and re.fullmatch(r"[\w.-]*[a-z]", "".join(cells[1:2]), re.IGNORECASE):
        raise ValueError("this is a hosts file, which blocks names; a firewall needs their addresses")
    if word := next((cell for cell in cells if cell.lower() in _ALLOWED), None):
        raise ValueError(f"this row says {quoted(word)}; take it out, or give --column to block it too")
    if re.match(r"/|- ?\d", " ".join(cells[first + 1 : first + 3])) and "-" not in cells[first + 2 :]:
        raise ValueError(f"{quoted(' '.join(cells[first:]))} has a space or separator inside an address")
    if len(places) == 1 and (names or sum(bool(_DOTTED.search(cell)) for cell in cells) < 2):
        lengths = [
            n for n, name in enumerate(lowered[: len(cells)]) if _LENGTH.fullmatch(name) and n != first
        ]
        return first, cells[first] + (f"/{cells[lengths[0]].lstrip('/')}" if lengths else "")
    if places == [first, first + 1]:
        low, high, *more = cells[first:]
        if high.startswith("255.") and not low.startswith("255."):
            return first, f"{low}/{high}"
        if (more and _is_prefix(low, high, more[0])) or "".join(lowered[first : first + 1]).startswith(
            "start"
        ):
            return first, f"{low}-{high}"
    raise ValueError("this row holds several addresses; put one on each line, or choose with --column")


def _is_prefix(low: str, high: str, length: str) -> bool:
    (family, first), (_, last) = parse_ip(low), parse_ip(high)
    return length.isdecimal() and last - first + 1 == 2 ** (BITS[family] - int(length[:4]))


def _check(entries: dict[str, int]) -> None:
    listed = list(entries)
    try:
        found = parse_addresses(listed)
    except InputError as error:
        [(cause, path, _)] = error.problems
        raise refusal(entries[listed[int(path[0]) if path else -1]], cause) from None
    for family, parts in found.items():
        if parts[0] == EVERYTHING[family]:
            line = next((n for e, n in entries.items() if e.endswith("/0") or e.lower() == "any"), None)
            raise refusal(line, f"a block list cannot cover every IPv{family} address")
