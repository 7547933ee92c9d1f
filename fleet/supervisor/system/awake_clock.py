"""The supervisor's clock."""

import time

TICK_SECONDS = 0.25  # The supervisor reads the clock at least this often.
_SUSPENDED_SECONDS = 1.0  # A longer gap between two readings of the clock was a suspension.


class AwakeClock:
    """A clock that skips the time in which the supervisor was suspended, so that no child is taken for hung."""

    def __init__(self, now: float = 0.0) -> None:
        self._now = now
        self._read_at = time.monotonic()

    def __call__(self) -> float:
        read_at = time.monotonic()
        elapsed = read_at - self._read_at
        # A suspension counts as one tick, so that deadlines still pass if the supervisor is always this late.
        self._now += elapsed if elapsed <= _SUSPENDED_SECONDS else TICK_SECONDS
        self._read_at = read_at
        return self._now
