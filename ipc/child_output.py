"""A child's standard output and error. Once it is ready they never block, as the supervisor may be frozen or slow."""

import atexit
import io
import os
import select
import sys
import threading
from collections.abc import Callable
from typing import Any

from ipc import metrics
from ipc.counters import Counters
from ipc.logs import LogEntry, encode_record

MAX_BACKLOG_BYTES = 2**20
_EXIT_SECONDS = 1.0


class NonBlockingWriter(io.RawIOBase):
    """Writes at once what a pipe takes, and leaves the rest to a thread.

    Once that backlog is full, all lines are dropped until it has been written, and a notice then marks the gap.
    """

    def __init__(self, descriptor: int, on_drop: Callable[[int], None]) -> None:
        """`on_drop` gets a number of lines. A write still blocks for as long as the descriptor is set to."""
        self._descriptor = descriptor
        self._on_drop = on_drop
        self._reset()
        self._start_thread()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        """A fork has no thread, must leave the backlog to its parent, and may have inherited the lock while held."""
        self._backlog = bytearray()
        self._is_dropping = False
        self._dropped = 0
        self._changed = threading.Condition()
        self._has_thread = False

    def _start_thread(self) -> None:
        threading.Thread(target=self._write_backlog, name="output", daemon=True).start()
        self._has_thread = True

    def fileno(self) -> int:
        return self._descriptor

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        content = bytes(data)
        with self._changed:
            if self._is_dropping or len(self._backlog) > MAX_BACKLOG_BYTES:
                lines = content.count(b"\n")
                self._is_dropping = True
                self._dropped += lines
                self._on_drop(lines)
            elif rest := content if self._backlog else content[self._try_write(content) :]:
                self._backlog += rest
                self._changed.notify_all()
                if not self._has_thread:
                    self._start_thread()
        return len(content)

    def finish(self, timeout: float) -> None:
        """Waits for the backlog to be written, and drops what is left of it after `timeout`."""
        with self._changed:
            self._changed.wait_for(lambda: not self._backlog, timeout)
            self._on_drop(self._backlog.count(b"\n"))
            self._backlog.clear()

    def _try_write(self, content: bytes | bytearray) -> int:
        try:
            return os.write(self._descriptor, content)
        except BlockingIOError:
            return 0
        except OSError:  # Nothing will ever read it.
            return len(content)

    def _write_backlog(self) -> None:
        pipe = select.poll()
        pipe.register(self._descriptor, select.POLLOUT)
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog)
            pipe.poll()
            with self._changed:
                del self._backlog[: self._try_write(self._backlog)]
                if self._is_dropping and not self._backlog:
                    notice = f"{self._dropped} lines were dropped while the supervisor did not read them"
                    self._backlog += b"\n" + encode_record(LogEntry("warning", notice))
                    self._is_dropping = False
                    self._dropped = 0
                self._changed.notify_all()


_writer: NonBlockingWriter | None = None  # this process's


def take_over_output(counters: Counters, role: str) -> None:
    """Descriptors 1 and 2 are one pipe."""
    global _writer
    index = counters.index(metrics.DROPPED_LOG_LINES, role)

    def count(lines: int) -> None:
        counters.values[index] += lines

    _writer = NonBlockingWriter(sys.stderr.fileno(), count)
    sys.stdout = sys.stderr = io.TextIOWrapper(_writer, "utf-8", "backslashreplace", line_buffering=True)
    atexit.register(finish_output)


def stop_output_from_blocking() -> None:
    """From now on native code and subprocesses, which write to the pipe directly, get EAGAIN when it is full.

    Call it only once requests can come, since EAGAIN would fail a compiler that an engine runs as it loads.
    """
    if _writer:
        os.set_blocking(_writer.fileno(), False)


def finish_output() -> None:
    """Call it before `os._exit`, or the last lines may be lost, and they tell the cause."""
    sys.stdout.flush()
    if _writer:
        _writer.finish(_EXIT_SECONDS)
