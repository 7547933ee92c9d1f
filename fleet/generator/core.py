"""Joins the proxy's streams, the scheduler, the engine thread and the KV transfers. It runs in the main loop."""

import time
from functools import partial
from pathlib import Path

import msgspec

from fleet.generator.cache_events import CacheEventPublisher
from fleet.generator.call_queue import CallQueue
from fleet.generator.engine import Engine
from fleet.generator.engine_thread import EngineThread
from fleet.generator.grammar.compiler import GrammarCompiler, Job, Outcome, Refusal
from fleet.generator.kv.identity import identify
from fleet.generator.kv.manager import TransferManager
from fleet.generator.runner import run_step
from fleet.generator.scheduling.scheduler import Scheduler, SchedulerLimits
from fleet.generator.scheduling.sequence import OutputStream, Sequence
from fleet.generator.scheduling.step import StepResult
from ipc import metrics
from ipc.child import Child
from ipc.generation.messages import PROXY_SOCKET, End
from ipc.generation.server import GeneratorServer
from ipc.settings.generator import GeneratorSettings

_PUBLISH_SECONDS = 0.02
# The process exits after this many steps in a row have failed without yielding a token.
_FAILED_STEPS = 8


class EngineBroken(Exception):
    """The engine is stuck or keeps failing, so the process must be replaced."""


class GeneratorCore:
    """Takes streams from the proxy, runs the scheduler's steps, and sends the tokens back."""

    def __init__(
        self, child: Child[GeneratorSettings], engine: Engine, thread: EngineThread, main_loop: CallQueue
    ) -> None:
        settings = child.settings
        boot = child.boot
        self._model = settings.model
        self._engine = engine
        self._thread = thread
        self._scheduler = Scheduler(SchedulerLimits.of(engine.info, settings.batching, settings.max_context))
        self._sequences: dict[OutputStream, Sequence] = {}
        self._failed_steps = 0
        self._grammars = GrammarCompiler(Path(settings.directory), engine.info.vocab_size, main_loop)
        self._transfers = TransferManager(
            self._scheduler,
            main_loop,
            identify(settings, engine.info),
            settings.kv_transfer,
            child.run_dir,
            child.counters,
            engine.info.page_device,
        )
        if settings.role == "context":
            self._transfers.listen(boot.name, boot.slot)
        self._publisher = CacheEventPublisher(child.run_dir, boot.name)
        self._publish_at = 0.0
        self._gauges = child.counters.values
        self._batch_size = child.counters.index(metrics.BATCH_SIZE, boot.name)
        self._cache_use = child.counters.index(metrics.CACHE_USE, boot.name)
        self._server = GeneratorServer(child.run_dir.zmq_endpoint(PROXY_SOCKET), boot.name, boot.spawn_serial)

    @property
    def connected(self) -> bool:
        return self._server.connected

    @property
    def idle(self) -> bool:
        return all(stream.ended for stream in self._sequences)

    def wait(self, timeout: float, *descriptors: int) -> None:
        self._server.wait(timeout, self._publisher.fileno(), *descriptors)

    def run_once(self, accepting: bool) -> None:
        for stream in self._server.receive():
            if stream.ended:
                self._remove(stream)
            elif accepting:
                self._start(stream)
            else:
                stream.finish(End.STOPPING, "The generator is stopping.")
        for sequence in self._transfers.take_ended(time.monotonic()):
            self._remove(sequence.stream)
        # Start the next step before the flush, so that the engine computes while the last step's tokens are sent.
        if self._thread.busy_since is None and (step := self._scheduler.plan()):
            self._thread.start(partial(run_step, self._engine, step), self._complete)
        self._server.flush()
        self._publish()

    def close(self) -> None:
        for stream in list(self._sequences):
            stream.finish(End.FAILED, "The generator was stopped.")
            self._remove(stream)
        self._server.close()
        self._transfers.close()
        self._grammars.close()
        self._publisher.close()

    def _start(self, stream: OutputStream) -> None:
        try:
            sequence = Sequence(stream, self._model)
        except msgspec.DecodeError as error:
            stream.finish(End.REJECTED, f"This generator cannot read the request's constraints: {error}.")
            return
        self._sequences[stream] = sequence
        transfer = stream.submit.transfer
        # The prefill side of a transfer samples nothing, and so needs no grammar.
        if sequence.grammar and not (transfer and transfer.leg == "prefill"):
            then = partial(self._on_compiled, sequence)
            self._grammars.compile(Job(sequence.grammar, stream.submit.output, lambda: not sequence.removed, then))
        else:
            self._schedule(sequence)

    def _on_compiled(self, sequence: Sequence, outcome: Outcome) -> None:
        if sequence.removed:
            return
        if isinstance(outcome, Refusal):
            self._refuse(sequence.stream, *outcome)
        else:
            sequence.sampler.matcher = outcome
            self._schedule(sequence)

    def _schedule(self, sequence: Sequence) -> None:
        stream = sequence.stream
        if early_end := self._scheduler.early_end(sequence):
            self._refuse(stream, *early_end)
        elif stream.submit.transfer:
            self._transfers.add(sequence, stream.submit.transfer, time.monotonic())
        else:
            self._scheduler.add(sequence)

    def _refuse(self, stream: OutputStream, end: End, error: str) -> None:
        stream.finish(end, error)
        self._remove(stream)

    def _remove(self, stream: OutputStream) -> None:
        if sequence := self._sequences.pop(stream, None):
            self._scheduler.remove(sequence)
            self._transfers.remove(sequence)

    def _complete(self, result: StepResult) -> None:
        for sequence in self._scheduler.complete(result):
            self._remove(sequence.stream)
        if result.sampled or result.saved:
            self._failed_steps = 0
        elif result.failed:
            self._failed_steps += 1
            if self._failed_steps >= _FAILED_STEPS:
                raise EngineBroken(f"the engine has failed {_FAILED_STEPS} steps in a row")

    def _publish(self) -> None:
        cache = self._scheduler.cache
        now = time.monotonic()
        self._gauges[self._batch_size] = float(self._scheduler.batch_size)
        self._gauges[self._cache_use] = len(cache) / (cache.capacity or 1)
        # Batch cache events while the engine is busy, since steps can be very short. Send them at once when it idles.
        if (now >= self._publish_at or self._thread.busy_since is None) and (events := cache.take_events()):
            self._publish_at = now + _PUBLISH_SECONDS
            self._publisher.publish(events)
        self._publisher.answer_replays()
