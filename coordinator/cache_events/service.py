"""Keeps one feed of cache events for each worker that has them, and says how to key each model's prompts."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Coroutine, Iterable
from dataclasses import dataclass
from typing import Any

import aiohttp

from coordinator.cache_events.dialects import follow_engine, subscribe
from coordinator.cache_events.events import Apply, Event, Warn
from coordinator.cache_events.tracker import Tracker, key_block_tokens
from coordinator.routing.router import Router
from coordinator.workers.client import EngineClient
from ipc.rundir import RunDir
from ipc.workers import KvEventSource, Worker, WorkerSpec

_FAULT_SECONDS = 60  # how long a fault stays among the warnings

GeneratorFeed = Callable[[WorkerSpec, Apply, Warn], Coroutine[Any, Any, None]]

log = logging.getLogger(__name__)


async def follow_generator(run_dir: RunDir, name: str, apply: Apply, warn: Warn) -> None:
    """Reads the events of one of this node's generators until cancelled."""
    source = KvEventSource(
        endpoint=run_dir.zmq_endpoint(f"{name}.events"), replay_endpoint=run_dir.zmq_endpoint(f"{name}.replay")
    )
    await subscribe(source, apply, warn)


@dataclass(frozen=True)
class _Origin:
    """A feed starts afresh when any of this changes."""

    spec: WorkerSpec
    incarnation: int
    source: KvEventSource
    models: tuple[str, ...]  # those whose prompts are keyed by tokens


@dataclass
class _Feed:
    origin: _Origin
    tracker: Tracker
    task: asyncio.Task[None] | None = None
    fault: str = ""
    fault_at: float = 0.0


class CacheEvents:
    """Feeds each worker's cache events into its index, and reports what keeps them from being used."""

    def __init__(
        self, router: Router, run_dir: RunDir, on_change: Callable[[], None], session: aiohttp.ClientSession
    ) -> None:
        """`on_change` is called when an event has changed `token_blocks()`."""
        self._router = router
        self._on_change = on_change
        self._session = session
        # A cluster replaces this, since another node's generators publish only to that node.
        self.generator_feed: GeneratorFeed = lambda spec, apply, warn: follow_generator(
            run_dir, spec.id.rpartition("/")[2], apply, warn
        )
        self._feeds: dict[str, _Feed] = {}
        self._untokenized: list[str] = []
        self._logged: set[str] = set()

    def set_workers(self, workers: Iterable[Worker], tokenized_models: Collection[str]) -> None:
        """Call it after `Router.set_workers`, with the same workers."""
        origins = {}
        token_blocks = self.token_blocks()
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
        if self.token_blocks() != token_blocks:
            self._on_change()

    def token_blocks(self) -> dict[str, int]:
        """For each model on HTTP engines whose events can be used, the block size that its keys must have."""
        return {model: sizes.most_common(1)[0][0] for model, sizes in self._key_block_sizes().items()}

    def warnings(self) -> list[str]:
        found = [
            f"the cache events of {model} go unused, as it has no entry in `tokenizers`" for model in self._untokenized
        ]
        token_blocks = self.token_blocks()
        for name, feed in sorted(self._feeds.items()):
            size = feed.tracker.block_size
            configured = feed.origin.source.block_size
            model = feed.origin.models[0]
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

    def _key_block_sizes(self) -> dict[str, Counter[int]]:
        sizes: dict[str, Counter[int]] = {}
        for _, feed in sorted(self._feeds.items()):
            if feed.origin.spec.kind == "http" and feed.tracker.block_size > 0:
                for model in feed.origin.models:
                    sizes.setdefault(model, Counter())[key_block_tokens(feed.tracker.block_size)] += 1
        return sizes

    def _start(self, origin: _Origin) -> None:
        spec = origin.spec
        source = origin.source
        if (index := self._router.prefix_index(spec.id)) is None:
            return
        tracker = Tracker(index, origin.models, source.block_size, own_hashes=spec.kind == "generator")
        feed = self._feeds[spec.id] = _Feed(origin, tracker)

        def apply(events: list[Event]) -> None:
            before = (tracker.block_size, tracker.mismatched)
            for event in events:
                tracker.apply(event)
            if before != (tracker.block_size, tracker.mismatched):
                self._log_warnings()
                self._on_change()

        def warn(fault: str) -> None:
            if not feed.fault:
                log.warning("%s: %s", spec.id, fault)
                self._logged.add(f"{spec.id}: {fault}")
            feed.fault = fault
            feed.fault_at = time.monotonic()

        if spec.kind == "generator":
            reader = self.generator_feed(spec, apply, warn)
        else:
            client = EngineClient(self._session, spec)
            reader = follow_engine(source, client, lambda: self._router.in_flight(spec.id) > 0, apply, warn)
        feed.task = asyncio.create_task(reader)

    def _stop(self, name: str) -> None:
        feed = self._feeds.pop(name)
        if feed.task:
            feed.task.cancel()
        feed.tracker.clear()  # Drop the announced blocks, because no event will remove them now.

    def _log_warnings(self) -> None:
        warnings = self.warnings()
        for warning in warnings:
            if warning not in self._logged:
                log.warning("%s", warning)
        self._logged = set(warnings)
