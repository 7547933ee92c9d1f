"""CPU time and memory of the fleet's processes, from `/proc`."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import psutil

from ipc.child import ProcessInfo


class ResourceUsage(NamedTuple):
    cpu_seconds: float
    memory_bytes: int


def measure(pid: int, with_descendants: bool = False) -> ResourceUsage | None:
    """None when the process has gone."""
    try:
        root = psutil.Process(pid)
        usage = _usage(root)
        for descendant in root.children(recursive=True) if with_descendants else ():
            with contextlib.suppress(psutil.Error):
                cpu_seconds, memory_bytes = _usage(descendant)
                usage = ResourceUsage(usage.cpu_seconds + cpu_seconds, usage.memory_bytes + memory_bytes)
    except psutil.Error:
        return None
    return usage


def measure_all(processes: Sequence[ProcessInfo]) -> list[ResourceUsage | None]:
    """An engine's figures include its descendants, since they do its work."""
    return [measure(process.pid, process.role == "engine") if process.pid else None for process in processes]


def _usage(process: psutil.Process) -> ResourceUsage:
    times = process.cpu_times()
    return ResourceUsage(sum(times[:4]), process.memory_info().rss)  # with the time of children that have ended
