"""The generator as a child of the supervisor: it loads the engine, serves, and drains."""

import gc
import logging
import os
import select
import signal
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NoReturn, TypeVar

from fleet.generator.call_queue import CallQueue
from fleet.generator.core import EngineBroken, GeneratorCore
from fleet.generator.engine_thread import EngineThread
from fleet.generator.engines.catalog import engine_for
from fleet.generator.errors import ModelError, first_line
from fleet.generator.loading import load_engine, load_runner
from fleet.generator.tasks.core import TaskCore
from ipc.child import EXIT_CANNOT_BOOT, CannotBoot, Child, Drain, Leaving, Progress, Ready
from ipc.child_output import finish_output
from ipc.generation.messages import GENERATE
from ipc.generation.tasks import IMAGE, VIDEO, task_of
from ipc.settings.generator import GeneratorSettings

T = TypeVar("T")
# A pipeline's steps, and the decoding after them, may take this many times `batching.step_timeout`.
_PIPELINE_STEP_FACTOR = 20

log = logging.getLogger(__name__)


def main() -> NoReturn:
    _Process(Child(GeneratorSettings)).run()


def _exit(code: int) -> NoReturn:
    # Skip the interpreter's shutdown. It would destroy the runtime while the engine thread may still be using it.
    logging.shutdown()
    finish_output()
    os._exit(code)


class _Process:
    def __init__(self, child: Child[GeneratorSettings]) -> None:
        self._child = child
        self._main_loop = CallQueue()
        self._thread = EngineThread(self._main_loop)
        self._drain_deadline: float | None = None
        self._task = task_of(Path(child.settings.directory))
        factor = _PIPELINE_STEP_FACTOR if self._task in (IMAGE, VIDEO) else 1
        self._step_timeout = factor * child.settings.batching.step_timeout
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self._main_loop.post(self._leave))

    def run(self) -> NoReturn:
        try:
            core = self._boot()
        except ModelError as error:
            self._cannot_boot(str(error))
        except Exception as error:
            log.exception("could not start")
            engine = engine_for(self._child.settings.engine, self._task)
            self._cannot_boot(f"the {engine} engine failed: {type(error).__name__}: {first_line(error)}")
        gc.freeze()
        try:
            self._serve(core)
        except EngineBroken as error:
            log.error("%s", error)
        except BaseException:
            log.exception("crashed")
        else:
            _exit(0)
        _exit(1)

    def _cannot_boot(self, cause: str) -> NoReturn:
        self._child.send(CannotBoot(cause))
        _exit(EXIT_CANNOT_BOOT)

    def _boot(self) -> GeneratorCore | TaskCore:
        settings = self._child.settings
        if self._task == GENERATE:
            engine = self._load(partial(load_engine, settings))
            return GeneratorCore(self._child, engine, self._thread, self._main_loop)
        runner = self._load(partial(load_runner, settings, self._task))
        return TaskCore(self._child, self._task, runner, self._thread, self._main_loop)

    def _load(self, load: Callable[[Callable[[str], None]], T]) -> T:
        """Calls `load(report_progress)` on the engine thread."""

        def report(text: str) -> None:
            self._main_loop.post(self._child.send, Progress(text))

        loaded: list[T] = []
        self._thread.start(partial(load, report), loaded.append)
        while not loaded:
            timeout = self._child.beat()
            select.select([self._child.fileno(), self._main_loop.fileno()], [], [], timeout)
            self._handle_control()
            if self._drain_deadline is not None:
                _exit(0)
        return loaded[0]

    def _serve(self, core: GeneratorCore | TaskCore) -> None:
        ready = False
        while True:
            self._handle_control()
            core.run_once(accepting=self._drain_deadline is None)
            if core.connected and not ready:
                ready = True
                self._child.send(Ready())
            now = time.monotonic()
            self._check_step_timeout(now)
            timeout = self._child.beat()
            if self._drain_deadline is not None:
                if core.idle or now >= self._drain_deadline:
                    return core.close()
                timeout = min(timeout, self._drain_deadline - now)
            core.wait(timeout, self._child.fileno(), self._main_loop.fileno())

    def _handle_control(self) -> None:
        for message in self._child.receive():
            if isinstance(message, Drain):
                self._drain(message.timeout)
        self._main_loop.run()

    def _leave(self) -> None:
        self._child.send(Leaving())
        self._drain(self._child.settings.drain_timeout)

    def _drain(self, timeout: float) -> None:
        ends = time.monotonic() + timeout
        self._drain_deadline = min(ends, self._drain_deadline or ends)

    def _check_step_timeout(self, now: float) -> None:
        """Raises if a step has timed out. The supervisor cannot notice that, as heartbeats go on during a step."""
        limit = self._step_timeout
        since = self._thread.busy_since
        if since is not None and now - since > limit:
            traceback.print_stack(sys._current_frames().get(self._thread.ident))
            raise EngineBroken(f"the engine is stuck: one step has taken over {limit:g} s (batching.step_timeout)")
