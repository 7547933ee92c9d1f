"""Whether an engine's processes compute, wait or are stopped. It can be known only on the engine's own machine."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Mapping

import psutil

from ipc.addresses import Endpoint, is_loopback
from ipc.workers import Activity, WorkerSpec

_WINDOW_SECONDS = 0.5
# A search for listeners reads every open file of the machine. So one serves all ports, and they are spaced out.
_SEARCH_TIME_SHARE = 0.01
_MAX_SEARCH_PAUSE_SECONDS = 10.0
_COMPUTING_SHARE = 0.05  # of one core. It is low, because a loaded machine gives each process only a part.


def is_observable(spec: WorkerSpec) -> bool:
    return spec.supervised or is_loopback(Endpoint.of(spec.url).host)


class ActivityMonitor:
    """Samples the engines that this node supervises, and upstreams on loopback. Other nodes report theirs."""

    def __init__(self) -> None:
        self.pids: Mapping[str, int] = {}  # of this node's engines, by worker id
        self.reported: Mapping[str, Activity] = {}  # by worker id
        self._listeners: dict[int, psutil.Process] = {}  # by port
        self._search_lock = threading.Lock()
        self._next_search_at = 0.0

    async def sample(self, spec: WorkerSpec) -> Activity | None:
        """None while the engine's node has yet to report."""
        if spec.supervised and spec.id not in self.pids:
            return self.reported.get(spec.id)
        try:
            # Reading `/proc` takes milliseconds, so it runs on a thread while selections go on.
            processes = await asyncio.to_thread(self._processes, spec)
        except psutil.Error:
            return "unknown"
        started = time.monotonic()
        before, _ = await asyncio.to_thread(_read, processes)
        await asyncio.sleep(_WINDOW_SECONDS if processes else 0)
        after, stopped = await asyncio.to_thread(_read, processes)
        if not after:
            return "unknown"
        if stopped:
            return "stopped"
        used = sum(after[pid] - before[pid] for pid in after.keys() & before.keys())
        return "computing" if used >= _COMPUTING_SHARE * (time.monotonic() - started) else "idle"

    def _processes(self, spec: WorkerSpec) -> list[psutil.Process]:
        pid = self.pids.get(spec.id)
        root = psutil.Process(pid) if pid else self._listener(Endpoint.of(spec.url).port)
        processes = [root, *root.children(recursive=True)] if root else []
        # A server that started Fleet has Fleet among its descendants, so their CPU time says nothing about it.
        return [] if psutil.Process() in processes else processes

    def _listener(self, port: int) -> psutil.Process | None:
        """The process that listens on the port, if we may see it."""
        with self._search_lock:
            known = self._listeners.get(port)
            if known and known.is_running():
                return known
            if time.monotonic() < self._next_search_at:
                return None
            started = time.thread_time()
            self._listeners = _find_listeners()
            pause = (time.thread_time() - started) / _SEARCH_TIME_SHARE
            self._next_search_at = time.monotonic() + min(pause, _MAX_SEARCH_PAUSE_SECONDS)
            return self._listeners.get(port)


def _find_listeners() -> dict[int, psutil.Process]:
    listeners = {}
    for connection in psutil.net_connections("tcp"):
        if connection.status == psutil.CONN_LISTEN and connection.pid and connection.laddr:
            with contextlib.suppress(psutil.NoSuchProcess):
                listeners[connection.laddr.port] = psutil.Process(connection.pid)
    return listeners


def _read(processes: list[psutil.Process]) -> tuple[dict[int, float], bool]:
    """The CPU seconds of each live process, and whether any is stopped by a signal."""
    cpu_seconds = {}
    stopped = False
    for process in processes:
        with contextlib.suppress(psutil.Error), process.oneshot():
            times = process.cpu_times()
            cpu_seconds[process.pid] = times.user + times.system
            stopped |= process.status() == psutil.STATUS_STOPPED
    return cpu_seconds, stopped
