"""One coarse timer for every deadline, as a timer per request or per event would cost more than the relay."""

import asyncio
import logging
import time
from collections.abc import Callable

TICK_SECONDS = 0.25
NEVER = float("inf")

log = logging.getLogger(__name__)


class Clock:
    def __init__(self) -> None:
        self._listeners: list[Callable[[float], None]] = []
        self._skipped = False

    def every_tick(self, listener: Callable[[float], None]) -> None:
        """`listener` gets `time.monotonic()`."""
        self._listeners.append(listener)

    def start(self) -> None:
        asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick, time.monotonic() + TICK_SECONDS)

    def _tick(self, due: float) -> None:
        self.start()
        now = time.monotonic()
        # After a stall of our own, peers only look silent: read what they sent before judging them.
        self._skipped = now - due > TICK_SECONDS and not self._skipped
        if not self._skipped:
            for listener in self._listeners:
                try:
                    listener(now)
                except Exception:
                    log.exception("a deadline check failed")
