"""CPU time and memory of the fleet's processes, from `/proc`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import psutil

from ipc import shortage
from ipc.child import ProcessInfo


class ResourceUsage(NamedTuple):
    cpu_seconds: float
    memory_bytes: int


def measure(pid: int, children: Mapping[int, list[int]]) -> ResourceUsage | None:
    """With the descendants that `children` lists, by parent. None when the process has gone."""
    try:
        usage = _usage(psutil.Process(pid))
    except psutil.Error:
        return None
    for child in children.get(pid, ()):
        if more := measure(child, children):
            usage = ResourceUsage(usage.cpu_seconds + more.cpu_seconds, usage.memory_bytes + more.memory_bytes)
    return usage


def measure_all(processes: Sequence[ProcessInfo]) -> list[ResourceUsage | None]:
    """An engine's figures include its descendants, since they do its work."""
    try:
        children = _children_by_parent() if any(process.role == "engine" for process in processes) else {}
        return [measure(one.pid, children if one.role == "engine" else {}) if one.pid else None for one in processes]
    except OSError as error:
        shortage.report(shortage.shown_by(error))
        return [None] * len(processes)


def _children_by_parent() -> dict[int, list[int]]:
    """One pass over the machine's processes, where `Process.children` would make one for each engine."""
    children: dict[int, list[int]] = {}
    for process in psutil.process_iter(["ppid"]):
        children.setdefault(process.info["ppid"], []).append(process.pid)
    return children


def _usage(process: psutil.Process) -> ResourceUsage:
    times = process.cpu_times()
    return ResourceUsage(sum(times[:4]), process.memory_info().rss)  # with the time of children that have ended
