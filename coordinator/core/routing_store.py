"""Keeps a snapshot of the router in the run directory, so that a new coordinator knows the workers' caches at once.

The file is a checksum, then a `_Header` and the snapshot's records as frames of `ipc.wire`. It is written again and
again while requests arrive, because a coordinator that is killed has no chance to write it at its end.
"""

import asyncio
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct
from xxhash import xxh3_64_digest

from coordinator.routing.router import Router
from coordinator.routing.snapshot import Record
from ipc.rundir import ROUTING_FILE, RunDir
from ipc.state_file import StateFileError, write_atomically
from ipc.wire import FrameReader, WireError, frame

_VERSION = 1
_CHECKSUM_BYTES = 8
_READ_BYTES = 2**18
# The pause between saves grows with the index, so that saving takes about this share of the time.
_TIME_SHARE = 0.01
_MIN_PAUSE_SECONDS = 1.0
_MAX_PAUSE_SECONDS = 15.0
# In a longer gap between coordinators, an engine that no supervisor reports on may have restarted unseen.
_MAX_AGE_SECONDS = 30.0

log = logging.getLogger(__name__)


class _Header(Struct):
    version: int
    # These two name one run of one fleet. Workers' incarnations mean nothing in another.
    run_dir: str
    supervisor_pid: int


class RoutingStore:
    """Restores the router once, and then saves it until `close`."""

    def __init__(self, router: Router, run_dir: RunDir) -> None:
        self._router = router
        self._path = run_dir.path / ROUTING_FILE
        self._header = frame(_Header(_VERSION, str(run_dir.path), os.getppid()))
        self._saved_selections: int | None = None  # the router's count when the file was written
        self._has_warned = False

    def start(self) -> None:
        """Call it once the router has its workers."""
        self.restore()
        self._task = asyncio.create_task(self._save_forever())

    def close(self) -> None:
        self._task.cancel()

    def restore(self) -> None:
        try:
            self._router.restore(_records(self._read()))
        except FileNotFoundError:
            pass
        except (OSError, StateFileError, WireError) as error:
            log.warning("%s is ignored, so routing learns the workers' caches afresh: %s", self._path, error)

    async def save(self) -> float:
        """Returns the seconds for which it used the event loop. Raises `OSError`."""
        selections = self._router.selections
        if selections == self._saved_selections:
            await asyncio.to_thread(os.utime, self._path)  # The file's time shows that it is still current.
            return 0.0
        frames = [self._header]
        seconds = 0.0
        started = time.thread_time()
        for record in self._router.snapshot():
            frames.append(frame(record))
            seconds += time.thread_time() - started
            await asyncio.sleep(0)  # Selections go on between records.
            started = time.thread_time()
        await asyncio.to_thread(_write, self._path, frames)
        self._saved_selections = selections
        return seconds

    async def _save_forever(self) -> None:
        pause = _MIN_PAUSE_SECONDS
        while True:
            await asyncio.sleep(pause)
            try:
                pause = min(max(await self.save() / _TIME_SHARE, _MIN_PAUSE_SECONDS), _MAX_PAUSE_SECONDS)
            except OSError as error:
                pause = min(2 * pause, _MAX_PAUSE_SECONDS)  # A save that fails costs as much as one that succeeds.
                # A file that has only vanished is written again in the next round.
                if self._saved_selections is None and not self._has_warned:
                    self._has_warned = True
                    log.warning("cannot save the prefix index, so the next coordinator will start cold: %s", error)
                self._saved_selections = None

    def _read(self) -> memoryview:
        """The frames of the records. Raises `OSError` or `StateFileError`."""
        age = time.time() - self._path.stat().st_mtime
        content = memoryview(self._path.read_bytes())
        frames = content[_CHECKSUM_BYTES:]
        if xxh3_64_digest(frames) != content[:_CHECKSUM_BYTES]:
            raise StateFileError("it is damaged")
        if frames[: len(self._header)] != self._header:
            raise StateFileError("it is from another fleet, or in another release's format")
        if age > _MAX_AGE_SECONDS:
            raise StateFileError(f"it is {age:.0f} s old, and engines may have restarted since")
        return frames[len(self._header) :]


def _records(frames: memoryview) -> Iterator[Record]:
    """Decodes a few at a time, to keep the peak of memory low."""
    reader = FrameReader[Record](Record)
    for start in range(0, len(frames), _READ_BYTES):
        yield from reader.feed(bytes(frames[start : start + _READ_BYTES]))


def _write(path: Path, frames: list[bytes]) -> None:
    content = b"".join(frames)
    write_atomically(path, b"".join((xxh3_64_digest(content), content)))
