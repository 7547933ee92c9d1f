"""Makes the run directory and its sockets again if they vanish, as when something cleans `/tmp`.

The supervisor makes the directory, the lock and its own sockets, and puts back the coordinator's files. A child binds
its sockets as it starts, so one that has lost any is replaced.
"""

import asyncio
import contextlib
import logging
import os
from collections.abc import Callable

from fleet.supervisor.core.reconcile import Reconciler
from fleet.supervisor.core.slots import Phase, Process
from fleet.supervisor.errors import StartError
from fleet.supervisor.system import shortage
from fleet.supervisor.system.run_directory import RunDirectory
from ipc.rundir import COORDINATOR_FILES, COORDINATOR_SOCKET, TOPOLOGY_FILE

_CHECK_SECONDS = 0.25
_REMOVAL_SECONDS = 0.1  # for a removal to finish, which would fail on finding new files
_MAX_COPY_BYTES = 2**20  # A larger file is a cache, which the coordinator can do without.
# An outdated topology could bring back a removed worker or a revoked key, and each coordinator writes its own.
_KEPT_FILES = tuple(name for name in COORDINATOR_FILES if name != TOPOLOGY_FILE)

log = logging.getLogger(__name__)


class RunDirWatcher:
    def __init__(self, run_dir: RunDirectory, core: Reconciler, on_repair: Callable[[list[Process]], None]) -> None:
        """`on_repair` gets the processes that can no longer be reached."""
        self.problem = ""  # why the directory cannot be made again
        self._run_dir = run_dir
        self._core = core
        self._on_repair = on_repair
        self._coordinator_listener = run_dir.listeners[COORDINATOR_SOCKET]  # the one that the coordinator has
        self._seen: dict[Process, set[str]] = {}  # each child's files
        self._copies: dict[str, tuple[int, bytes]] = {}  # by name: when the file was written, and its content

    async def run(self) -> None:
        while True:
            try:
                if self._run_dir.is_intact and not (self.problem or self._unreachable()):
                    self._copy_files()
                else:
                    await asyncio.sleep(_REMOVAL_SECONDS)
                    self._repair()
            except OSError as error:
                shortage.report(error)
            await asyncio.sleep(_CHECK_SECONDS)

    def _repair(self) -> None:
        was_intact = self._run_dir.is_intact
        try:
            self._run_dir.repair()
        except StartError as error:
            problem = f"the run directory has lost its files: {error}"
            if problem != self.problem:
                log.error("%s", problem)
            self.problem = problem
            return
        self.problem = ""
        if not was_intact:
            log.warning("files in %s had vanished, and have been made again", self._run_dir.path)
        self._put_back_files()
        unreachable = self._unreachable()
        self._coordinator_listener = self._run_dir.listeners[COORDINATOR_SOCKET]
        self._on_repair(unreachable)

    def _unreachable(self) -> list[Process]:
        files: dict[str, set[str]] = {}
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            for name in os.listdir(self._run_dir.path):
                files.setdefault(name.rpartition(".")[0], set()).add(name)
        children = self._core.processes("proxy", "generator")
        ready = [process for process in children if process.phase is Phase.READY and not process.is_outdated]
        self._seen = {each: self._seen.get(each, set()) | files.get(each.spec.name, set()) for each in ready}
        lost = [process for process, seen in self._seen.items() if seen != files.get(process.spec.name)]
        if self._coordinator_listener is not self._run_dir.listeners[COORDINATOR_SOCKET]:
            lost += (process for process in self._core.processes("coordinator") if process.active)
        return lost

    def _put_back_files(self) -> None:
        """The coordinator's successor reads them. They hold the workers that were added by hand, for example."""
        try:
            for name, (_, content) in self._copies.items():
                if not (self._run_dir.path / name).exists():
                    self._run_dir.write(name, content)
        except OSError as error:
            shortage.report(error)

    def _copy_files(self) -> None:
        for name in _KEPT_FILES:
            path = self._run_dir.path / name
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                info = path.stat()
                if info.st_size > _MAX_COPY_BYTES:
                    self._copies.pop(name, None)
                elif name not in self._copies or self._copies[name][0] != info.st_mtime_ns:
                    self._copies[name] = info.st_mtime_ns, path.read_bytes()
