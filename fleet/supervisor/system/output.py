"""The fleet's one log: children's output comes in by pipes, and goes out without ever blocking the loop."""

import asyncio
import os
import re
import select
import threading
import time
from collections import deque
from collections.abc import Callable

from msgspec import Struct

from fleet.supervisor.system.log_files import LogFiles, LogFilesState
from ipc.logs import SUPERVISOR, LogEntry, Style, parse_record, printable, render

_MAX_QUEUED_BYTES = 4 * 2**20
_MAX_LINE_BYTES = 2**17
_TAIL_LINES = 20
_TAIL_WIDTH = 400
_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class LogState(Struct):
    files: LogFilesState
    unwritten: bytes  # what standard error has yet to take
    dropped: int


class PipeState(Struct):
    descriptor: int
    partial: bytes  # the start of a line
    tail: list[str]


class BackgroundWriter:
    """Writes from a thread. When no one reads, text beyond a bound is dropped and counted."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._queue = bytearray()
        self._changed = threading.Condition()
        threading.Thread(target=self._run, name="log", daemon=True).start()

    def write(self, text: str) -> bool:
        with self._changed:
            if len(self._queue) > _MAX_QUEUED_BYTES:
                return False
            self._queue += text.encode(errors="backslashreplace")
            self._changed.notify_all()
        return True

    @property
    def unwritten(self) -> bytes:
        with self._changed:
            return bytes(self._queue)

    def flush(self, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._queue, timeout)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                data = bytes(self._queue[: 2**16])
            try:
                written = os.write(self._descriptor, data)
            except BlockingIOError:
                select.select([], [self._descriptor], [])
                continue
            except OSError:  # A closed terminal or a full disk is no reason to stop serving.
                written = len(data)
            with self._changed:
                del self._queue[:written]
                self._changed.notify_all()


class FleetLog:
    """Formats every process's log entries, and writes them to standard error and to that process's own log."""

    def __init__(self, style: Style, files: LogFiles) -> None:
        self.style = style
        self.files = files
        self.on_drop: Callable[[], None] = lambda: None
        self._errors = BackgroundWriter(2)
        self._console = BackgroundWriter(1)
        self._dropped = 0

    def snapshot(self) -> LogState:
        return LogState(self.files.snapshot(), self._errors.unwritten, self._dropped)

    def restore(self, state: LogState) -> None:
        self.files.restore(state.files)
        self._errors.write(state.unwritten.decode(errors="replace"))
        self._dropped = state.dropped

    def write(self, record: LogEntry, process: str = SUPERVISOR) -> None:
        self.keep(record, process, process)
        text = render(record, process, self.style, time.time())
        if self._dropped:
            notice = LogEntry("warning", f"{self._dropped} lines were dropped while nothing read the log")
            text = render(notice, SUPERVISOR, self.style, time.time()) + text
        self._dropped = 0 if self._errors.write(text) else self._dropped + 1
        if self._dropped:
            self.on_drop()

    def keep(self, record: LogEntry, writer: str, process: str) -> None:
        """Adds an entry only to the log of `process`."""
        self.files.append(process, render(record, writer, "text", time.time()))

    def announce(self, text: str) -> None:
        """Prints to standard output, unless the log is JSON or goes to the journal."""
        if self.style == "text":
            self._errors.flush(0.1)
            self._console.write(text)

    def flush(self) -> None:
        """Waits a little for the writers, before the process ends or is replaced."""
        self._errors.flush(2)
        self._console.flush(0.5)
        self.files.flush(2)
        self.files.drop_backlog()

    def close(self) -> None:
        self.flush()
        self.files.release()


class OutputPipe:
    """One child's standard output and error, line by line. With `ours`, a line may hold a `LogEntry`."""

    def __init__(
        self,
        on_record: Callable[[LogEntry], None],
        *,
        ours: bool,
        ignored: re.Pattern[str] | None = None,
        saved: PipeState | None = None,
    ) -> None:
        """Lines that match `ignored` are dropped. Unless it is `saved`, the pipe is new and has a `write_end`."""
        if saved is None:
            read_end, self.write_end = os.pipe()
            saved = PipeState(read_end, b"", [])
        self._descriptor = saved.descriptor
        self._partial = saved.partial
        self._tail = deque(saved.tail, maxlen=_TAIL_LINES)
        self._on_record = on_record
        self._ours = ours
        self._ignored = ignored
        self._loop = asyncio.get_running_loop()
        os.set_blocking(self._descriptor, False)
        self._loop.add_reader(self._descriptor, self._read)

    def snapshot(self) -> PipeState:
        return PipeState(self._descriptor, self._partial, list(self._last_lines()))

    def finish(self) -> tuple[str, ...]:
        """Reads the rest, closes the pipe, and returns the last lines."""
        for _ in range(64):
            if not self._read():
                break
        self._line(self._partial)
        self._loop.remove_reader(self._descriptor)
        os.close(self._descriptor)
        return self._last_lines()

    def _last_lines(self) -> tuple[str, ...]:
        return tuple(printable(line).encode(errors="backslashreplace").decode() for line in self._tail)

    def _read(self) -> bool:
        try:
            data = os.read(self._descriptor, 2**16)
        except BlockingIOError:
            return False
        if not data:
            self._loop.remove_reader(self._descriptor)
            return False
        *lines, self._partial = (self._partial + data).split(b"\n")
        if len(self._partial) > _MAX_LINE_BYTES:
            lines.append(self._partial)
            self._partial = b""
        for line in lines:
            self._line(line)
        return True

    def _line(self, line: bytes) -> None:
        record = parse_record(line) if self._ours else None
        if record is None:
            # Of a progress bar, only the last drawing is kept.
            text = _COLOURS.sub("", line.rstrip().rpartition(b"\r")[2].decode(errors="replace"))
            if not text or (self._ignored and self._ignored.search(text)):
                return
            record = LogEntry("warning" if self._ours else "info", text)
        self._tail += (text[:_TAIL_WIDTH] for text in (record.message, *record.traceback.splitlines()))
        self._on_record(record)
