"""A child's standard output and error, which never block: the supervisor that reads them may be frozen or slow."""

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
        """`on_drop` gets a number of lines."""
        os.set_blocking(descriptor, False)
        self._descriptor = descriptor
        self._on_drop = on_drop
        self._backlog = bytearray()
        self._is_dropping = False
        self._dropped = 0
        self._changed = threading.Condition()
        # A fork must not inherit the lock from another thread, which would never release it there.
        release = self._changed.release
        os.register_at_fork(before=self._changed.acquire, after_in_parent=release, after_in_child=release)
        threading.Thread(target=self._write_backlog, name="output", daemon=True).start()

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
        return len(content)

    def wait_until_written(self, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._backlog, timeout)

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


def stop_output_from_blocking(counters: Counters, role: str) -> None:
    """Descriptors 1 and 2 are one pipe. Native code that writes to it directly gets EAGAIN when it is full."""
    index = counters.index(metrics.DROPPED_LOG_LINES, role)

    def count(lines: int) -> None:
        counters.values[index] += lines

    writer = NonBlockingWriter(sys.stderr.fileno(), count)
    sys.stdout = sys.stderr = io.TextIOWrapper(writer, "utf-8", "backslashreplace", line_buffering=True)
    atexit.register(writer.wait_until_written, _EXIT_SECONDS)
