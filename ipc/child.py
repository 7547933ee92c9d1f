"""The channel between the supervisor and each child, and the child's end of it.

A child is started as `python -m PACKAGE FD`, reads one `Boot`, and then proves life with a `Heartbeat`
from its main loop, never from a side thread, which would go on beating while the loop is stuck.
"""

import asyncio
import logging
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable
from typing import Generic, Literal, NoReturn, TypeVar

import msgspec
from msgspec import Struct, field

from ipc import metrics
from ipc.child_output import stop_output_from_blocking, take_over_output
from ipc.counters import Counters
from ipc.logs import LogSettings, configure_logging
from ipc.plugins import add_plugin_dirs
from ipc.process_tree import kill_tree
from ipc.replicas import Demand, GroupStatus
from ipc.rundir import RunDir
from ipc.version import running_version
from ipc.wire import WIRE_VERSION, FrameReader, frame, is_compatible
from ipc.workers import WorkerSpec

ProcessRole = Literal["frontend", "coordinator", "proxy", "generator", "engine"]
ProcessState = Literal["starting", "ready", "draining", "backoff", "sleeping"]

HEARTBEAT_SECONDS = 1.0
EXIT_CANNOT_BOOT = 3

S = TypeVar("S")
log = logging.getLogger(__name__)


class Boot(Struct, tag=True, kw_only=True):
    """The first message to a child: who it is, and its descriptors and settings."""

    role: ProcessRole
    slot: int
    name: str  # such as "frontend-3"; a generator's worker id
    spawn_serial: int = field(name="generation")  # rises with every process that the supervisor starts
    # The child's part of the shared counters. For frontends and the coordinator, also the process field of ids.
    shard: int = field(name="lane")
    node: int
    run_dir: str
    counters_fd: int
    sockets: tuple[int, ...] = ()  # listeners: a frontend's public ones; the coordinator's Unix, then TCP
    log: LogSettings = LogSettings()
    settings: bytes = b""  # the role's own settings, in msgpack
    wire_version: int = WIRE_VERSION  # the supervisor's
    family: str = ""  # for the coordinator: the mark that all of the supervisor's descendants carry


class Drain(Struct, tag=True):
    """Take no new work, finish what runs within `timeout`, then exit."""

    timeout: float
    # A successor takes over, so idle connections get their keep-alive time rather than a prompt close.
    replaced: bool = False


class Reconfigure(Struct, tag=True):
    """New settings, for a child that takes them without a restart."""

    settings: bytes


class SetLogging(Struct, tag=True):
    """`Child` acts on it by itself."""

    log: LogSettings


class ProcessInfo(Struct, kw_only=True):
    """A row of the process table."""

    role: ProcessRole
    slot: int
    name: str
    pid: int | None
    state: ProcessState
    restarts: int
    shard: int | None = field(default=None, name="lane")
    started_at: float | None = None
    detail: str = ""  # progress while it starts; else why the slot's last process ended
    last_output: tuple[str, ...] = ()
    version: str | None = None  # Fleet's, or an HTTP engine's own; None while it is unknown


class SupervisorInfo(Struct, frozen=True, kw_only=True):
    """The supervisor's own process."""

    pid: int
    started_at: float
    version: str | None


class Restart(Struct, kw_only=True):
    """An exit that the supervisor did not ask for."""

    at: float
    name: str
    cause: str


class ReloadResult(Struct, kw_only=True):
    """A reload that has ended."""

    at: float
    error: str  # empty if it succeeded


class ProcessTable(Struct, tag="Roster", kw_only=True):
    """What the supervisor runs. The coordinator gets one after `Boot` and whenever it changes."""

    processes: tuple[ProcessInfo, ...] = ()
    # Generators and routed engines, from the moment they are wanted until their process has gone.
    workers: tuple[WorkerSpec, ...] = ()
    # Each of those workers' process state, by worker id.
    worker_states: dict[str, ProcessState] = {}
    recent_restarts: tuple[Restart, ...] = ()
    stopping: bool = False
    groups: tuple[GroupStatus, ...] = ()
    supervisor: SupervisorInfo | None = None  # None from a supervisor of an earlier release
    recent_reloads: tuple[ReloadResult, ...] = ()


class Heartbeat(Struct, tag=True):
    """The child's main loop is running."""

    version: str | None = None  # of the code that the child runs


class Progress(Struct, tag=True):
    """A starting child is making progress, which restarts its start time-out."""

    text: str


class Ready(Struct, tag=True):
    """The child has started and can do its work."""


class CannotBoot(Struct, tag=True):
    """The child cannot start, and another try would fail the same way."""

    cause: str


class Leaving(Struct, tag=True):
    """Someone else has signalled the child, and it drains. Its successor need not wait for its exit."""


class EngineVerdict(Struct, frozen=True):
    """What the coordinator knows of a supervised engine that the supervisor's own probes cannot show.

    - busy: it answers no probe because it computes a reply;
    - hung: it does not generate, whatever its probes say;
    - stopped: a signal has stopped one of its processes;
    - broken: it answers every request with an error.
    """

    spawn_serial: int
    state: Literal["busy", "hung", "stopped", "broken"]
    cause: str = ""


class EngineReport(Struct, frozen=True):
    """What a supervised engine has told the coordinator about itself."""

    version: str
    models: tuple[str, ...]


class FleetState(Struct, tag=True, kw_only=True):
    """From the coordinator, whenever it changes."""

    ready: bool
    summary: str = ""  # one line; what is missing when it is not ready
    # The draining workers that no longer hold a request, and so can be stopped.
    drained: tuple[str, ...] = ()
    verdicts: tuple[EngineVerdict, ...] = ()
    engines: dict[int, EngineReport] = {}  # by spawn serial


class NeedsTokenizers(Struct, tag=True):
    """From a node's coordinator: other nodes' generators run these models, and our frontends cannot read them."""

    models: tuple[str, ...]


ToChild = Boot | Drain | Reconfigure | ProcessTable
ToSupervisor = Heartbeat | Progress | Ready | CannotBoot | Leaving | FleetState | NeedsTokenizers | Demand


class Child(Generic[S]):
    """A child's end of the channel, with all that it was handed."""

    def __init__(self, settings_type: type[S]) -> None:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # `systemctl kill` sends a reload to every process.
        self._socket = socket.socket(fileno=int(sys.argv[1]))
        self._socket.set_inheritable(False)
        self._reader = FrameReader[ToChild | SetLogging](ToChild | SetLogging)
        self._settings_type = settings_type
        self._inbox: list[ToChild] = []
        self._family = ""
        self._sessions: list[int] = []  # of the supervisor's children
        while not self._inbox:
            self._read(0)
        boot = self._inbox.pop(0)
        assert isinstance(boot, Boot)
        self.boot = boot
        self._family = boot.family
        if not is_compatible(boot.wire_version):
            self.cannot_boot("the installed release cannot run beside the one that is running; restart the fleet")
        self.settings = self.decode_settings(boot.settings)
        self.run_dir = RunDir(boot.run_dir)
        self.counters = Counters(boot.counters_fd, boot.shard)
        self._beat_due = 0.0
        self._heartbeat = Heartbeat(running_version())
        take_over_output(self.counters, boot.role)
        configure_logging(boot.log)
        with open("/proc/self/comm", "w") as name:
            name.write(boot.name)

    def decode_settings(self, encoded: bytes) -> S:
        """Also makes the plug-ins that the settings name importable."""
        settings = msgspec.msgpack.decode(encoded, type=self._settings_type)
        add_plugin_dirs(getattr(settings, "plugin_dirs", None) or ())
        return settings

    def fileno(self) -> int:
        return self._socket.fileno()

    def has_room(self) -> bool:
        """False once the supervisor has left a quarter of the channel unread.

        Messages that repeat must then wait, so that `send` never blocks on one that is sent only once.
        """
        channel = select.poll()
        channel.register(self._socket, select.POLLOUT)
        return bool(channel.poll(0))

    def send(self, message: ToSupervisor) -> None:
        if isinstance(message, Ready):
            stop_output_from_blocking()
        try:
            self._socket.sendall(frame(message))
        except ConnectionError:
            self._exit_as_orphan()

    def cannot_boot(self, cause: str) -> NoReturn:
        self.send(CannotBoot(cause))
        sys.exit(EXIT_CANNOT_BOOT)

    def receive(self) -> list[ToChild]:
        """The messages that have arrived. Never blocks."""
        self._read(socket.MSG_DONTWAIT)
        messages = self._inbox
        self._inbox = []
        return messages

    def beat(self) -> float:
        """Sends a heartbeat if one is due, and returns the seconds until the next. Extra calls cost next to nothing."""
        now = time.monotonic()
        if now >= self._beat_due - 0.05:
            lag = max(0.0, now - self._beat_due) if self._beat_due else 0.0
            self.counters.set(metrics.LOOP_LAG, lag, self.boot.role, str(self.boot.slot))
            self._beat_due = now + HEARTBEAT_SECONDS
            self.run_dir.refresh()
            if self.has_room():
                self.send(self._heartbeat)
        return self._beat_due - now

    def attach(self, on_message: Callable[[ToChild], None], drain_timeout: float) -> None:
        """For a child on asyncio: beats from the running loop, and delivers messages and SIGTERM as a `Drain`."""
        loop = asyncio.get_running_loop()

        def deliver() -> None:
            for message in self.receive():
                on_message(message)

        def beat() -> None:
            loop.call_later(self.beat(), beat)

        def leave() -> None:
            self.send(Leaving())
            on_message(Drain(drain_timeout, replaced=True))

        loop.add_reader(self.fileno(), deliver)
        loop.call_soon(deliver)
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, leave)
        beat()

    def _read(self, flags: int) -> None:
        try:
            data = self._socket.recv(2**18, flags)
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        if not data:
            self._exit_as_orphan()
        for message in self._reader.feed(data):
            if isinstance(message, ProcessTable):
                self._sessions = [process.pid for process in message.processes if process.pid]
            if isinstance(message, SetLogging):
                configure_logging(message.log)
            else:
                self._inbox.append(message)

    def _exit_as_orphan(self) -> NoReturn:
        """The supervisor is gone, and a new one needs the port."""
        try:
            # The guardian may have been killed with the supervisor. Only one child does its work, as several would
            # kill each other first.
            if self._family:
                kill_tree(self._sessions, self._family)
        finally:
            os._exit(1)
