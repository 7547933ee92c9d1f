"""Tells a process that hangs from one that is only slow.

Silence is weighed by what the process could have done meanwhile. Time in which it waited for a core does not
count, so a loaded machine kills no one, while a stuck loop runs up CPU time and a deadlock runs up wall time.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

_DISK_WEIGHT = 0.1
_WORKING_SHARE = 0.05


class ProcStat(NamedTuple):
    state: Literal["runnable", "sleeping", "disk", "stopped"]
    cpu_seconds: float


@dataclass
class HangDetector:
    """Since a process last gave a sign of life."""

    since: float
    weighted_seconds: float = 0
    stopped: float = 0
    _last: tuple[float, ProcStat] | None = None

    def observe(self, stat: ProcStat, now: float, work_weight: float = 1) -> None:
        """`work_weight` below 1 is for a process whose honest work comes in long steps."""
        then, before = self._last or (self.since, None)
        self._last = now, stat
        elapsed = now - then
        used = min(elapsed, stat.cpu_seconds - before.cpu_seconds) if before else 0
        self.stopped = self.stopped + elapsed if stat.state == "stopped" else 0
        if stat.state == "runnable" or used > elapsed * _WORKING_SHARE:
            self.weighted_seconds += used * work_weight
        else:
            self.weighted_seconds += elapsed * (_DISK_WEIGHT if stat.state == "disk" else 1)
