"""A frontend's memory, with that of the processes that it forks, as the kernel reports it."""

import contextlib
import re
import resource
import threading
import time
from collections.abc import Iterator
from pathlib import Path

_SAMPLE_SECONDS = 0.005
_SETTLE_SECONDS = 6


def _read_bytes(pid: int | str, file: str, name: str) -> int:
    """0 for a process that has ended."""
    with contextlib.suppress(OSError):
        if found := re.search(rf"^{name}:\s+(\d+) kB", Path(f"/proc/{pid}/{file}").read_text(), re.MULTILINE):
            return int(found[1]) * 1024
    return 0


class Meter:
    def __init__(self, pid: int) -> None:
        self.idle = _read_bytes(pid, "status", "VmRSS")
        self.peak = 0  # over idle, in the latest `watching`
        self._pid = pid

    def cap(self, room: int) -> None:
        """Makes the kernel refuse the frontend's allocations beyond this much more than it has now."""
        limit = _read_bytes(self._pid, "status", "VmData") + room
        resource.prlimit(self._pid, resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))

    @contextlib.contextmanager
    def watching(self, *, with_forks: bool) -> Iterator[None]:
        """The frontend's own peak is exact. Forked processes are sampled, which slows the frontend a little."""
        Path(f"/proc/{self._pid}/clear_refs").write_text("5")  # Resets the kernel's high-water mark.
        self.peak = 0
        is_over = threading.Event()
        sampler = threading.Thread(target=self._sample, args=(is_over,))
        if with_forks:
            sampler.start()
        try:
            yield
        finally:
            is_over.set()
            if with_forks:
                sampler.join()
        self.peak = max(self.peak, _read_bytes(self._pid, "status", "VmHWM") - self.idle)

    def settle(self, target: int) -> int:
        """Waits a few seconds at most for the memory over idle to fall to `target`, and returns it."""
        deadline = time.monotonic() + _SETTLE_SECONDS
        while (excess := self._over_idle()) > target and time.monotonic() < deadline:
            time.sleep(0.02)
        return excess

    def _sample(self, is_over: threading.Event) -> None:
        while not is_over.wait(_SAMPLE_SECONDS):
            self.peak = max(self.peak, self._over_idle())

    def _over_idle(self) -> int:
        """A page that a forked process shares with the frontend counts once."""
        forks: list[str] = []
        with contextlib.suppress(OSError):
            forks = Path(f"/proc/{self._pid}/task/{self._pid}/children").read_text().split()
        before = _read_bytes(self._pid, "status", "VmRSS")
        forked = sum(_read_bytes(fork, "smaps_rollup", "Private_Dirty") for fork in forks)
        # Pages that the frontend frees between two readings pass to the fork, and must not count twice.
        return min(before, _read_bytes(self._pid, "status", "VmRSS")) + forked - self.idle
