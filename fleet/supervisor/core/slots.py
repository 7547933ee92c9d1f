"""The state that the reconciler keeps, and the actions that it returns."""

from dataclasses import dataclass, field
from enum import StrEnum, auto
from math import inf
from typing import NamedTuple

from fleet.settings.show import hide
from fleet.supervisor.core.hangs import HangDetector
from fleet.supervisor.core.specs import ProcessSpec
from ipc.child import EngineVerdict, ToChild

# Once a process has been ready this long, its slot's failure count is reset.
STABLE_SECONDS = 10
_BOOT_ATTEMPTS = 3
_SUMMARY_CHARS = 500
_FIRST_BACKOFF = 0.25
_LONGEST_BACKOFF = 30
# For frontends, the coordinator and the proxy, which every request needs and which are cheap to start.
_LONGEST_BACKOFF_ON_PATH = 3


class Phase(StrEnum):
    """Where a process is in its life. A process only moves down this list, except that waking is `STARTING` again."""

    STARTING = auto()
    READY = auto()
    DRAINING = auto()  # a worker that gets no new requests, until the coordinator has seen its last one end
    FALLING_ASLEEP = auto()
    ASLEEP = auto()  # an engine that has given up its memory and devices
    STOPPING = auto()  # told to exit


class AdapterPhase(StrEnum):
    LOADING = auto()
    LOADED = auto()
    WITHDRAWN = auto()  # It gets no new requests.
    UNLOADING = auto()


@dataclass
class LoadedAdapter:
    """A LoRA adapter in one engine's process."""

    source: str
    phase: AdapterPhase = AdapterPhase.LOADING
    withdrawn_at: float = inf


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
    starting_since: float = 0
    ready_at: float = inf
    deadline: float = inf  # of its present phase
    has_heartbeat: bool = False
    killed: bool = False
    progress: str = ""
    exit_reason: str = ""  # why it is about to exit, if we know more than its exit status will say
    fatal: bool = False  # another try would end the same way
    adapters: dict[str, LoadedAdapter] = field(default_factory=dict)
    version: str | None = None
    is_outdated: bool = False  # It is to be replaced although its spec is unchanged.

    @property
    def serving_adapters(self) -> list[str]:
        return [name for name, adapter in self.adapters.items() if adapter.phase is AdapterPhase.LOADED]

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
    failed_starts: int = 0  # in a row
    boot_failure: str = ""  # why its processes cannot start, with their last output, until one is ready
    boot_summary: str = ""  # the same in one line
    has_crashed: bool = False  # It has lost a ready process, and has had none since.
    is_tolerated: bool = False  # Its failure to start does not fail the change that it is part of.
    is_scaled_down: bool = False  # It is unwanted for lack of load or room, which no change waits for.
    may_sleep: bool = False

    @property
    def is_removed(self) -> bool:
        """Whether a change to the plan has made it unwanted."""
        return not (self.wanted or self.is_scaled_down)

    @property
    def ready_process(self) -> Process | None:
        return next((process for process in self.processes if process.phase is Phase.READY), None)

    def is_current(self, process: Process) -> bool:
        has_spec = process.spec.identity == self.spec.identity
        return self.wanted and process.active and has_spec and not process.is_outdated

    @property
    def up_to_date(self) -> bool:
        return any(self.is_current(process) and process.phase is Phase.READY for process in self.processes)

    def forget_failures(self) -> None:
        self.failed_starts = 0
        self.boot_failure = ""
        self.has_crashed = False

    def restart(self) -> list[Process]:
        """Has its processes replaced although their spec is unchanged, and returns them."""
        self.may_sleep = False  # A replica that is not needed stops, and starts afresh when it is needed again.
        self.forget_failures()
        self.failures = 0
        self.not_before = 0
        if self.wanted and not self.rollout_pending:
            self.rollout_pending = True
            self.is_tolerated = True  # There is no earlier plan to go back to.
        outdated = [process for process in self.processes if process.phase is not Phase.STOPPING]
        for process in outdated:
            process.is_outdated = True
        return outdated

    def record_failed_start(self, process: Process, end: "Exit") -> None:
        """A signal may have come from outside, so it shows that the process cannot start only if it keeps coming."""
        self.failed_starts += 1
        if process.fatal or end.error_status or self.failed_starts >= _BOOT_ATTEMPTS:
            # Show the last lines of output, unless the process has reported a cause itself.
            lines = [line for line in end.output[-8:] if not process.fatal or process.killed]
            headline = f"{self.spec.name} {self.last_cause}"
            self.boot_failure = "\n  ".join([headline, *lines])
            self.boot_summary = hide(": ".join([headline, *(line.strip() for line in lines[-1:])]))[:_SUMMARY_CHARS]

    def back_off(self, now: float) -> float:
        """Counts a failure, and returns the wait before the restart: none at first, then doubling."""
        self.failures += 1
        longest = _LONGEST_BACKOFF if self.spec.role in ("generator", "engine") else _LONGEST_BACKOFF_ON_PATH
        delay: float = 0 if self.failures == 1 else min(longest, _FIRST_BACKOFF * 2 ** min(self.failures - 2, 16))
        self.not_before = now + delay
        return delay


@dataclass
class ReconcilerState:
    """What a reconciler knows beyond its plan."""

    slots: dict[str, Slot]
    spawn_serial: int
    drained: list[str]
    verdicts: dict[int, EngineVerdict]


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


class CallEngine(NamedTuple):
    """POST to one of an engine's own routes, and report its answer."""

    process: Process
    route: str
    adapter: str = ""
    source: str = ""  # of an adapter that is to be loaded


Action = Spawn | Send | Terminate | Kill | CallEngine
