"""One picture of every target: how far each case is from it."""

import math
from collections import defaultdict
from collections.abc import Iterable
from html import escape

from peers.figures import Case

_LEFT, _WIDTH, _TOP, _ROW = 560, 400, 64, 20
_TICKS = (1 / 16, 1 / 4, 1, 4, 16)
_COLOURS = {"linux_nftables": "#0072b2", "linux_iptables": "#d55e00", "cisco_ios": "#009e73"}
_NAMES = {"linux_nftables": "nftables", "linux_iptables": "iptables", "cisco_ios": "IOS, emulated"}


def svg(cases: Iterable[Case]) -> str:
    rows: defaultdict[str, list[tuple[Case, float]]] = defaultdict(list)
    for case in cases:
        for each in case.figures:
            if each.margin is not None:
                against = f": {each.goal} {each.against}" if each.against != "the limit" else ""
                rows[each.work + against.replace(">=", "≥").replace("<=", "≤")].append((case, each.margin))
    bottom = _TOP + _ROW * len(rows)
    parts = [
        '<rect width="100%" height="100%" fill="white"/>',
        f'<rect x="{_LEFT}" y="{_TOP}" width="{_WIDTH / 2}" height="{bottom - _TOP}" fill="#fbeaea"/>',
        _text(_x(1) - 8, _TOP - 8, "target missed", "end"),
        _text(_x(1) + 8, _TOP - 8, "target met", "start"),
        _text(_LEFT - 20, 24, "Filled: hosts. Hollow: mixed prefix lengths.", "end"),
    ]
    for place, (platform, colour) in enumerate(_COLOURS.items()):
        parts += (
            _dot(_LEFT + 110 * place, 20, colour),
            _text(_LEFT + 110 * place + 10, 24, _NAMES[platform], "start"),
        )
    for tick in _TICKS:
        parts.append(f'<path d="M{_x(tick)} {_TOP}V{bottom}" stroke="{"#333" if tick == 1 else "#ddd"}"/>')
        label = "target" if tick == 1 else f"{max(tick, 1 / tick):g}x {'better' if tick > 1 else 'worse'}"
        parts.append(_text(_x(tick), bottom + 16, label, "middle"))
    for place, (label, dots) in enumerate(rows.items()):
        y = _TOP + _ROW * place + _ROW / 2
        parts += _text(_LEFT - 12, y + 4, label, "end"), f'<path d="M{_LEFT} {y}h{_WIDTH}" stroke="#eee"/>'
        parts += (_dot(_x(margin), y, _COLOURS[c.platform], c.shape == "mixed") for c, margin in dots)
    size = f'viewBox="0 0 {_LEFT + _WIDTH + 40} {bottom + 28}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, "<title>agentsvc against its speed targets</title>", *parts, "</svg>", ""])


def _x(margin: float) -> float:
    """On a logarithmic scale; what lies beyond it stands at its end."""
    share = math.log(min(max(margin, _TICKS[0]), _TICKS[-1]) / _TICKS[0], _TICKS[-1] / _TICKS[0])
    return round(_LEFT + _WIDTH * share, 1)


def _text(x: float, y: float, words: str, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def _dot(x: float, y: float, colour: str, hollow: bool = False) -> str:
    fill = "none" if hollow else colour
    return f'<circle cx="{x}" cy="{y}" r="4" fill="{fill}" stroke="{colour}" stroke-width="1.5"/>'
