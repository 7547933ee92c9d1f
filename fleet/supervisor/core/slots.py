"""The state that the reconciler keeps, and the actions that it returns."""

from dataclasses import dataclass, field
from enum import Enum, auto
from math import inf
from typing import NamedTuple

from fleet.supervisor.core.hangs import HangDetector
from fleet.supervisor.core.specs import ProcessSpec
from ipc.child import ToChild

# Once a process has been ready this long, its slot's failure count is reset.
STABLE_SECONDS = 10
_FIRST_BACKOFF = 0.25
_LONGEST_BACKOFF = 30
# For frontends, the coordinator and the proxy, which every request needs and which are cheap to start.
_LONGEST_BACKOFF_ON_PATH = 3


class Phase(Enum):
    """Where a process is in its life. A process only moves down this list."""

    STARTING = auto()
    READY = auto()
    DRAINING = auto()  # a worker that gets no new requests, until the coordinator has seen its last one end
    STOPPING = auto()  # told to exit


@dataclass(eq=False)
class Process:
    """One child, from its spawn until it has been reaped."""

    spec: ProcessSpec
    spawn_serial: int
    shard: int | None
    hang_detector: HangDetector
    phase: Phase = Phase.STARTING
    pid: int | None = None
    started_at: float | None = None  # wall time, for display
    ready_at: float = inf
    deadline: float = inf  # of its present phase
    has_heartbeat: bool = False
    killed: bool = False
    progress: str = ""
    exit_reason: str = ""  # why it is about to exit, if we know more than its exit status will say
    fatal: bool = False  # another try would end the same way

    @property
    def active(self) -> bool:
        return self.phase in (Phase.STARTING, Phase.READY)


@dataclass(eq=False)
class Slot:
    """A named place for one process, and for two while one replaces the other."""

    spec: ProcessSpec
    wanted: bool = True
    processes: list[Process] = field(default_factory=list)
    # A change gave the slot a new spec, and no process with that spec has been ready yet.
    rollout_pending: bool = True
    spawn_serial: int = 0  # of its latest process
    restarts: int = 0
    failures: int = 0  # in a row
    not_before: float = 0
    last_cause: str = ""
    last_output: tuple[str, ...] = ()

    def is_current(self, process: Process) -> bool:
        return self.wanted and process.active and process.spec.identity == self.spec.identity

    @property
    def up_to_date(self) -> bool:
        return any(self.is_current(process) and process.phase is Phase.READY for process in self.processes)

    def back_off(self, now: float) -> float:
        """Counts a failure, and returns the wait before the restart: none at first, then doubling."""
        self.failures += 1
        longest = _LONGEST_BACKOFF if self.spec.role in ("generator", "engine") else _LONGEST_BACKOFF_ON_PATH
        delay: float = 0 if self.failures == 1 else min(longest, _FIRST_BACKOFF * 2 ** min(self.failures - 2, 16))
        self.not_before = now + delay
        return delay


class Exit(NamedTuple):
    """How a process ended."""

    cause: str
    # The process chose a status above 0. A signal, in contrast, may come from outside and says nothing of the next try.
    error_status: bool
    output: tuple[str, ...] = ()


class Spawn(NamedTuple):
    """Start the process."""

    process: Process


class Send(NamedTuple):
    """Send a message to one of Fleet's own processes."""

    process: Process
    message: ToChild


class Terminate(NamedTuple):
    """Send SIGTERM to an engine's process group."""

    process: Process


class Kill(NamedTuple):
    """Send SIGKILL to the process and all its descendants."""

    process: Process


Action = Spawn | Send | Terminate | Kill
