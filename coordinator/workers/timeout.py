"""A timeout that does not charge an engine for the time in which the coordinator itself was stalled."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

# Well over the turns of the event loop that a request needs to connect, to be sent and to be read.
_STEPS = 20


class StallProofTimeout:
    """Counts down in steps. A stall delays one step, however long it is, and the loop runs between any two."""

    def __init__(self, seconds: float) -> None:
        self.stalled_seconds = 0.0  # how late the steps so far have been, in all
        self._step_seconds = seconds / _STEPS
        self._loop = asyncio.get_running_loop()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Raises `TimeoutError`."""
        async with asyncio.timeout(None) as timeout:
            self._timeout = timeout
            self._schedule(_STEPS)
            try:
                yield
            finally:
                self._timer.cancel()

    def _schedule(self, steps: int) -> None:
        due_at = self._loop.time() + self._step_seconds
        self._timer = self._loop.call_at(due_at, self._step, due_at, steps - 1)

    def _step(self, due_at: float, steps_left: int) -> None:
        now = self._loop.time()
        self.stalled_seconds += now - due_at
        if steps_left:
            self._schedule(steps_left)
        else:
            self._timeout.reschedule(now)
