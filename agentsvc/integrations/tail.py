"""Following a log file as it grows and is rotated."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_READ_BYTES = 1 << 20
_LONGEST_LINE = 1 << 23
_LINGER_SECONDS = 60  # a writer keeps to the renamed file until it is told to reopen


class _File:
    def __init__(self, path: Path, from_start: bool) -> None:
        self._file = path.open("rb", buffering=0)
        self.stat = os.fstat(self._file.fileno())
        self._position = 0 if from_start else self.stat.st_size
        self._last = self._before_position()
        self._part, self._skipping = b"", self._last[-1:] not in (b"", b"\n")
        self.read_at = time.monotonic()

    def lines(self) -> list[bytes] | None:
        """None at the end of the file."""
        if self._before_position() != self._last:  # truncated, though it may have grown again since
            self._position, self._last, self._part, self._skipping = 0, b"", b"", False
        if not (data := os.pread(self._file.fileno(), _READ_BYTES, self._position)):
            return None
        self._position += len(data)
        self._last, self.read_at = (self._last + data)[-1024:], time.monotonic()
        *lines, self._part = (self._part + data).split(b"\n")
        if self._skipping and lines:
            lines, self._skipping = lines[1:], False
        if len(self._part) > _LONGEST_LINE:
            self._part, self._skipping = b"", True
        return lines

    def close(self) -> None:
        self._file.close()

    def _before_position(self) -> bytes:
        count = min(self._position, 1024)
        return os.pread(self._file.fileno(), count, self._position - count)


class Tail:
    """Gives whole lines only. Rotation may rename the file or truncate it."""

    def __init__(self, path: Path, from_start: bool = False) -> None:
        self._path, self._files = path, [_File(path, from_start)]

    def batches(self) -> Iterator[list[bytes]]:
        """All that has been written since the last call."""
        with suppress(FileNotFoundError):
            if not os.path.samestat(self._path.stat(), self._files[-1].stat):
                self._files[-1].read_at = time.monotonic()
                self._files.append(_File(self._path, from_start=True))
        for file in list(self._files):
            while (lines := file.lines()) is not None:
                yield lines
            if file is not self._files[-1] and time.monotonic() > file.read_at + _LINGER_SECONDS:
                file.close()
                self._files.remove(file)

    def close(self) -> None:
        for file in self._files:
            file.close()
