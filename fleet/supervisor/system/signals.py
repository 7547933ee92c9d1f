"""The signals that an operator sends. A handler only enqueues its signal, and the supervisor's loop acts on it."""

import asyncio
import os
import signal
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def block_signals() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)


class Signals:
    """The signals are blocked from the start of the process until `accept`, so none is lost and none kills it."""

    def __init__(self, on_signal: Callable[[], None]) -> None:
        self._on_signal = on_signal
        self._received: deque[int] = deque()
        self._loop = asyncio.get_running_loop()
        # Only the main thread may take a signal, or `hold` could miss one.
        self._loop.set_default_executor(ThreadPoolExecutor(initializer=block_signals))

    def accept(self) -> None:
        for number in _SIGNALS:
            signal.signal(number, self._enqueue)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)

    def take(self) -> Iterator[int]:
        while self._received:
            yield self._received.popleft()

    def hold(self) -> None:
        """Leaves the signals pending in the kernel, with those not yet taken. There they outlast an exec."""
        block_signals()
        for number in self.take():
            os.kill(os.getpid(), number)

    def _enqueue(self, number: int, frame: object) -> None:
        self._received.append(number)
        self._loop.call_soon_threadsafe(self._on_signal)
