"""Health, with no I/O: two small machines that take events and the time.

`Liveness` says whether an engine's process is there. It is shared by the engine's DP ranks.

    starting --probe passes--> healthy --refused connection, or missed probes and no output--> unhealthy
                                  ^-------------------------- probe passes -----------------------'

`CircuitBreaker` keeps out one worker whose engine is there while its requests keep failing.
"""

from typing import Literal

PROBE_SECONDS = 1.0
# An engine is taken for dead once it has missed this many probes in a row and shown no life for this long.
MISSES = 2
QUIET_SECONDS = 4.0
_FAST_PROBES = 40
MIN_PROBE_TIMEOUT = 2.0
MAX_PROBE_TIMEOUT = 25.0  # SGLang gives up on its own check after 20 s.

FAILURES_TO_TRIP = 5
FIRST_EJECTION_SECONDS = 5.0
MAX_EJECTION_SECONDS = 60.0


class Liveness:
    def __init__(self, state: Literal["starting", "healthy", "unhealthy"], now: float, silent: bool = False) -> None:
        self.state = state
        self.cause = ""  # why it is not healthy
        self._alive_at = now
        self._misses = 0
        self._latency = 0.0
        self._refusing, self._silent = False, silent

    @property
    def unresponsive(self) -> bool:
        """It gives no answer at all, so the requests that it holds will get none either."""
        return self.state == "unhealthy" and self._silent

    @property
    def probe_timeout(self) -> float:
        """Follows the engine's own pace: some generate a token for each probe, which takes seconds."""
        if self.state != "healthy":
            return MAX_PROBE_TIMEOUT
        return min(max(3 * self._latency, MIN_PROBE_TIMEOUT), MAX_PROBE_TIMEOUT)

    @property
    def probe_interval(self) -> float:
        """Short for a while after a miss, to settle the doubt and to see a quick return."""
        return PROBE_SECONDS / 4 if 0 < self._misses <= _FAST_PROBES else PROBE_SECONDS

    def needs_probe(self, now: float) -> bool:
        """Recent output has already said all that a probe could."""
        return self.state != "healthy" or now - self._alive_at >= PROBE_SECONDS * 0.9

    def probe_passed(self, latency: float, now: float) -> None:
        self._latency, self._refusing = latency, False
        self._revive(now)

    def probe_missed(self, cause: str, now: float, silent: bool = False) -> None:
        """A time-out (`silent`) or a 5xx, which a busy engine gives too."""
        self._misses, self._silent = self._misses + 1, silent
        if self.state != "healthy":
            self.cause = cause
        elif self._misses >= MISSES and now - self._alive_at >= QUIET_SECONDS:
            self.state, self.cause = "unhealthy", cause

    def refused(self, cause: str) -> None:
        self.cause, self._refusing, self._misses = cause, True, self._misses + 1
        if self.state == "healthy":
            self.state = "unhealthy"

    def produced(self, now: float) -> None:
        # An engine that has closed its listener still finishes its streams, so output does not undo a refusal.
        if self.state != "starting" and not self._refusing:
            self._revive(now)

    def _revive(self, now: float) -> None:
        self.state, self.cause, self._alive_at, self._misses = "healthy", "", now, 0
        self._silent = False


class CircuitBreaker:
    """After its time on the bench a worker is on trial: one more failure sends it back for twice as long."""

    def __init__(self) -> None:
        self.ejected_until: float | None = None
        self._failures = 0
        self._ejection_seconds = FIRST_EJECTION_SECONDS

    def succeeded(self) -> None:
        self._failures, self._ejection_seconds = 0, FIRST_EJECTION_SECONDS

    def failed(self, now: float) -> bool:
        """True when this failure benches the worker."""
        if self.ejected_until is not None:
            return False
        self._failures += 1
        if self._failures < FAILURES_TO_TRIP:
            return False
        self.ejected_until = now + self._ejection_seconds
        self._ejection_seconds = min(2 * self._ejection_seconds, MAX_EJECTION_SECONDS)
        return True

    def release(self, now: float) -> bool:
        """True when its time on the bench has just ended."""
        if self.ejected_until is None or now < self.ejected_until:
            return False
        self.ejected_until = None
        return True
