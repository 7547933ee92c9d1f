"""What a fleet holds for as long as it runs: its run directory, its node's id and its listening sockets."""

import contextlib
import errno
import itertools
import os
import socket
import time
from pathlib import Path

from msgspec import Struct

from fleet.schema.settings import Settings
from fleet.settings.directories import default_run_dir, default_state_dir
from fleet.supervisor.errors import StartError
from fleet.supervisor.system.run_directory import BACKLOG, RunDirectory, RunDirectoryState, try_lock
from fleet.supervisor.system.shortage import explain
from ipc.addresses import host_port

# A fleet that was killed a moment ago holds its ports until its guardian has ended its children.
_LEFTOVER_WAIT = 5.0
_BUSY_WAIT = 0.5


class ResourcesState(Struct):
    run_dir: RunDirectoryState
    listeners: list[int]
    admin: int
    state_dir: str
    node_file: str
    node_lock: int | None


class RuntimeResources:
    """Use `acquire` at a start, and `restore` after an upgrade."""

    def __init__(
        self,
        run_dir: RunDirectory,
        listeners: list[socket.socket],
        admin: socket.socket,
        state_dir: str,
        node_file: str,
        node_lock: int | None,
    ) -> None:
        self.run_dir = run_dir
        self.listeners = listeners
        self.admin = admin
        self.state_dir = state_dir
        self.node_file = node_file
        self._node_lock = node_lock
        self._family = listeners[0].family
        self._address = listeners[0].getsockname()
        self.port: int = self._address[1]

    @classmethod
    def acquire(cls, settings: Settings) -> "RuntimeResources":
        """Takes all of them, or none. The lock comes first if it can, so a refused start disturbs no other fleet."""
        with contextlib.ExitStack() as undo:

            def run_directory(port: int) -> RunDirectory:
                state = RunDirectoryState(settings.run_dir or str(default_run_dir(port)), not settings.run_dir)
                return undo.enter_context(contextlib.closing(RunDirectory(state)))

            run_dir = run_directory(settings.port) if settings.run_dir or settings.port else None
            patience = _LEFTOVER_WAIT if run_dir and run_dir.claim() else _BUSY_WAIT
            # Test the port with a plain bind. With SO_REUSEPORT, the bind would silently share another fleet's port.
            with _bind(settings.host, settings.port, "--port", patience) as probe:
                family = probe.family
                address = probe.getsockname()
            listener = undo.enter_context(_shared_listener(family, address))
            if run_dir is None:
                run_dir = run_directory(address[1])
                run_dir.claim()
            admin = _bind(settings.coordinator_host, settings.coordinator_port, "--coordinator-port", patience)
            undo.enter_context(admin).listen(BACKLOG)
            state_dir = settings.state_dir or str(default_state_dir(settings.port))
            node_file, node_lock = _lock_node_file(state_dir) if settings.cluster.is_node else ("", None)
            undo.pop_all()
        return cls(run_dir, [listener], admin, state_dir, node_file, node_lock)

    @classmethod
    def restore(cls, state: ResourcesState) -> "RuntimeResources":
        listeners = [socket.socket(fileno=descriptor) for descriptor in state.listeners]
        admin = socket.socket(fileno=state.admin)
        return cls(RunDirectory(state.run_dir), listeners, admin, state.state_dir, state.node_file, state.node_lock)

    def snapshot(self) -> ResourcesState:
        return ResourcesState(
            run_dir=self.run_dir.snapshot(),
            listeners=[listener.fileno() for listener in self.listeners],
            admin=self.admin.fileno(),
            state_dir=self.state_dir,
            node_file=self.node_file,
            node_lock=self._node_lock,
        )

    def add_listeners(self, count: int) -> None:
        """Opens listeners until there are `count`. A failure adds none, as one with no frontend would hold clients."""
        with contextlib.ExitStack() as undo:
            missing = range(count - len(self.listeners))
            added = [undo.enter_context(_shared_listener(self._family, self._address)) for _ in missing]
            undo.pop_all()
        self.listeners += added

    def close_listeners(self) -> None:
        """Once the frontends have closed their copies too, new clients are refused rather than left waiting."""
        while self.listeners:
            self.listeners.pop().close()

    def close(self) -> None:
        if self._node_lock is not None:
            os.close(self._node_lock)
        self.admin.close()
        self.close_listeners()
        self.run_dir.close()


def _shared_listener(family: int, address: tuple[str, int]) -> socket.socket:
    with contextlib.ExitStack() as undo:
        try:
            listener = undo.enter_context(_tcp_socket(family))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            listener.bind(address)
            listener.listen(BACKLOG)
        except OSError as error:
            raise StartError(f"cannot listen on {host_port(*address[:2])}: {explain(error)}") from None
        undo.pop_all()
    return listener


def _bind(host: str, port: int, flag: str, patience: float) -> socket.socket:
    try:
        # "localhost" means 127.0.0.1 to more clients than it means ::1.
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda a: a[0])
    except (socket.gaierror, UnicodeError):
        raise StartError(f"cannot listen on {host!r}: it is not an address or a name that resolves") from None
    deadline = time.monotonic() + patience
    while True:
        bound = _tcp_socket(family)
        try:
            bound.bind(address)
            return bound
        except OSError as error:
            bound.close()
            busy = error.errno == errno.EADDRINUSE
            if not busy or time.monotonic() > deadline:
                cause = f"the port is already in use; choose another with {flag}" if busy else explain(error)
                raise StartError(f"cannot listen on {host_port(host, port)}: {cause}") from None
        time.sleep(0.05)


def _lock_node_file(state_dir: str) -> tuple[str, int]:
    """Returns the first free file for a node id and its lock, so that fleets can share a state directory."""
    try:
        Path(state_dir).mkdir(0o700, parents=True, exist_ok=True)
        for index in itertools.count():
            path = Path(state_dir, f"node.{index}.json" if index else "node.json")
            lock = os.open(path.with_suffix(".lock"), os.O_WRONLY | os.O_CREAT, 0o600)
            if try_lock(lock):
                break
            os.close(lock)
    except OSError as error:
        raise StartError(f"cannot keep this node's id in {state_dir}: {explain(error)}") from None
    return str(path), lock


def _tcp_socket(family: int) -> socket.socket:
    # The protocol is named because asyncio turns Nagle's algorithm off only for sockets that name it.
    created = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    created.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return created
