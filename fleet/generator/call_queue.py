"""How other threads hand work to the main loop, which alone touches the scheduler and the streams."""

import os
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import ParamSpec

P = ParamSpec("P")


class CallQueue:
    """Calls that wait for the main loop. The descriptor is readable while there are any."""

    def __init__(self) -> None:
        self._calls: deque[Callable[[], object]] = deque()
        self._descriptor = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)

    def fileno(self) -> int:
        return self._descriptor

    def post(self, function: Callable[P, object], *arguments: P.args, **keywords: P.kwargs) -> None:
        """Queues a call. Safe from any thread, and from a signal handler."""
        self._calls.append(partial(function, *arguments, **keywords))
        os.eventfd_write(self._descriptor, 1)

    def run(self) -> None:
        try:
            os.eventfd_read(self._descriptor)
        except BlockingIOError:
            return
        for _ in range(len(self._calls)):
            self._calls.popleft()()
