"""One case of a comparison: its inputs, and taking turns at measuring."""

import gc
import random
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

Samples = dict[str, list[float]]
Contender = Callable[[int], Mapping[str, float]]  # from the number of a round to what it measured, by name

_TINY = 30
_FIRST, _SPACE = 240 << 24, (1 << 28) - (1 << 20)  # reserved addresses, which match no traffic
_LENGTHS = {32: 800, **dict.fromkeys(range(25, 32), 14), 24: 90, **dict.fromkeys(range(20, 24), 3)}


@dataclass(frozen=True)
class Trial:
    platform: str
    shape: str  # hosts, or mixed: four in five are hosts, and the rest /20 to /31
    folder: Path  # on a real disk, since the service syncs to it
    tiny: bool = False
    patience: float = 1

    def size(self, full: int) -> int:
        return min(full, _TINY) if self.tiny else full

    def addresses(self, count: int, seed: int = 0) -> list[str]:
        """Seeded, in no order, and never adjacent, so that none can be merged."""
        dice, found, at = random.Random(seed), [], _FIRST
        lengths = dice.choices([*_LENGTHS], [*_LENGTHS.values()], k=count)
        widest_gap = _SPACE // count
        for length in lengths if self.shape == "mixed" else [32] * count:
            size = 1 << 32 - length
            at = (at + int(dice.random() * widest_gap) + size) // size * size
            found.append(socket.inet_ntoa(at.to_bytes(4)) + f"/{length}" * (length < 32))
            at += size
        dice.shuffle(found)
        return found

    def crowd(self, count: int, spare: int) -> tuple[list[str], Iterator[str]]:
        """Addresses to have in place, and others that are not among them."""
        drawn = self.addresses(self.size(count) + spare)
        return drawn[spare:], iter(drawn[:spare])

    def alternate(self, *contenders: Contender, rounds: int, seconds: float) -> Samples:
        """Each round is begun by another contender. Each has about `seconds`, so a slow one sits some out."""
        samples: Samples = defaultdict(list)
        spent, rounds = [0.0] * len(contenders), 1 if self.tiny else rounds
        gc.freeze()  # so that no round pays for a walk through our inputs
        for number in range(rounds):
            for turn in range(number, number + len(contenders)):
                if spent[index := turn % len(contenders)] <= seconds * self.patience * number / rounds:
                    started = time.perf_counter()
                    for name, value in contenders[index](number).items():
                        samples[name].append(value)
                    spent[index] += time.perf_counter() - started
        gc.unfreeze()
        return samples


def timed(work: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def expect(holds: object, otherwise: str) -> None:
    """A time counts only if the work was done."""
    if not holds:
        raise RuntimeError(otherwise)
