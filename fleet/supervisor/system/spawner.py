"""Starts, signals and reaps process trees. It is the supervisor's only reaper."""

import asyncio
import contextlib
import ctypes
import itertools
import logging
import os
import re
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from fleet.settings.sources import variables
from fleet.supervisor.core.hangs import ProcStat
from fleet.supervisor.system import guardian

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


@dataclass
class _Tree:
    popen: subprocess.Popen[bytes]
    mark: str
    on_exit: Callable[[int], None]
    grace_until: float = 0  # until then, its descendants may finish their own shutdown


class Spawner:
    """Runs each child in a session of its own, and tells the guardian which sessions exist."""

    def __init__(self) -> None:
        self._mark = f"{secrets.token_hex(8)}/"
        # Children get neither systemd's messages to us nor our settings, which may hold secrets.
        private = {*variables(), *filter(_SYSTEMD_VARIABLES.fullmatch, os.environ)}
        self._inherited = {name: value for name, value in os.environ.items() if name not in private}
        self._serials = itertools.count()
        self._trees: dict[int, _Tree] = {}
        # Kept as text, so that a guardian can be restarted while the package is being upgraded.
        self._guardian_source = Path(guardian.__file__).read_text()
        self._loop = asyncio.get_running_loop()
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._loop.add_signal_handler(signal.SIGCHLD, self.reap)
        self._start_guardian()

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
        mark = f"{self._mark}{next(self._serials)}/"
        popen = subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=tuple(descriptors),
            env={"PYTHONUNBUFFERED": "1", **self._inherited, **env, guardian.MARK_VARIABLE: mark},
            cwd=working_dir,
            start_new_session=True,
        )
        self._trees[popen.pid] = _Tree(popen, mark, on_exit)
        self._tell_guardian(f"+{popen.pid}")
        return popen.pid

    def terminate(self, pid: int, grace: float) -> None:
        if tree := self._trees.get(pid):
            tree.grace_until = time.monotonic() + grace
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGTERM)

    def kill(self, pid: int) -> None:
        if tree := self._trees.get(pid):
            tree.grace_until = 0
            guardian.kill_tree([pid], tree.mark)

    def reap(self) -> None:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if not pid:
                return
            code = os.waitstatus_to_exitcode(status)
            if (tree := self._trees.get(pid)) and tree.popen.returncode is None:
                tree.popen.returncode = code
                self._reap_descendants(tree, max(tree.grace_until, time.monotonic()) + _STRAGGLER_SECONDS)
            elif pid == self._guardian.pid and self._guardian.returncode is None:
                self._guardian.returncode = code
                log.error("the guardian %s; starting another", describe_exit(code))
                self._close_guardian()
                self._start_guardian()

    def close(self) -> None:
        self._loop.remove_signal_handler(signal.SIGCHLD)
        guardian.kill_tree(self._trees, self._mark)
        # Kill the rest: the guardian, and any orphan that the search missed and that was reparented to us.
        left = psutil.Process().children(recursive=True)
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._guardian.wait(_STRAGGLER_SECONDS)
        psutil.wait_procs(left, 2)
        self._close_guardian()

    def _reap_descendants(self, tree: _Tree, deadline: float) -> None:
        pid = tree.popen.pid
        now = time.monotonic()
        search = guardian.find_tree if now < tree.grace_until else guardian.kill_tree
        if search([pid], tree.mark) and now < deadline:
            self._loop.call_later(0.05, self._reap_descendants, tree, deadline)
            return
        del self._trees[pid]
        self._tell_guardian(f"-{pid}")
        tree.on_exit(tree.popen.returncode)

    def _start_guardian(self) -> None:
        self._guardian = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", "import os; exec(os.environ['_FLEET_GUARDIAN'])", self._mark],
            env={"_FLEET_GUARDIAN": self._guardian_source, "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        assert self._guardian.stdin
        os.set_blocking(self._guardian.stdin.fileno(), False)
        for pid in self._trees:
            self._tell_guardian(f"+{pid}")

    def _tell_guardian(self, line: str) -> None:
        assert self._guardian.stdin
        with contextlib.suppress(OSError, ValueError):  # A restarted guardian is sent all sessions again.
            self._guardian.stdin.write(f"{line}\n".encode())

    def _close_guardian(self) -> None:
        assert self._guardian.stdin
        self._guardian.stdin.close()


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
    used = times.user + times.system
    if status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
        return ProcStat("stopped", used)
    if status == psutil.STATUS_DISK_SLEEP:
        return ProcStat("disk", used)
    return ProcStat("runnable" if status == psutil.STATUS_RUNNING else "sleeping", used)
