"""Keeps out a worker whose engine passes its checks while its requests keep failing. No I/O."""

FAILURES_TO_TRIP = 5
FIRST_EJECTION_SECONDS = 5.0
MAX_EJECTION_SECONDS = 60.0


class CircuitBreaker:
    """After an ejection the breaker is half open: one more failure ejects the worker again, for twice as long."""

    def __init__(self) -> None:
        self.ejected_until: float | None = None
        self._failures = 0
        self._ejection_seconds = FIRST_EJECTION_SECONDS

    @property
    def tripped(self) -> bool:
        """It is open or half open."""
        return self._failures >= FAILURES_TO_TRIP

    def succeeded(self) -> None:
        self._failures = 0
        self._ejection_seconds = FIRST_EJECTION_SECONDS

    def failed(self, now: float) -> bool:
        """True when this failure ejects the worker."""
        if self.ejected_until is not None:
            return False
        self._failures += 1
        if not self.tripped:
            return False
        self.ejected_until = now + self._ejection_seconds
        self._ejection_seconds = min(2 * self._ejection_seconds, MAX_EJECTION_SECONDS)
        return True

    def release(self, now: float) -> bool:
        """True when the ejection has just ended."""
        if self.ejected_until is None or now < self.ejected_until:
            return False
        self.ejected_until = None
        return True
