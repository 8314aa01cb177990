"""Passing the lines of Suricata's EVE log on to the service."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from agentsvc.client.shapes import Outcome

Send = Callable[[bytes], list[Outcome]]

_PIECE_BYTES = 1 << 20
_SOUND = b'{"event_type":"stats"}'  # with it, lines that are all torn are not a bad request


def forward(send: Send, path: Path, lines: Sequence[bytes], before: int | None = None) -> list[Outcome]:
    """Other events stay here. What is no event at all goes too, so that following the wrong file shows.

    `before` is how many lines the file has before these, if that is known.
    """
    kept = [b"" if b'"event_type"' in line and b'"alert"' not in line else line.strip() for line in lines]
    outcomes = send(b"\n".join([*kept, _SOUND])) if any(kept) else []
    for outcome in outcomes:
        if found := re.fullmatch(r"line (\d+)(: .*)", outcome["cause"] or ""):
            place = "a new line" if before is None else f"line {before + int(found[1])}"
            outcome["cause"] = f"{path}, {place}{found[2]}"
    return [outcome for outcome in outcomes if outcome["cause"] != "not an alert"]


def forward_whole(send: Send, path: Path) -> list[Outcome]:
    """In pieces, since a log can be far larger than a request."""
    outcomes, before = list[Outcome](), 0
    with path.open("rb") as file:
        while lines := file.readlines(_PIECE_BYTES):
            outcomes += forward(send, path, lines, before)
            before += len(lines)
    return outcomes
