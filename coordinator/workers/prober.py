"""Runs each engine's probes, deep checks and samples, and gives their results to its `EngineHealth`."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

import aiohttp

from coordinator.workers.activity import ActivityMonitor
from coordinator.workers.cards import list_models
from coordinator.workers.client import EngineClient, ProbeError
from coordinator.workers.health import LONG_TIMEOUT, MISSES, PROBE_SECONDS, Miss
from coordinator.workers.probes import PROBES, describe
from coordinator.workers.probes.base import EngineProbe
from coordinator.workers.registry import Registry
from coordinator.workers.upstream_host import UpstreamHost
from ipc import shortage
from ipc.engines import PROFILES

REFRESH_SECONDS = 10.0  # Adapters come and go in a running engine's list of models.
_MIN_PAUSE_SECONDS = 0.1
# Beyond this many engines the pauses stretch, up to a limit, so that probing costs little in any fleet.
_ENGINES_AT_FULL_PACE = 32
_MAX_STRETCH = 4
_MAX_ROUTINE_STRETCH = 6  # for the list of models, and for the deep checks of an engine that shows no fault
_TEST_ROUNDS = 3
_TEST_ROUND_SECONDS = 4.0
_TEST_REQUESTS: dict[str, dict[str, object]] = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
    "/v1/embeddings": {"input": "Hi"},
}

log = logging.getLogger(__name__)


class Prober:
    """Keeps one `_HostProber` for each running engine."""

    def __init__(self, session: aiohttp.ClientSession, registry: Registry) -> None:
        self.session = session
        self.registry = registry
        self.activity = ActivityMonitor()
        self.tokenized_models: frozenset[str] = frozenset()
        self._probers: dict[UpstreamHost, _HostProber] = {}

    @property
    def stretch(self) -> float:
        return min(self.routine_stretch, _MAX_STRETCH)

    @property
    def routine_stretch(self) -> float:
        return min(max(len(self._probers) / _ENGINES_AT_FULL_PACE, 1), _MAX_ROUTINE_STRETCH)

    def sync_tasks(self) -> None:
        wanted = {host for host in self.registry.hosts.values() if host.running}
        for host in self._probers.keys() - wanted:
            self._probers.pop(host).cancel()
        for host in wanted - self._probers.keys():
            self._probers[host] = _HostProber(self, host)

    def probe_now(self, host: UpstreamHost) -> None:
        if prober := self._probers.get(host):
            prober.requested.set()

    def close(self) -> None:
        while self._probers:
            self._probers.popitem()[1].cancel()


class _HostProber:
    """Each kind of check has its own task, so that one which hangs does not hold up the others."""

    def __init__(self, owner: Prober, host: UpstreamHost) -> None:
        self._owner = owner
        self._host = host
        self._client = EngineClient(owner.session, host.spec)
        self._refresh_at = 0.0
        self._described_for: object = None  # the spec and options that the description was made for
        self._tasks: dict[object, asyncio.Task[None]] = {}
        self.requested = asyncio.Event()
        self._start(self._probe_forever)
        self._start(self._schedule_forever)

    def cancel(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    @property
    def _engine(self) -> EngineProbe:
        return PROBES.get(self._host.description.facts.engine, PROBES["other"])

    def _start(self, job: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Does nothing while the job still runs."""
        if job not in self._tasks or self._tasks[job].done():
            self._tasks[job] = asyncio.create_task(job())

    def _reassess(self) -> None:
        self._owner.registry.reassess(self._host, time.monotonic())

    def _stretches(self) -> Iterator[float]:
        """The first is random, or a large fleet's engines would all be probed in the same turn of the loop."""
        yield random.uniform(1, self._owner.stretch)
        while True:
            yield self._owner.stretch

    async def _schedule_forever(self) -> None:
        for stretch in self._stretches():
            await asyncio.sleep(PROBE_SECONDS * stretch)
            self._reassess()
            now = time.monotonic()
            if self._host.health.needs_deep_check(now, self._owner.routine_stretch):
                self._start(self._check_deeply)
            if self._host.health.needs_sample(now):
                self._start(self._sample)
            if self._host.needs_test_requests:
                self._start(self._send_test_requests)

    async def _probe_forever(self) -> None:
        host = self._host
        stretches = self._stretches()
        while True:
            requested = self.requested.is_set()
            self.requested.clear()
            now = time.monotonic()
            if requested or host.health.needs_probe(now) or now >= self._refresh_at:
                await self._probe()
                host.probed = True
                self._reassess()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(host.health.probe_interval * next(stretches)):
                    await self.requested.wait()
                await asyncio.sleep(_MIN_PAUSE_SECONDS)

    async def _probe(self) -> None:
        host = self._host
        if self._client.spec != host.spec:
            self._client = EngineClient(self._owner.session, host.spec)
            self._refresh_at = 0.0
        started = time.monotonic()
        if not host.health.answers_probes:
            self._described_for = None  # Another program may come up at this address.
        try:
            await self._engine.probe(self._client, host.health.probe_timeout)
            latency = time.monotonic() - started
            if not host.health.answers_probes:
                self._client.missing_paths.clear()
                await self._inspect()
            host.health.probe_passed(latency, time.monotonic())
            if self._described_for is None or time.monotonic() >= self._refresh_at:
                with contextlib.suppress(ProbeError):  # It serves, and what we knew of it still stands.
                    await self._inspect()
        except ProbeError as error:
            host.health.probe_missed(error.miss, str(error), time.monotonic())
        except Exception as error:  # One engine's odd answer must not end its probing.
            log.exception("probing %s failed", host.spec.url)
            miss = Miss.UNSENT if shortage.shown_by(error) else Miss.ERROR
            host.health.probe_missed(miss, f"probing failed: {error!r}", time.monotonic())
            await asyncio.sleep(REFRESH_SECONDS)

    async def _inspect(self) -> None:
        """Reads the engine's models and, unless it is known already, what the engine is."""
        host = self._host
        # The pause is random, or a large fleet's engines would all be asked within the same seconds.
        stretch = self._owner.routine_stretch
        self._refresh_at = time.monotonic() + REFRESH_SECONDS * random.uniform(max(1, stretch / 2), stretch)
        try:
            cards = await list_models(self._client)
        except ProbeError:
            if not host.spec.models and not host.cards:
                raise
            cards = host.cards
        with_events = not self._owner.tokenized_models.isdisjoint(host.spec.models or cards)
        wanted = self._client.spec, with_events
        if self._described_for != wanted or not host.description.complete:
            found = await describe(self._client, cards, with_events)
            if found.complete or host.description.facts.engine == "other":
                host.description = found
        if self._described_for is not None:
            # Keep the known cards. Some engines date theirs anew on every call, which would push a new topology.
            cards = {name: host.cards.get(name, card) for name, card in cards.items()}
        host.set_cards(cards)
        self._described_for = wanted

    async def _check_deeply(self) -> None:
        """Asks again at once after silence, so that a hang is confirmed without a pause."""
        health = self._host.health
        health.has_long_steps = PROFILES[self._engine.name].has_long_steps
        for _ in range(MISSES):
            miss = None
            try:
                await self._engine.check_deeply(
                    self._client, health.deep_check_timeout, health.suspect(time.monotonic())
                )
            except ProbeError as error:
                miss = error.miss
                health.deep_check_missed(miss, str(error), time.monotonic())
            else:
                health.deep_check_passed(time.monotonic())
            self._reassess()
            if miss is not Miss.SILENT or not health.needs_deep_check(time.monotonic()):
                return

    async def _sample(self) -> None:
        try:
            activity = await self._owner.activity.sample(self._host.spec)
        except OSError as error:
            shortage.report(shortage.shown_by(error))
            return
        if activity:
            self._host.health.sampled(activity, time.monotonic())
            self._reassess()

    async def _send_test_requests(self) -> None:
        """Tells a broken engine from one that is sent bad requests: only a broken one fails ours as well."""
        host = self._host
        for _ in range(_TEST_ROUNDS):
            await asyncio.sleep(_TEST_ROUND_SECONDS)
            if not host.needs_test_requests or not await self._fails_test_requests():
                host.failures_in_a_row = 0
                return
        host.broken = True
        self._reassess()

    async def _fails_test_requests(self) -> bool:
        """Tries several routes, because an engine may answer 500 on one that its model cannot serve."""
        model = next(iter(self._host.spec.models or self._host.cards), "")
        statuses = []
        for path, body in _TEST_REQUESTS.items():
            try:
                status, _ = await self._client.post(path, LONG_TIMEOUT, {"model": model, **body})
            except ProbeError:
                return False  # Probes and deep checks judge silence.
            if status < 300:
                return False
            statuses.append(status)
        return 500 in statuses
