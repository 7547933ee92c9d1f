"""One coarse timer for every deadline, as a timer per request or per event would cost more than the relay."""

import asyncio
import logging
import time
from collections.abc import Callable

TICK_SECONDS = 0.25
SWEEP_TICKS = 2  # for a check that visits every connection or request

log = logging.getLogger(__name__)


class Clock:
    def __init__(self) -> None:
        self._listeners: list[tuple[int, Callable[[float], None]]] = []
        self._ticks = 0
        self._skipped = False

    def every(self, ticks: int, listener: Callable[[float], None]) -> None:
        """`listener` gets `time.monotonic()`."""
        self._listeners.append((ticks, listener))

    def start(self) -> None:
        asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick, time.monotonic() + TICK_SECONDS)

    def _tick(self, due: float) -> None:
        self.start()
        now = time.monotonic()
        # Skips one tick after a stall of this process, so that peers' messages are read before peers are judged.
        self._skipped = now - due > TICK_SECONDS and not self._skipped
        if self._skipped:
            return
        self._ticks += 1
        for ticks, listener in self._listeners:
            try:
                if self._ticks % ticks == 0:
                    listener(now)
            except Exception:
                log.exception("a deadline check failed")
