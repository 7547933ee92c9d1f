"""Tells a hung engine from a busy one and from a paused one. No I/O: events and the time go in.

There are four kinds of evidence:

- a probe, once a second, shows that the HTTP server answers;
- a deep check, on engines that have one, shows that the scheduler behind the server runs;
- output that reaches a frontend shows both;
- on an engine's own machine, its processes show whether it computes, waits or is stopped.
"""

from enum import Enum, auto
from math import inf
from typing import NamedTuple

from ipc.workers import Activity

PROBE_SECONDS = 1.0
# A check counts as failed after this many misses in a row. One miss may be due to a stall of our own.
MISSES = 2
# Output or a passed probe outweighs misses for this long.
QUIET_SECONDS = 4.0
MIN_PROBE_TIMEOUT = 2.0
DEEP_CHECK_TIMEOUT = 3.5
# For an engine that has already failed, so that unanswered connections do not pile up in its backlog.
LONG_TIMEOUT = 25.0
# How long CPU use excuses unanswered probes, which one whole reply can block, and deep checks, which one step can.
MAX_REPLY_SECONDS = 1800.0
MAX_STEP_SECONDS = 300.0

_FAST_PROBES = 40
_IDLE_DEEP_CHECK_SECONDS = 5.0
_WAITING_DEEP_CHECK_SECONDS = 2.0
# How long a verdict waits for the first sample of the engine's processes, and how long CPU use in one sample counts.
_SAMPLE_SECONDS = 5.0


class Condition(Enum):
    STARTING = auto()
    HEALTHY = auto()
    BUSY = auto()  # It computes and answers no check. It gets new requests only if no other worker can take them.
    UNAVAILABLE = auto()  # It gets no new requests, but may finish those that it holds.
    PAUSED = auto()  # Its requests move elsewhere.
    FAILED = auto()  # It says that it is dead, and ends its requests itself. It is restarted.
    HUNG = auto()  # Its requests move elsewhere, and it is restarted.


class Miss(Enum):
    """How a probe or a deep check did not pass."""

    REFUSED = auto()
    SILENT = auto()
    ERROR = auto()  # a 5xx, or a broken reply
    PAUSED = auto()  # The engine says that it takes no requests on purpose.
    UNSENT = auto()  # The coordinator lacks what it takes to ask, which says nothing of the engine.


class Load(NamedTuple):
    requests: int = 0
    streams: int = 0  # those of the requests that have had a first token


class EngineHealth:
    """The health of one server, which its DP ranks share. Call `update` after any event, and once a second."""

    def __init__(self, now: float, *, supervised: bool = False, observable: bool = False) -> None:
        """`observable`: samples of the engine's processes can be expected."""
        self.condition = Condition.STARTING
        self.cause = ""  # why it is not healthy
        self.activity: Activity | None = None  # None: no sample since the engine last showed progress
        self.has_long_steps = False  # If so, a step counts as computing unless its processes show otherwise.
        self._supervised = supervised
        self._observable = observable
        self._started = False
        self._load = Load()

        self._probe_fault: Miss | None = None
        self._probe_cause = ""
        self._probe_misses = 0
        self._latency = 0.0
        self._deep_fault: Miss | None = None
        self._deep_cause = ""
        self._deep_misses = 0

        self._alive_at = now  # a passed probe, or any output
        self._progress_at = now  # any output, or a moment with no request
        self._streamed_at = -inf
        self._scheduler_ran_at = now  # a passed deep check, or streamed output
        self._deep_checked_at = -inf
        self._fault_at = now
        self._computed_at = -inf

    def restore(self, healthy: bool, unresponsive: bool) -> None:
        """Starts from the previous coordinator's verdict, until our own checks give one."""
        self._started = True
        self._probe_fault = None if healthy else Miss.ERROR
        # It may be hung or paused. Taking it for paused keeps it out, and restarts nothing.
        self._deep_fault = Miss.PAUSED if unresponsive else None
        self.update(Load(), self._alive_at)

    # What to do next

    @property
    def answers_probes(self) -> bool:
        return self._started and self._probe_fault in (None, Miss.PAUSED)

    @property
    def silent(self) -> bool:
        return Miss.SILENT in (self._probe_fault, self._deep_fault)

    @property
    def probe_timeout(self) -> float:
        """Follows the engine's own pace: some generate a token for each probe, which takes seconds."""
        if not self.answers_probes:
            return LONG_TIMEOUT
        return min(max(3 * self._latency, MIN_PROBE_TIMEOUT), LONG_TIMEOUT)

    @property
    def probe_interval(self) -> float:
        """Short for a while after a miss, to settle the doubt and to see a quick return."""
        return PROBE_SECONDS / 4 if 0 < self._probe_misses <= _FAST_PROBES else PROBE_SECONDS

    @property
    def deep_check_timeout(self) -> float:
        return LONG_TIMEOUT if self._deep_misses >= MISSES else DEEP_CHECK_TIMEOUT

    def needs_probe(self, now: float) -> bool:
        """Recent output makes a probe needless."""
        return not self._started or self._probe_fault is not None or now - self._alive_at >= PROBE_SECONDS * 0.9

    def needs_deep_check(self, now: float, stretch: float = 1) -> bool:
        """`stretch` lengthens only the pause for an engine that is under no suspicion."""
        if self._probe_fault is not Miss.PAUSED and (not self._started or self._server_is_away):
            return False
        if self._deep_fault or self._deep_misses or self._probe_fault:
            return True
        interval = _WAITING_DEEP_CHECK_SECONDS if self.suspect(now) else _IDLE_DEEP_CHECK_SECONDS * stretch
        return now - max(self._deep_checked_at, self._streamed_at) >= interval

    def suspect(self, now: float) -> bool:
        """There is reason enough for a deep check that makes the engine generate."""
        waiting = self._load.requests > 0 and now - self._progress_at >= _WAITING_DEEP_CHECK_SECONDS
        return waiting or self._deep_misses > 0 or self._probe_fault is Miss.PAUSED

    def needs_sample(self, now: float) -> bool:
        waiting = self._load.requests > 0 and now - self._progress_at >= QUIET_SECONDS
        return self._observable and self._started and (self.silent or waiting or self.activity == "stopped")

    # Events

    def probe_passed(self, latency: float, now: float) -> None:
        if self._probe_fault is Miss.PAUSED:
            self._clear_deep_fault()  # The deep checks that it missed while it was paused say nothing.
        self._started = True
        self._latency = latency
        self._clear_probe_fault(now)

    def probe_missed(self, miss: Miss, cause: str, now: float) -> None:
        if miss is Miss.UNSENT:
            self._probe_cause = self._probe_cause if self._started else cause
            return
        if miss is Miss.PAUSED and self._deep_fault is Miss.SILENT and self._probe_fault is not Miss.PAUSED:
            # An engine may report itself not ready because a deep check timed out. That is no pause.
            self._clear_probe_fault(now)
            return
        self._probe_misses += 1
        self._probe_cause = cause
        confirmed = self._probe_misses >= MISSES and now - self._alive_at >= QUIET_SECONDS
        if miss is not self._probe_fault and (confirmed or self._probe_fault or miss in (Miss.REFUSED, Miss.PAUSED)):
            self._probe_fault = miss
            self._fault_at = now
            if self._server_is_away and self._deep_fault is not Miss.PAUSED:
                self._clear_deep_fault()

    def deep_check_passed(self, now: float) -> None:
        self._deep_checked_at = now
        self._scheduler_ran_at = now
        self._clear_deep_fault()

    def deep_check_missed(self, miss: Miss, cause: str, now: float) -> None:
        self._deep_checked_at = now
        if miss in (Miss.REFUSED, Miss.UNSENT) or self._server_is_away:
            return  # Probes judge the server itself.
        self._deep_misses = 0 if miss is Miss.PAUSED else self._deep_misses + 1
        if miss is Miss.PAUSED or self._deep_misses >= MISSES:
            if miss is not self._deep_fault:
                self._fault_at = now
            self._deep_fault = miss
            self._deep_cause = cause

    def produced(self, now: float, *, streamed: bool) -> None:
        """A stream made progress, or else a request ended well. A route such as `/tokenize` needs no scheduler."""
        self._progress_at = now
        self.activity = None
        if streamed:
            self._streamed_at = now
            self._scheduler_ran_at = now
        # An engine that closes its listener or pauses may still finish its requests, so output does not undo those.
        if self._started and self._probe_fault not in (Miss.REFUSED, Miss.PAUSED):
            self._clear_probe_fault(now)

    def sampled(self, activity: Activity, now: float) -> None:
        if activity == "computing":
            self._computed_at = now
        recently_computing = activity == "idle" and now - self._computed_at < _SAMPLE_SECONDS
        self.activity = "computing" if recently_computing else activity

    def update(self, load: Load, now: float) -> None:
        if not self._load.requests:
            self._progress_at = now
        self._load = load
        if not self.needs_sample(now):
            self.activity = None
        self.condition, self.cause = self._assess(now)

    def _assess(self, now: float) -> tuple[Condition, str]:
        probe_fault = self._probe_fault
        streaming = now - self._streamed_at < QUIET_SECONDS
        deep_fault = None if streaming and self._deep_fault is not Miss.PAUSED else self._deep_fault
        if not self._started:
            return Condition.STARTING, self._probe_cause
        if probe_fault is Miss.REFUSED:
            if self._load.streams and not streaming and now - self._fault_at >= QUIET_SECONDS:
                return Condition.HUNG, f"{self._probe_cause}, and its streams are silent"
            return Condition.UNAVAILABLE, self._probe_cause
        if self.activity == "stopped":
            return Condition.HUNG, "one of its processes is stopped by a signal"
        if probe_fault is Miss.SILENT:
            if self._is_computing(now) and now - self._alive_at < MAX_REPLY_SECONDS:
                return Condition.BUSY, "it answers no probe while it computes"
            supervisor_reports = self._supervised and self.activity not in (None, "unreachable")
            if supervisor_reports and self._load.requests and not self._load.streams:
                # Its one thread may be waiting for a device or a container. If it is hung, the supervisor's own
                # probes restart it, and that moves its requests.
                return Condition.UNAVAILABLE, self._probe_cause
            return Condition.HUNG, self._probe_cause
        if probe_fault is Miss.PAUSED:
            # An engine that is shutting down still finishes its requests, and fails a deep check at once.
            return Condition.PAUSED if deep_fault is Miss.SILENT else Condition.UNAVAILABLE, self._probe_cause
        if deep_fault is Miss.PAUSED:
            return Condition.PAUSED, self._deep_cause
        if deep_fault is Miss.SILENT:
            presumed = self.has_long_steps and self._load.requests > 0 and self.activity in (None, "unknown")
            if (presumed or self._is_computing(now)) and now - self._scheduler_ran_at < MAX_STEP_SECONDS:
                return Condition.BUSY, "it is in a long step"
            return Condition.HUNG, self._deep_cause
        if deep_fault:
            return Condition.FAILED, self._deep_cause
        if probe_fault:
            return Condition.UNAVAILABLE, self._probe_cause
        return Condition.HEALTHY, ""

    def _is_computing(self, now: float) -> bool:
        """It holds a request, and its processes use the CPU or their first sample is still to come."""
        awaiting_sample = self._observable and self.activity is None and now - self._fault_at < _SAMPLE_SECONDS
        return self._load.requests > 0 and (self.activity == "computing" or awaiting_sample)

    @property
    def _server_is_away(self) -> bool:
        return self._probe_fault in (Miss.REFUSED, Miss.SILENT)

    def _clear_probe_fault(self, now: float) -> None:
        self._probe_fault = None
        self._probe_misses = 0
        self._alive_at = now

    def _clear_deep_fault(self) -> None:
        self._deep_fault = None
        self._deep_misses = 0
