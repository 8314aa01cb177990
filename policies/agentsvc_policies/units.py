"""Durations and bit rates as people write them."""

import re

from agentsvc_policies.errors import quoted

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_BITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9}
_NUMBER = r"\s*(\d{1,15}(?:\.\d{1,20})?)\s*"
MAX_SECONDS = 3650 * 86400


def parse_seconds(value: str | float) -> float:
    found = re.fullmatch(_NUMBER + r"([smhd]?)\s*", str(value).lower())
    seconds = float(found[1]) * _SECONDS[found[2]] if found else 0
    if str(value).rstrip().endswith("M"):
        raise ValueError(f"{quoted(str(value))} could mean minutes or months; write it like 15m or 30d")
    if not 0 < seconds <= MAX_SECONDS:
        raise ValueError(f"{quoted(str(value))} is not a duration like 90s, 15m, 4h or 30d, up to 3650d")
    return seconds


def parse_bit_rate(value: str) -> int:
    """Bits a second. `10MBps` and `10MB/s` usually mean bytes, so they are refused."""
    found = re.fullmatch(_NUMBER + r"([kmg]?)(bps|bit/s|bit|)\s*", value.lower())
    if not found or "Bps" in value or not (found[2] or found[3]):
        raise ValueError(f"{quoted(value)} is not a rate in bits a second, like 500kbps, 10Mbps or 1Gbps")
    return round(float(found[1]) * _BITS[found[2]])
