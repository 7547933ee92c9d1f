"""Keeps one feed of cache events for each worker that has them, and says how to key each model's prompts."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Coroutine, Iterable
from dataclasses import dataclass
from typing import Any

import aiohttp

from coordinator.cache_events.events import Apply, Event, Warn
from coordinator.cache_events.poller import poll
from coordinator.cache_events.tracker import Tracker, key_block_tokens
from coordinator.routing.router import Router
from coordinator.workers.client import EngineClient
from ipc.rundir import RunDir
from ipc.workers import KvEventSource, Worker, WorkerSpec

_FAULT_SECONDS = 60  # how long a fault stays among the warnings

GeneratorFeed = Callable[[WorkerSpec, Apply, Warn], Coroutine[Any, Any, None]]

log = logging.getLogger(__name__)


async def follow_generator(run_dir: RunDir, name: str, apply: Apply, warn: Warn) -> None:
    events, replay = run_dir.zmq_endpoint(f"{name}.events"), run_dir.zmq_endpoint(f"{name}.replay")
    await _follow(KvEventSource(endpoint=events, replay_endpoint=replay), apply, warn)


async def _follow(source: KvEventSource, apply: Apply, warn: Warn) -> None:
    from coordinator.cache_events.subscriber import follow  # A fleet with no such worker never loads ZMQ.

    await follow(source, apply, warn)


@dataclass(frozen=True)
class _Origin:
    """A feed starts afresh when any of this changes."""

    spec: WorkerSpec
    incarnation: int
    source: KvEventSource
    models: tuple[str, ...]  # those whose prompts are keyed by tokens


class _Feed:
    def __init__(self, origin: _Origin, tracker: Tracker) -> None:
        self.origin, self.tracker = origin, tracker
        self.task: asyncio.Task[None] | None = None
        self.fault, self.fault_at = "", 0.0


class CacheEvents:
    def __init__(
        self, router: Router, run_dir: RunDir, on_change: Callable[[], None], session: aiohttp.ClientSession
    ) -> None:
        """`on_change` is called when an event has changed `token_blocks()`."""
        self._router, self._on_change, self._session = router, on_change, session
        # A cluster replaces this, since another node's generators publish only to that node.
        self.generator_feed: GeneratorFeed = lambda spec, apply, warn: follow_generator(
            run_dir, spec.id.rpartition("/")[2], apply, warn
        )
        self._feeds: dict[str, _Feed] = {}
        self._untokenized: list[str] = []
        self._logged: set[str] = set()

    def set_workers(self, workers: Iterable[Worker], tokenized_models: Collection[str]) -> None:
        """Call it after `Router.set_workers`, with the same workers."""
        origins, before = {}, self.token_blocks()
        self._untokenized = []
        for worker in workers:
            spec = worker.spec
            source = KvEventSource() if spec.kind == "generator" else spec.kv_events
            if worker.state == "starting" or not worker.models or not source:
                continue
            models = tuple(model for model in worker.models if spec.kind == "generator" or model in tokenized_models)
            if models:
                origins[spec.id] = _Origin(spec, worker.incarnation, source, models)
            elif source.transport == "zmq" and worker.models[0] not in self._untokenized:
                self._untokenized.append(worker.models[0])
        for name, feed in list(self._feeds.items()):
            if origins.get(name) != feed.origin:
                self._stop(name)
        for name in origins.keys() - self._feeds.keys():
            self._start(origins[name])
        self._log_warnings()
        if self.token_blocks() != before:
            self._on_change()

    def token_blocks(self) -> dict[str, int]:
        """For each model on HTTP engines whose events can be used, the tokens to a block of its keys."""
        return {model: sizes.most_common(1)[0][0] for model, sizes in self._key_blocks().items()}

    def warnings(self) -> list[str]:
        found = [
            f"the cache events of {model} go unused, as it has no entry in `tokenizers`" for model in self._untokenized
        ]
        token_blocks = self.token_blocks()
        for name, feed in sorted(self._feeds.items()):
            size, configured, model = feed.tracker.block_size, feed.origin.source.block_size, feed.origin.models[0]
            if feed.fault and time.monotonic() - feed.fault_at < _FAULT_SECONDS:
                found.append(f"{name}: {feed.fault}")
            if configured and size != configured:
                found.append(f"{name}: block size mismatch: its cache events have {size} tokens, not {configured}")
            if size and model in token_blocks and key_block_tokens(size) != token_blocks[model]:
                found.append(
                    f"{name}: block size mismatch: its cache events have {size} tokens to a block, but {model} "
                    f"is keyed by {token_blocks[model]}; give all its engines one block size"
                )
            elif feed.tracker.mismatched:
                found.append(
                    f"{name}: tokenizer mismatch: the prompts in its cache events are not those routed to it; "
                    f"check that `tokenizers` gives {model} the engine's tokenizer and chat template"
                )
        return found

    def close(self) -> None:
        for name in list(self._feeds):
            self._stop(name)

    def _key_blocks(self) -> dict[str, Counter[int]]:
        sizes: dict[str, Counter[int]] = {}
        for _, feed in sorted(self._feeds.items()):
            if feed.origin.spec.kind == "http" and feed.tracker.block_size > 0:
                for model in feed.origin.models:
                    sizes.setdefault(model, Counter())[key_block_tokens(feed.tracker.block_size)] += 1
        return sizes

    def _start(self, origin: _Origin) -> None:
        spec, source = origin.spec, origin.source
        if (cache := self._router.prefix_index(spec.id)) is None:
            return
        tracker = Tracker(cache, origin.models, source.block_size, own_hashes=spec.kind == "generator")
        feed = self._feeds[spec.id] = _Feed(origin, tracker)

        def apply(events: list[Event]) -> None:
            size, mismatched = tracker.block_size, tracker.mismatched
            for event in events:
                tracker.apply(event)
            if (size, mismatched) != (tracker.block_size, tracker.mismatched):
                self._log_warnings()
                self._on_change()

        def warn(fault: str) -> None:
            if not feed.fault:
                log.warning("%s: %s", spec.id, fault)
                self._logged.add(f"{spec.id}: {fault}")
            feed.fault, feed.fault_at = fault, time.monotonic()

        if spec.kind == "generator":
            reader = self.generator_feed(spec, apply, warn)
        elif source.transport == "trtllm":
            client = EngineClient(self._session, spec)
            reader = poll(client, source.block_size, lambda: self._router.in_flight(spec.id) > 0, apply, warn)
        else:
            reader = _follow(source, apply, warn)
        feed.task = asyncio.create_task(reader)

    def _stop(self, name: str) -> None:
        feed = self._feeds.pop(name)
        if feed.task:
            feed.task.cancel()
        feed.tracker.clear()  # Nothing would remove what it has announced.

    def _log_warnings(self) -> None:
        warnings = self.warnings()
        for warning in warnings:
            if warning not in self._logged:
                log.warning("%s", warning)
        self._logged = set(warnings)
