"""Keeps each process's log in `STATE_DIR/logs`. Only a thread touches the disk, so the disk never delays the loop."""

import contextlib
import itertools
import logging
import os
import threading
import time
from collections import Counter, defaultdict, deque
from pathlib import Path

from msgspec import Struct

from fleet.supervisor.system.run_directory import try_lock
from ipc.log_files import log_paths
from ipc.logs import SUPERVISOR, LogEntry, render

FILE_BYTES = 2**20  # A name has two files, and as much again may wait for the disk.
TOTAL_BYTES = 128 * 2**20
_BATCH_SECONDS = 0.05

log = logging.getLogger(__name__)


class LogFilesState(Struct):
    directory: str | None
    lock: int | None
    sizes: dict[str, int]
    lost: dict[str, int]


class _Backlog:
    """One name's entries that have yet to be written. When it is full the oldest go, as the last explain a crash."""

    def __init__(self) -> None:
        self.entries: deque[bytes] = deque()
        self.dropped = 0
        self._size = 0

    def add(self, entry: bytes) -> None:
        self.entries.append(entry)
        self._size += len(entry)
        while self._size > FILE_BYTES:
            self._size -= len(self.entries.popleft())
            self.dropped += 1


class LogFiles:
    """A log for each process name, which outlasts that name's processes and the supervisor."""

    def __init__(self, state_dir: str) -> None:
        self.directory: Path | None = None
        self.problem = ""  # why the last write failed
        self._state_dir = Path(state_dir)
        self._lock: int | None = None  # a descriptor of the directory
        self._sizes: dict[str, int] = {}  # by name, the least recently written first
        self._lost: Counter[str] = Counter()
        self._backlogs: defaultdict[str, _Backlog] = defaultdict(_Backlog)
        self._is_writing = False
        self._changed = threading.Condition()
        threading.Thread(target=self._run, name="log files", daemon=True).start()

    def snapshot(self) -> LogFilesState:
        with self._changed:
            directory = str(self.directory) if self.directory else None
            return LogFilesState(directory, self._lock, dict(self._sizes), dict(self._lost))

    def restore(self, state: LogFilesState) -> None:
        """Call this before the first `append`."""
        self.directory = Path(state.directory) if state.directory else None
        self._lock = state.lock
        self._sizes = state.sizes
        self._lost.update(state.lost)

    @property
    def names(self) -> list[str]:
        """The names that have a log."""
        with self._changed:
            return list(self._sizes)

    def append(self, name: str, text: str) -> None:
        with self._changed:
            self._backlogs[name].add(text.encode(errors="backslashreplace"))
            self._changed.notify_all()

    def flush(self, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not (self._backlogs or self._is_writing), timeout)

    def drop_backlog(self) -> None:
        """Counts the lines that still wait for the disk as lost."""
        with self._changed:
            while self._backlogs:
                name, backlog = self._backlogs.popitem()
                self._lost[name] += backlog.dropped + len(backlog.entries)

    def release(self) -> None:
        """Lets the next fleet have the directory."""
        if self._lock is not None:
            os.close(self._lock)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlogs)
                backlogs = self._backlogs
                self._backlogs = defaultdict(_Backlog)
                self._is_writing = True
            problems = [self._try_to_write(name, backlog) for name, backlog in backlogs.items()]
            problem = next(filter(None, problems), "")
            if problem and not self.problem:
                log.warning("%s", problem)
            # The problem lasts until every name that lost lines has been written again.
            self.problem = problem or (self.problem if self._lost else "")
            with self._changed:
                self._is_writing = False
                self._changed.notify_all()
            time.sleep(_BATCH_SECONDS)

    def _try_to_write(self, name: str, backlog: _Backlog) -> str:
        """Returns what went wrong, or nothing."""
        lost = self._lost.pop(name, 0) + backlog.dropped
        notice = LogEntry("warning", f"{lost} lines of this log were dropped, as the disk was full or too slow")
        head = render(notice, SUPERVISOR, "text", time.time()).encode() if lost else b""
        try:
            directory = self.directory or self._claim_directory()
            self._write(directory, name, head + b"".join(backlog.entries))
            self._remove_oldest(directory)
        except OSError as error:
            self._lost[name] = lost + len(backlog.entries)
            return f"the processes' logs cannot be written in {self._state_dir}: {error.strerror or error}"
        return ""

    def _claim_directory(self) -> Path:
        """Locks the first free one of `logs`, `logs.1` and so on, since fleets can share a state directory."""
        self._state_dir.mkdir(0o700, parents=True, exist_ok=True)
        for index in itertools.count():
            directory = self._state_dir / (f"logs.{index}" if index else "logs")
            directory.mkdir(0o700, exist_ok=True)
            descriptor = os.open(directory, os.O_RDONLY)
            if try_lock(descriptor):
                self._lock = descriptor
                break
            os.close(descriptor)
        self.directory = directory
        for path in sorted(directory.glob("*.log"), key=os.path.getmtime):
            self._record_size(directory, path.stem)
        return directory

    def _write(self, directory: Path, name: str, data: bytes) -> None:
        older, current = log_paths(directory, name)
        directory.mkdir(0o700, exist_ok=True)  # An operator may have deleted it to free the disk.
        size = _size(current)
        if size and size + len(data) > FILE_BYTES:
            current.replace(older)
            size = 0
        try:
            with open(os.open(current, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "ab") as file:
                file.write(data)
        except OSError:
            with contextlib.suppress(OSError):
                os.truncate(current, size)  # Leave no half line.
            raise
        self._record_size(directory, name)

    def _record_size(self, directory: Path, name: str) -> None:
        size = sum(map(_size, log_paths(directory, name)))
        with self._changed:
            self._sizes.pop(name, None)
            self._sizes[name] = size

    def _remove_oldest(self, directory: Path) -> None:
        while sum(self._sizes.values()) > TOTAL_BYTES:
            name = next(iter(self._sizes))
            for path in log_paths(directory, name):
                path.unlink(missing_ok=True)
            with self._changed:
                del self._sizes[name]


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
