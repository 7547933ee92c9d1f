"""The run directory as the supervisor holds it: its lock and the two sockets that the supervisor listens on."""

import contextlib
import errno
import fcntl
import os
import socket
import stat
import time
from pathlib import Path

from msgspec import Struct

from fleet.supervisor.errors import StartError
from fleet.supervisor.system.shortage import explain
from ipc.rundir import COORDINATOR_FILES, COORDINATOR_SOCKET, LOCK_FILE, SUPERVISOR_SOCKET, RunDir

BACKLOG = 65535  # The kernel lowers it to `net.core.somaxconn`.
_SOCKETS = (COORDINATOR_SOCKET, SUPERVISOR_SOCKET)
_BUSY_WAIT = 0.5


class RunDirectoryState(Struct):
    path: str
    is_default: bool
    lock: int | None = None
    listeners: dict[str, int] = {}


class RunDirectory(RunDir):
    """Holds nothing until `claim`, unless its state comes from an earlier supervisor."""

    def __init__(self, state: RunDirectoryState) -> None:
        super().__init__(state.path)
        self.listeners = {name: socket.socket(fileno=descriptor) for name, descriptor in state.listeners.items()}
        self._is_default = state.is_default
        self._lock = state.lock

    def snapshot(self) -> RunDirectoryState:
        listeners = {name: listener.fileno() for name, listener in self.listeners.items()}
        return RunDirectoryState(str(self.path), self._is_default, self._lock, listeners)

    def claim(self) -> bool:
        """Returns whether the fleet that ran here last was killed. Raises `StartError`."""
        self._take_lock(_BUSY_WAIT)
        was_killed = (self.path / SUPERVISOR_SOCKET).exists()
        self._remove_files()
        self._listen()
        return was_killed

    @property
    def is_intact(self) -> bool:
        return self._holds_lock and all(os.path.exists(self.path / name) for name in _SOCKETS)

    def repair(self) -> None:
        """Makes again what has vanished, and closes the listeners that it replaces. Raises `StartError`."""
        if not self._holds_lock:
            self._take_lock(0)
            self.refresh()
            self._remove_dead_sockets()
        self._listen()

    def close(self) -> None:
        for listener in self.listeners.values():
            listener.close()
        if self._holds_lock:  # Otherwise the files may be another fleet's.
            self._remove_files()
        if self._lock is not None:
            os.close(self._lock)

    @property
    def _holds_lock(self) -> bool:
        try:
            return self._lock is not None and os.path.samestat(os.fstat(self._lock), os.stat(self.path / LOCK_FILE))
        except OSError:
            return False

    def _take_lock(self, patience: float) -> None:
        with contextlib.ExitStack() as undo:
            try:
                if self._is_default and self.path.parent.parent == Path("/tmp"):
                    _make_private(self.path.parent, follow_link=False)
                _make_private(self.path, follow_link=True)
                descriptor = os.open(self.path / LOCK_FILE, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
                undo.callback(os.close, descriptor)
                self._wait_for_lock(descriptor, time.monotonic() + patience)
                os.ftruncate(descriptor, 0)
                os.write(descriptor, f"{os.getpid()}\n".encode())
            except OSError as error:
                raise StartError(f"cannot use {self.path} as the run directory: {explain(error)}") from None
            undo.pop_all()
        if self._lock is not None:
            os.close(self._lock)
        self._lock = descriptor

    def _wait_for_lock(self, descriptor: int, deadline: float) -> None:
        while not try_lock(descriptor):
            if time.monotonic() >= deadline:
                pid = os.read(descriptor, 16).decode(errors="replace").strip()
                advice = "give this one another --port" if self._is_default else "give this one another --run-dir"
                raise StartError(f"a fleet is already running in {self.path} (pid {pid}); stop it, or {advice}")
            time.sleep(0.05)

    def _listen(self) -> None:
        for name in _SOCKETS:
            if os.path.exists(self.path / name):
                continue
            with contextlib.ExitStack() as undo:
                try:
                    listener = undo.enter_context(socket.socket(socket.AF_UNIX))
                    listener.bind(self.socket_path(name))
                    listener.listen(BACKLOG)
                    os.chmod(self.path / name, 0o600)
                except OSError as error:
                    raise StartError(f"cannot make a socket in {self.path}: {explain(error)}") from None
                undo.pop_all()
            if name in self.listeners:
                self.listeners[name].close()
            self.listeners[name] = listener

    def _remove_files(self) -> None:
        """Removes only our own files and dead sockets, as the user may keep other things in the directory."""
        with contextlib.suppress(OSError):
            for path in self.path.iterdir():
                is_half_written = (
                    path.name[0] == "." and path.stem[1:] in COORDINATOR_FILES and path.suffix[1:].isdigit()
                )
                if path.name in (*_SOCKETS, *COORDINATOR_FILES) or path.suffix == ".kv-address" or is_half_written:
                    path.unlink(missing_ok=True)
        self._remove_dead_sockets()

    def _remove_dead_sockets(self) -> None:
        with contextlib.suppress(OSError):
            for path in self.path.iterdir():
                if stat.S_ISSOCK(path.lstat().st_mode) and _is_dead(self.socket_path(path.name)):
                    path.unlink(missing_ok=True)


def _make_private(path: Path, *, follow_link: bool) -> None:
    path.mkdir(0o700, parents=True, exist_ok=True)
    info = path.stat() if follow_link else path.lstat()
    if info.st_uid != os.getuid() or info.st_mode & stat.S_ISVTX or not stat.S_ISDIR(info.st_mode):
        raise StartError(f"{path} is shared or belongs to another user; the run directory must be private")
    path.chmod(0o700)


def try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_dead(socket_path: str) -> bool:
    # A datagram probe of a live stream socket fails on its type, so its owner sees no connection.
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(socket_path) == errno.ECONNREFUSED
