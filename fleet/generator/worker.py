"""Joins the proxy's streams, the scheduler, the engine thread and the KV transfers. It runs in the main loop."""

import time
from functools import partial

from fleet.generator.cache_events import CacheEventPublisher
from fleet.generator.engine import Engine
from fleet.generator.engine_thread import EngineThread
from fleet.generator.kv.identity import identify
from fleet.generator.kv.transfers import Transfers
from fleet.generator.mailbox import Mailbox
from fleet.generator.runner import run_step
from fleet.generator.scheduling.scheduler import Bounds, Scheduler
from fleet.generator.scheduling.sequence import Outlet, Sequence
from fleet.generator.scheduling.step import Outcome
from ipc import metrics
from ipc.child import Child
from ipc.generation.messages import PROXY_SOCKET, End
from ipc.generation.server import GeneratorServer
from ipc.settings.generator import GeneratorSettings

_PUBLISH_SECONDS = 0.02
# Steps that fail with no token in between, after which only a new process can help.
_FAILED_STEPS = 8


class EngineBroken(Exception):
    pass


class Worker:
    def __init__(self, child: Child[GeneratorSettings], engine: Engine, thread: EngineThread, mailbox: Mailbox) -> None:
        settings, boot = child.settings, child.boot
        self._model = settings.model
        self._engine = engine
        self._thread = thread
        self._scheduler = Scheduler(Bounds.of(engine.info, settings.batching, settings.max_context))
        self._sequences: dict[Outlet, Sequence] = {}
        self._failed_steps = 0
        self._transfers = Transfers(
            self._scheduler,
            mailbox,
            identify(settings, engine.info),
            settings.kv_transfer,
            child.run_dir,
            child.counters,
        )
        if settings.role == "context":
            self._transfers.listen(boot.name, boot.slot)
        self._publisher = CacheEventPublisher(child.run_dir, boot.name)
        self._publish_at = 0.0
        self._gauges = child.counters.values
        self._batch_size = child.counters.index(metrics.BATCH_SIZE, boot.name)
        self._cache_use = child.counters.index(metrics.CACHE_USE, boot.name)
        self._end = GeneratorServer(child.run_dir.zmq_endpoint(PROXY_SOCKET), boot.name, boot.spawn_serial)

    @property
    def connected(self) -> bool:
        return self._end.connected

    @property
    def idle(self) -> bool:
        return all(stream.ended for stream in self._sequences)

    def wait(self, timeout: float, *descriptors: int) -> None:
        self._end.wait(timeout, self._publisher.fileno(), *descriptors)

    def turn(self, accepting: bool) -> None:
        for stream in self._end.receive():
            if stream.ended:
                self._forget(stream)
            elif accepting:
                self._start(stream)
            else:
                stream.finish(End.STOPPING, "The generator is stopping.")
        for sequence in self._transfers.take_ended(time.monotonic()):
            self._forget(sequence.stream)
        # The next step starts first, so that the engine computes while the last one's tokens are sent.
        if self._thread.busy_since is None and (step := self._scheduler.plan()):
            self._thread.start(partial(run_step, self._engine, step), self._complete)
        self._end.flush()
        self._report()

    def close(self) -> None:
        for stream in list(self._sequences):
            stream.finish(End.FAILED, "The generator was stopped.")
            self._forget(stream)
        self._end.close()
        self._transfers.close()
        self._publisher.close()

    def _start(self, stream: Outlet) -> None:
        sequence = Sequence(stream, self._model)
        if refusal := self._scheduler.refusal(sequence):
            stream.finish(*refusal)
            return
        self._sequences[stream] = sequence
        if stream.submit.transfer:
            self._transfers.add(sequence, stream.submit.transfer, time.monotonic())
        else:
            self._scheduler.add(sequence)

    def _forget(self, stream: Outlet) -> None:
        if sequence := self._sequences.pop(stream, None):
            self._scheduler.remove(sequence)
            self._transfers.remove(sequence)

    def _complete(self, outcome: Outcome) -> None:
        for sequence in self._scheduler.complete(outcome):
            self._forget(sequence.stream)
        if outcome.sampled or outcome.saved:
            self._failed_steps = 0
        elif outcome.failed:
            self._failed_steps += 1
            if self._failed_steps >= _FAILED_STEPS:
                raise EngineBroken(f"the engine has failed {_FAILED_STEPS} steps in a row")

    def _report(self) -> None:
        cache, now = self._scheduler.cache, time.monotonic()
        self._gauges[self._batch_size] = float(self._scheduler.batch_size)
        self._gauges[self._cache_use] = len(cache) / (cache.capacity or 1)
        # Steps can be far more frequent than routing needs news; before a sleep, nothing is held back.
        if (now >= self._publish_at or self._thread.busy_since is None) and (events := cache.take_events()):
            self._publish_at = now + _PUBLISH_SECONDS
            self._publisher.publish(events)
        self._publisher.answer_replays()
