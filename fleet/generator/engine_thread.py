"""The one thread that calls the engine, so that the main loop stays responsive during a long step."""

import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

from fleet.generator.call_queue import CallQueue

T = TypeVar("T")


class EngineThread:
    """Runs one job at a time, and posts its result to the main loop."""

    def __init__(self, main_loop: CallQueue) -> None:
        self.busy_since: float | None = None
        self._main_loop = main_loop
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Callable[[Any], None]]] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="engine", daemon=True)
        self._thread.start()

    @property
    def ident(self) -> int:
        return self._thread.ident or 0

    def start(self, job: Callable[[], T], then: Callable[[T], None]) -> None:
        """Runs `job`. The main loop then calls `then(result)`, or raises the job's exception."""
        self.busy_since = time.monotonic()
        self._jobs.put((job, then))

    def _work(self) -> None:
        while True:
            job, then = self._jobs.get()
            try:
                self._main_loop.post(self._finish, then, job())
            except BaseException as error:
                self._main_loop.post(_raise, error)

    def _finish(self, then: Callable[[T], None], result: T) -> None:
        self.busy_since = None
        then(result)


def _raise(error: BaseException) -> None:
    raise error
