"""Keeps limits and drains exact while a coordinator does not yet know all the load. No I/O."""

import asyncio
from collections.abc import Callable, Iterable

from coordinator.core.link import FrontendId

# How long a coordinator that takes over, or has stalled, waits for frontends to declare their load.
GRACE_SECONDS = 2.0


class AdmissionGate:
    """Pauses selections while a limit is configured and some frontend has not declared its load."""

    def __init__(self, has_limits: Callable[[], bool]) -> None:
        self._has_limits = has_limits
        self._grace_ends: float | None = None
        self.undeclared: set[FrontendId] = set()
        self.paused = False
        self.opened = asyncio.Event()  # set while it is not paused
        self.opened.set()
        self.on_open: Callable[[], None] = lambda: None

    @property
    def in_grace_period(self) -> bool:
        return self._grace_ends is not None

    def expect(self, frontends: Iterable[FrontendId], now: float) -> None:
        """Waits for these frontends too, and starts the grace period again."""
        self.undeclared.update(frontends)
        self._grace_ends = now + GRACE_SECONDS
        self._update()

    def declared(self, frontend: FrontendId | None) -> None:
        self.undeclared.discard(frontend)
        self._update()

    def set_local_frontends(self, serving: set[FrontendId]) -> None:
        """Stops waiting for this node's frontends that have exited."""
        self.undeclared = {one for one in self.undeclared if one.node is not None or one in serving}
        self._update()

    def expire(self, now: float) -> bool:
        """Gives up on the remaining frontends once the grace period is over. True when it has just ended."""
        if self._grace_ends is None or now < self._grace_ends:
            return False
        self._grace_ends = None
        self.undeclared.clear()
        self._update()
        return True

    def _update(self) -> None:
        self.paused = bool(self.undeclared) and self._has_limits()
        if self.paused:
            self.opened.clear()
        elif not self.opened.is_set():
            self.opened.set()
            self.on_open()
