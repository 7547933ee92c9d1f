"""Joins the proxy's streams, a task's runner and the engine thread. It runs in the main loop."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

import msgspec

from fleet.generator.cache_events import CacheEventPublisher
from fleet.generator.call_queue import CallQueue
from fleet.generator.core import EngineBroken
from fleet.generator.engine_thread import EngineThread
from fleet.generator.task_engine import Refusal
from ipc import metrics
from ipc.child import Child
from ipc.generation.messages import PROXY_SOCKET, End
from ipc.generation.server import GeneratorServer, ServerStream
from ipc.settings.generator import GeneratorSettings

# The process exits after this many steps in a row have failed.
_FAILED_STEPS = 8

log = logging.getLogger(__name__)

# Has the main loop make a call from the middle of a step, and restarts the step's time limit.
Report = Callable[[Callable[[], None]], None]


class Step(NamedTuple):
    """One call of the engine."""

    streams: Collection[ServerStream]  # They fail if `compute` raises.
    size: int  # inputs in the batch
    # Runs on the engine thread. The main loop then calls what it returns.
    compute: Callable[[Report], Callable[[], None]]


class TaskRunner(ABC):
    """Queues one task's requests, and makes steps of them. It forgets a stream that has ended, from whichever side."""

    @property
    @abstractmethod
    def idle(self) -> bool: ...

    @abstractmethod
    def add(self, stream: ServerStream) -> None:
        """Raises `Refusal`, or `msgspec.DecodeError` for a malformed payload."""

    @abstractmethod
    def remove(self, stream: ServerStream) -> None: ...

    @abstractmethod
    def plan(self) -> Step | None:
        """The next step. It is asked for only while no other runs."""

    def tick(self) -> None:  # noqa: B027
        """Called in every turn of the main loop, and so about once a second at least."""


class TaskCore:
    """Takes streams from the proxy, runs the runner's steps, and sends the results back."""

    def __init__(
        self, child: Child[GeneratorSettings], task: str, runner: TaskRunner, thread: EngineThread, main_loop: CallQueue
    ) -> None:
        boot = child.boot
        self._runner = runner
        self._thread = thread
        self._main_loop = main_loop
        self._failed_steps = 0
        self._gauges = child.counters.values
        self._batch_size = child.counters.index(metrics.BATCH_SIZE, boot.name)
        # The coordinator follows every generator's cache events. These say that nothing is cached.
        self._publisher = CacheEventPublisher(child.run_dir, boot.name)
        self._server = GeneratorServer(child.run_dir.zmq_endpoint(PROXY_SOCKET), boot.name, boot.spawn_serial, task)

    @property
    def connected(self) -> bool:
        return self._server.connected

    @property
    def idle(self) -> bool:
        return self._runner.idle

    def wait(self, timeout: float, *descriptors: int) -> None:
        self._server.wait(timeout, self._publisher.fileno(), *descriptors)

    def run_once(self, accepting: bool) -> None:
        for stream in self._server.receive():
            if stream.ended:
                self._runner.remove(stream)
            elif accepting:
                self._add(stream)
            else:
                stream.finish(End.STOPPING, "The generator is stopping.")
        step = None
        if self._thread.busy_since is None:
            step = self._runner.plan()
            self._gauges[self._batch_size] = float(step.size if step else 0)
        self._runner.tick()
        # Flush first, so that a frontend knows which request had started if the step ends the process.
        self._server.flush()
        if step:
            self._thread.start(partial(_compute, step, self._report), partial(self._complete, step))
        self._publisher.answer_replays()

    def close(self) -> None:
        """The frontends learn from the proxy that the remaining streams are lost."""
        self._server.close()
        self._publisher.close()

    def _add(self, stream: ServerStream) -> None:
        try:
            self._runner.add(stream)
        except Refusal as refusal:
            stream.finish(refusal.end, str(refusal))
        except msgspec.DecodeError as error:
            stream.finish(End.REJECTED, f"This generator cannot read the request: {error}.")

    def _report(self, call: Callable[[], None]) -> None:
        self._main_loop.post(self._on_report, call)

    def _on_report(self, call: Callable[[], None]) -> None:
        self._thread.busy_since = time.monotonic()
        call()

    def _complete(self, step: Step, deliver: Callable[[], None] | None) -> None:
        if deliver:
            self._failed_steps = 0
            deliver()
            return
        for stream in step.streams:
            stream.finish(End.FAILED, "The engine failed; the generator's log has the cause.")
            self._runner.remove(stream)
        self._failed_steps += 1
        if self._failed_steps >= _FAILED_STEPS:
            raise EngineBroken(f"the engine has failed {_FAILED_STEPS} steps in a row")


def _compute(step: Step, report: Report) -> Callable[[], None] | None:
    try:
        return step.compute(report)
    except Exception:
        log.exception("the engine failed")
        return None
