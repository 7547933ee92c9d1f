"""Reads the log that the supervisor keeps for each process name: `NAME.log`, and the older `NAME.log.1`."""

import contextlib
import heapq
import os
import sys
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

_STAMP_WIDTH = len("2026-01-01T00:00:00.000Z")


def log_paths(directory: Path, name: str) -> tuple[Path, Path]:
    """The older file, and the one that is being written."""
    return directory / f"{name}.log.1", directory / f"{name}.log"


class LogReader:
    """Gives each line of some processes' logs once, in order of time, however often the files rotate."""

    def __init__(self, directory: str, names: Iterable[str]) -> None:
        self._logs = [_ProcessLog(log_paths(Path(directory), name)) for name in names]

    def read(self, last: int = sys.maxsize) -> list[str]:
        """The `last` of the lines since the previous call; at first, of all that are kept. Raises `OSError`."""
        lines = heapq.merge(*(log.read(last) for log in self._logs), key=lambda line: line[:_STAMP_WIDTH])
        return [line.decode(errors="replace") for line in deque(lines, maxlen=last)]

    def close(self) -> None:
        for log in self._logs:
            log.close()


class _ProcessLog:
    def __init__(self, paths: tuple[Path, Path]) -> None:
        self._paths = paths
        # The newest file that has been read. It stays open, so that it can be finished after a rotation.
        self._file: BinaryIO | None = None

    def read(self, last: int) -> list[bytes]:
        with contextlib.ExitStack() as opened:
            files = [opened.enter_context(self._file)] if self._file else []
            # Open the newest first. A rotation between the two then gives one file twice, rather than skips a file.
            newer: list[BinaryIO] = []
            for path in reversed(self._paths):
                with contextlib.suppress(FileNotFoundError):
                    file = opened.enter_context(path.open("rb", buffering=0))
                    if any(os.path.sameopenfile(file.fileno(), known.fileno()) for known in (*files, *newer)):
                        break
                    newer.insert(0, file)
            files += newer
            lines = [line for file in files for line in _whole_lines(file, last)]
            self._file = os.fdopen(os.dup(files[-1].fileno()), "rb", buffering=0) if files else None
        return lines

    def close(self) -> None:
        if self._file:
            self._file.close()


def _whole_lines(file: BinaryIO, last: int) -> list[bytes]:
    """Leaves a line that is still being written for the next call."""
    whole, newline, partial = file.read().rpartition(b"\n")
    file.seek(-len(partial), os.SEEK_CUR)
    return whole.rsplit(b"\n", last)[-last:] if newline and last else []
