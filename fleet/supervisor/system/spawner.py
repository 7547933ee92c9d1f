"""Starts, signals and reaps process trees. It is the supervisor's only reaper."""

import asyncio
import contextlib
import ctypes
import logging
import os
import re
import secrets
import signal
import subprocess
import time
from collections.abc import Callable, Collection, Mapping, Sequence

import psutil
from msgspec import Struct

from fleet.settings.sources import variables
from fleet.supervisor.core.hangs import ProcStat
from fleet.supervisor.system import shortage
from fleet.supervisor.system.guardian import Guardian, GuardianState
from ipc import process_tree

_PR_SET_CHILD_SUBREAPER = 36
_SYSTEMD_VARIABLES = re.compile(r"NOTIFY_SOCKET|JOURNAL_STREAM|WATCHDOG_(USEC|PID)|LISTEN_(PID|FDS|FDNAMES)")
_SIGNAL_HINTS = {
    signal.SIGKILL: "by an operator, or by the kernel for want of memory",
    signal.SIGSEGV: "a crash in native code",
    signal.SIGBUS: "a crash in native code, or shared memory ran out",
    signal.SIGILL: "it needs a newer CPU",
}
# How long the rest of a tree may take to die, and give back its ports and devices, before it counts as ended.
_STRAGGLER_SECONDS = 10

log = logging.getLogger(__name__)


class Tree(Struct):
    """A child and its descendants."""

    mark: str
    grace_until: float = 0  # until then, its descendants may finish their own shutdown
    exit_code: int | None = None  # of the child, while its descendants end


class SpawnerState(Struct):
    mark: str  # the start of every tree's mark
    spawned: int = 0
    trees: dict[int, Tree] = {}  # by the child's pid
    guardian: GuardianState | None = None


class Spawner:
    """Runs each child in a session of its own, and tells the guardian which sessions exist."""

    def __init__(self, saved: SpawnerState | None = None) -> None:
        saved = saved or SpawnerState(f"{secrets.token_hex(8)}/")
        self.mark = saved.mark
        self._spawned = saved.spawned
        self._trees = saved.trees
        self._guardian = Guardian(self.mark, saved.guardian)
        self._on_exit: dict[int, Callable[[int], None]] = {}
        # Children get neither systemd's messages to us nor our settings, which may hold secrets.
        private = {*variables(), *filter(_SYSTEMD_VARIABLES.fullmatch, os.environ)}
        self._inherited = {name: value for name, value in os.environ.items() if name not in private}
        self._loop = asyncio.get_running_loop()

    def snapshot(self) -> SpawnerState:
        return SpawnerState(self.mark, self._spawned, self._trees, self._guardian.state)

    @property
    def pids(self) -> Collection[int]:
        return self._trees.keys()

    def adopt(self, pid: int, on_exit: Callable[[int], None]) -> None:
        """Call this for each saved tree, before `start`."""
        self._on_exit[pid] = on_exit

    def start(self) -> None:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._loop.add_signal_handler(signal.SIGCHLD, self.reap)
        self._start_guardian()
        for pid, tree in list(self._trees.items()):
            if tree.exit_code is not None:
                self._await_descendants(pid)
        self.reap()

    def spawn(
        self,
        argv: Sequence[str],
        on_exit: Callable[[int], None],
        *,
        output: int,
        descriptors: Collection[int] = (),
        env: Mapping[str, str] = {},
        working_dir: str | None = None,
    ) -> int:
        """`on_exit` gets the return code, once the whole tree is gone."""
        mark = f"{self.mark}{self._spawned}/"
        self._spawned += 1
        popen = subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=tuple(descriptors),
            env={"PYTHONUNBUFFERED": "1", **self._inherited, **env, process_tree.MARK_VARIABLE: mark},
            cwd=working_dir,
            start_new_session=True,
        )
        popen.returncode = 0  # Otherwise `subprocess` would reap the child itself.
        self._trees[popen.pid] = Tree(mark)
        self._on_exit[popen.pid] = on_exit
        self._guardian.add(popen.pid)
        return popen.pid

    def terminate(self, pid: int, grace: float) -> None:
        if tree := self._trees.get(pid):
            tree.grace_until = time.monotonic() + grace
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGTERM)

    def kill(self, pid: int) -> None:
        if tree := self._trees.get(pid):
            tree.grace_until = 0
            try:
                process_tree.kill_tree([pid], tree.mark)
            except OSError as error:
                shortage.report(error)
                self._loop.call_later(shortage.RETRY_SECONDS, self.kill, pid)

    def reap(self) -> None:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if not pid:
                return
            code = os.waitstatus_to_exitcode(status)
            if (tree := self._trees.get(pid)) and tree.exit_code is None:
                tree.exit_code = code
                self._await_descendants(pid)
            elif pid == self._guardian.pid:
                log.error("the guardian %s; starting another", describe_exit(code))
                self._guardian.forget()
                self._start_guardian()

    def close(self) -> None:
        self._loop.remove_signal_handler(signal.SIGCHLD)
        process_tree.kill_tree(self._trees, self.mark)
        # Kill the rest: the guardian, and any orphan that the search missed and that was reparented to us.
        left = psutil.Process().children(recursive=True)
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(left, 2)
        self._guardian.forget()

    def _await_descendants(self, pid: int, deadline: float | None = None) -> None:
        tree = self._trees[pid]
        now = time.monotonic()
        deadline = deadline or max(tree.grace_until, now) + _STRAGGLER_SECONDS
        search = process_tree.find_tree if now < tree.grace_until else process_tree.kill_tree
        try:
            is_waiting = bool(search([pid], tree.mark)) and now < deadline
        except OSError as error:
            shortage.report(error)
            is_waiting = True
        if is_waiting:
            self._loop.call_later(0.05, self._await_descendants, pid, deadline)
            return
        del self._trees[pid]
        self._guardian.remove(pid)
        assert tree.exit_code is not None
        self._on_exit.pop(pid)(tree.exit_code)

    def _start_guardian(self) -> None:
        try:
            self._guardian.start(self._trees)
        except OSError as error:
            shortage.report(error)
            self._loop.call_later(shortage.RETRY_SECONDS, self._start_guardian)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    if -code not in set(signal.Signals):
        return f"was killed by signal {-code}"
    number = signal.Signals(-code)
    return f"was killed by {number.name}" + (f" ({_SIGNAL_HINTS[number]})" if number in _SIGNAL_HINTS else "")


def read_proc_stat(pid: int) -> ProcStat | None:
    try:
        process = psutil.Process(pid)
        with process.oneshot():
            status = process.status()
            times = process.cpu_times()
    except psutil.Error:
        return None
    except OSError as error:
        shortage.report(error)
        return None
    used = times.user + times.system
    if status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
        return ProcStat("stopped", used)
    if status == psutil.STATUS_DISK_SLEEP:
        return ProcStat("disk", used)
    return ProcStat("runnable" if status == psutil.STATUS_RUNNING else "sleeping", used)
