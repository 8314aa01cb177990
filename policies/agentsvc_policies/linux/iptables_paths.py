"""Telling delivered, forwarded and originated packets apart, in a chain that every hook shares.

iptables has no match for the hook, nor for the lack of an interface. So a hook writes the path into two bits
of the packet's mark, and puts back what was there once the rules have been passed.
"""

from agentsvc_policies.model import Path

HELPER = "path"
_SHIFT = 16  # inside the mark of a rejected packet, which leaves the rules without coming back
_CODES: dict[Path, int] = {"forwarded": 0, "delivered": 1, "originated": 2}


def match(paths: tuple[Path, ...] | None) -> str:
    if not paths:
        return ""
    if len(paths) == 1:
        return f"-m mark --mark {_bits(_CODES[paths[0]])}"
    [other] = _CODES.keys() - paths
    return f"-m mark ! --mark {_bits(_CODES[other])}"


def entry(path: Path, prefix: str) -> list[str]:
    """What a hook does before it jumps to the rules, for packets whose bits are not right already."""
    return [f"-m mark --mark {_bits(_CODES[path] ^ flip)} -g {prefix}{HELPER}{flip}" for flip in (1, 2, 3)]


def chains(rules: str) -> dict[str, list[str]]:
    flips = {flip: f"-j MARK --set-xmark {flip << _SHIFT:#x}/0x0" for flip in (1, 2, 3)}
    return {f"{HELPER}{flip}": [step, f"-j {rules}", step] for flip, step in flips.items()}


def _bits(code: int) -> str:
    return f"{code << _SHIFT:#x}/{3 << _SHIFT:#x}"
