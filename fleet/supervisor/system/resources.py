"""What a fleet holds for as long as it runs: its run directory, the lock in it, and its listening sockets."""

import contextlib
import errno
import fcntl
import itertools
import os
import socket
import stat
import time
from pathlib import Path

from fleet.schema.settings import Settings
from fleet.settings.directories import default_run_dir, default_state_dir
from fleet.supervisor.errors import StartError
from ipc.addresses import host_port
from ipc.rundir import COORDINATOR_FILES, COORDINATOR_SOCKET, SUPERVISOR_SOCKET, RunDir

_LOCK_FILE = "lock"
_FILES = (COORDINATOR_SOCKET, SUPERVISOR_SOCKET, *COORDINATOR_FILES)
_BACKLOG = 65535  # The kernel lowers it to `net.core.somaxconn`.
# A fleet that was killed a moment ago holds its ports until its guardian has ended its children.
_LEFTOVER_WAIT = 5.0
_BUSY_WAIT = 0.5


class RuntimeResources:
    """Acquires all of them, or none. The lock comes first if it can, so a refused start disturbs no other fleet."""

    def __init__(self, settings: Settings) -> None:
        self.listeners: list[socket.socket] = []
        self._cleanup = contextlib.ExitStack()
        self._bind_wait = _BUSY_WAIT
        try:
            self._claim(settings)
        except BaseException:
            self.close()
            raise

    def _claim(self, settings: Settings) -> None:
        if settings.run_dir or settings.port:
            self._lock(Path(settings.run_dir or default_run_dir(settings.port)), default=not settings.run_dir)
        # Test the port with a plain bind. With SO_REUSEPORT, the bind would silently share another fleet's port.
        with self._bind(settings.host, settings.port, "--port") as probe:
            self._family = probe.family
            self._address = probe.getsockname()
            self.port: int = self._address[1]
        self._cleanup.callback(self.close_listeners)
        self.add_listeners(1)
        if not (settings.run_dir or settings.port):
            self._lock(default_run_dir(self.port), default=True)
        self.admin = self._cleanup.enter_context(
            self._bind(settings.coordinator_host, settings.coordinator_port, "--coordinator-port")
        )
        self.admin.listen(_BACKLOG)
        self.coordinator = self._listen_at(COORDINATOR_SOCKET)
        self.control = self._listen_at(SUPERVISOR_SOCKET)
        self.state_dir = settings.state_dir or str(default_state_dir(settings.port))
        self.node_file = ""
        if settings.cluster.is_node:
            try:
                self.node_file = _lock_node_file(self.state_dir, self._cleanup)
            except OSError as error:
                raise StartError(f"cannot keep this node's id in {self.state_dir}: {error.strerror or error}") from None

    def add_listeners(self, count: int) -> None:
        """Opens listeners until there are `count`. A failure adds none, as one with no frontend would hold clients."""
        with contextlib.ExitStack() as undo:
            try:
                added = [undo.enter_context(_tcp_socket(self._family)) for _ in range(count - len(self.listeners))]
                for listener in added:
                    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
                    listener.bind(self._address)
                    listener.listen(_BACKLOG)
            except OSError as error:
                raise StartError(f"cannot listen on {host_port(*self._address[:2])}: {error.strerror}") from None
            undo.pop_all()
        self.listeners += added

    def close_listeners(self) -> None:
        """Once the frontends have closed their copies too, new clients are refused rather than left waiting."""
        while self.listeners:
            self.listeners.pop().close()

    def close(self) -> None:
        self._cleanup.close()

    def _lock(self, path: Path, *, default: bool) -> None:
        try:
            if default and path.parent.parent == Path("/tmp"):
                _make_private(path.parent, follow_link=False)
            _make_private(path, follow_link=True)
            descriptor = os.open(path / _LOCK_FILE, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        except OSError as error:
            raise StartError(f"cannot use {path} as the run directory: {error.strerror}") from None
        self._cleanup.callback(os.close, descriptor)
        deadline = time.monotonic() + _BUSY_WAIT
        while not try_lock(descriptor):
            if time.monotonic() > deadline:
                pid = os.read(descriptor, 16).decode(errors="replace").strip()
                advice = "give this one another --port" if default else "give this one another --run-dir"
                raise StartError(f"a fleet is already running in {path} (pid {pid}); stop it, or {advice}")
            time.sleep(0.05)
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"{os.getpid()}\n".encode())
        self.run_dir = RunDir(path)
        if (path / SUPERVISOR_SOCKET).exists():
            self._bind_wait = _LEFTOVER_WAIT
        self._remove_stale_files()
        self._cleanup.callback(self._remove_stale_files)

    def _remove_stale_files(self) -> None:
        """Removes only our own files and dead sockets, as the user may keep other things in the directory."""
        with contextlib.suppress(OSError):
            for path in self.run_dir.path.iterdir():
                ours = path.name in _FILES or path.suffix == ".kv-address"
                if ours or (stat.S_ISSOCK(path.lstat().st_mode) and _is_dead(self.run_dir.socket_path(path.name))):
                    path.unlink(missing_ok=True)

    def _bind(self, host: str, port: int, flag: str) -> socket.socket:
        try:
            # "localhost" means 127.0.0.1 to more clients than it means ::1.
            family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda a: a[0])
        except (OSError, UnicodeError):
            raise StartError(f"cannot listen on {host!r}: it is not an address or a name that resolves") from None
        deadline = time.monotonic() + self._bind_wait
        while True:
            bound = _tcp_socket(family)
            try:
                bound.bind(address)
                return bound
            except OSError as error:
                bound.close()
                busy = error.errno == errno.EADDRINUSE
                if not busy or time.monotonic() > deadline:
                    cause = f"the port is already in use; choose another with {flag}" if busy else error.strerror
                    raise StartError(f"cannot listen on {host_port(host, port)}: {cause}") from None
            time.sleep(0.05)

    def _listen_at(self, name: str) -> socket.socket:
        listener = self._cleanup.enter_context(socket.socket(socket.AF_UNIX))
        try:
            listener.bind(self.run_dir.socket_path(name))
            os.chmod(self.run_dir.path / name, 0o600)
        except OSError as error:
            raise StartError(f"cannot make a socket in {self.run_dir.path}: {error.strerror}") from None
        listener.listen(_BACKLOG)
        return listener


def _lock_node_file(state_dir: str, cleanup: contextlib.ExitStack) -> str:
    """Locks and returns the first free file for a node id, so that fleets can share a state directory."""
    Path(state_dir).mkdir(0o700, parents=True, exist_ok=True)
    for index in itertools.count():
        path = Path(state_dir, f"node.{index}.json" if index else "node.json")
        lock = cleanup.enter_context(path.with_suffix(".lock").open("ab"))
        if try_lock(lock.fileno()):
            break
    return str(path)


def _tcp_socket(family: int) -> socket.socket:
    # The protocol is named because asyncio turns Nagle's algorithm off only for sockets that name it.
    created = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    created.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return created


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
