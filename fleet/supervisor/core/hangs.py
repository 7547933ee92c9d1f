"""Tells a process that hangs from one that is only slow.

While a process sends no heartbeat, its CPU time counts if it is computing, and wall time counts if it is asleep.
So a stuck loop and a deadlock are both found, but a process that only waits for a core on a busy machine is not killed.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

_DISK_WEIGHT = 0.1
_WORKING_SHARE = 0.05


class ProcStat(NamedTuple):
    """A process's scheduler state and total CPU time, from `/proc`."""

    state: Literal["runnable", "sleeping", "disk", "stopped"]
    cpu_seconds: float


@dataclass
class HangDetector:
    """Adds up the time since a process's last heartbeat. Each heartbeat starts a new detector."""

    since: float
    weighted_seconds: float = 0
    stopped: float = 0  # seconds for which a signal has stopped the process
    _last: tuple[float, ProcStat] | None = None

    def observe(self, stat: ProcStat, now: float, work_weight: float = 1) -> None:
        """`work_weight` scales CPU time. It is below 1 for a process whose normal work comes in long steps."""
        then, before = self._last or (self.since, None)
        self._last = now, stat
        elapsed = now - then
        used = min(elapsed, stat.cpu_seconds - before.cpu_seconds) if before else 0
        self.stopped = self.stopped + elapsed if stat.state == "stopped" else 0
        if stat.state == "runnable" or used > elapsed * _WORKING_SHARE:
            self.weighted_seconds += used * work_weight
        else:
            self.weighted_seconds += elapsed * (_DISK_WEIGHT if stat.state == "disk" else 1)
