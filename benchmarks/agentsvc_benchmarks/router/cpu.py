"""The CPU time that this process really uses, averaged as `show processes cpu` reports it."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

_SPANS = (1, 12, 60)  # five seconds, one minute and five minutes, in intervals


class CpuMeter:
    def __init__(self) -> None:
        self._samples = deque([(time.monotonic(), time.process_time())], maxlen=_SPANS[-1] + 1)

    async def run(self, interval: Callable[[], float]) -> None:
        while True:
            await asyncio.sleep(interval())
            self._samples.append((time.monotonic(), time.process_time()))

    def report(self) -> str:
        short, minute, long = shares = [self._percent(span) for span in _SPANS]
        used = self._samples[-1][1] * 1000
        columns = " ".join(f"{share:5.2f}%" for share in shares)
        return (
            f"CPU utilization for five seconds: {short:.0f}%/0%;"
            f" one minute: {minute:.0f}%; five minutes: {long:.0f}%\n"
            " PID Runtime(ms)     Invoked      uSecs   5Sec   1Min   5Min TTY Process\n"
            f"   1 {used:11.0f} {1:11} {used * 1000:10.0f} {columns}   0 Emulator\n"
        )

    def _percent(self, span: int) -> float:
        (start, before), (end, after) = (
            self._samples[max(0, len(self._samples) - 1 - span)],
            self._samples[-1],
        )
        return min(100, 100 * (after - before) / (end - start)) if end > start else 0
