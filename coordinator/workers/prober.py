"""One task per engine that probes it and reports to the registry."""

import asyncio
import contextlib
import logging
import time

import aiohttp

from coordinator.workers.cards import list_models
from coordinator.workers.client import EngineClient, ProbeError, RefusedError, SilenceError, is_final
from coordinator.workers.health import MAX_PROBE_TIMEOUT, MIN_PROBE_TIMEOUT
from coordinator.workers.probes import describe
from coordinator.workers.registry import Registry
from coordinator.workers.upstream_host import UpstreamHost
from ipc.engines import PROFILES

REFRESH_SECONDS = 10.0  # Adapters come and go in a running engine's list of models.
_MIN_PAUSE_SECONDS = 0.1
_GENERATION_SECONDS = 1.2  # It looks for its check's token once a second.
# Beyond this many engines the pauses stretch, up to a limit, so that probing costs little in any fleet.
_ENGINES_AT_FULL_PACE = 32
_MAX_STRETCH = 4

_GENERATING = {name for name, profile in PROFILES.items() if profile.health_generates}

log = logging.getLogger(__name__)


class Prober:
    def __init__(self, session: aiohttp.ClientSession, registry: Registry) -> None:
        self._session = session
        self._registry = registry
        self._watches: dict[UpstreamHost, _ProbeTask] = {}
        self.tokenized_models: frozenset[str] = frozenset()

    def sync_tasks(self) -> None:
        """Starts and stops tasks so that there is one for each running engine."""
        wanted = {host for host in self._registry.hosts.values() if host.running}
        for host in self._watches.keys() - wanted:
            self._watches.pop(host).task.cancel()
        for host in wanted - self._watches.keys():
            self._watches[host] = _ProbeTask(self, self._session, self._registry, host)

    def probe_now(self, host: UpstreamHost) -> None:
        if watch := self._watches.get(host):
            watch.requested.set()

    def close(self) -> None:
        while self._watches:
            self._watches.popitem()[1].task.cancel()


class _ProbeTask:
    def __init__(self, prober: Prober, session: aiohttp.ClientSession, registry: Registry, host: UpstreamHost) -> None:
        self._prober, self._session, self._registry, self._host = prober, session, registry, host
        self._client = EngineClient(session, host.spec)
        self._health_path = host.spec.health_path or "/health"
        self._refresh_at = 0.0
        self._described: object = None  # what the engine's description was made for
        self.requested = asyncio.Event()
        self.task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        host = self._host
        while True:
            requested = self.requested.is_set()
            self.requested.clear()
            now = time.monotonic()
            if requested or host.liveness.needs_probe(now) or now >= self._refresh_at:
                await self._check()
                self._registry.probed(host)
            stretch = min(max(len(self._registry.hosts) / _ENGINES_AT_FULL_PACE, 1), _MAX_STRETCH)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(host.liveness.probe_interval * stretch):
                    await self.requested.wait()
                await asyncio.sleep(_MIN_PAUSE_SECONDS)

    async def _check(self) -> None:
        host = self._host
        if self._client.spec != host.spec:
            self._client = EngineClient(self._session, host.spec)
            self._health_path, self._refresh_at = host.spec.health_path or "/health", 0.0
        try:
            latency = await self._probe()
            if host.liveness.state != "healthy":
                self._described = None  # Another program may have come up at this address.
                await self._inspect()
            host.liveness.probe_passed(latency, time.monotonic())
            if time.monotonic() >= self._refresh_at:
                with contextlib.suppress(ProbeError):  # It serves, and what we knew of it still stands.
                    await self._inspect()
        except RefusedError as error:
            host.liveness.refused(str(error))
        except ProbeError as error:
            host.liveness.probe_missed(str(error), time.monotonic(), isinstance(error, SilenceError))
        except Exception as error:  # One engine's odd answer must not end its probing.
            log.exception("probing %s failed", host.spec.url)
            host.liveness.probe_missed(f"probing failed: {error!r}", time.monotonic())
            await asyncio.sleep(REFRESH_SECONDS)

    async def _probe(self) -> float:
        """Returns how long the answer took. Any answer below 500 shows life."""
        started, path = time.monotonic(), self._health_path
        if self._host.description.facts.name in _GENERATING:
            status = await self._await_generation(path)
        else:
            status, _ = await self._client.get(path, self._host.liveness.probe_timeout)
        if status >= 300 and is_final(status) and path == "/health" and not self._host.spec.health_path:
            # That may have been a proxy's answer, so ask for something that only the engine has.
            self._health_path = "/v1/models"
            return await self._probe()
        if status >= 500:
            raise ProbeError(f"GET {path} answered {status}")
        return time.monotonic() - started

    async def _await_generation(self, path: str) -> int:
        """SGLang's check queues behind any long prefill, so it gets its time while the server itself answers."""
        check = asyncio.create_task(self._client.get(path, MAX_PROBE_TIMEOUT))
        try:
            while not (await asyncio.wait([check], timeout=_GENERATION_SECONDS))[0]:
                await self._client.get("/v1/models", MIN_PROBE_TIMEOUT)
            return check.result()[0]
        finally:
            if not check.cancel():
                check.exception()  # Seen, so that it is not logged.

    async def _inspect(self) -> None:
        host = self._host
        self._refresh_at = time.monotonic() + REFRESH_SECONDS
        try:
            cards = await list_models(self._client)
        except ProbeError:
            if not host.spec.models and not host.cards:
                raise
            cards = host.cards
        with_events = not self._prober.tokenized_models.isdisjoint(host.spec.models or cards)
        wanted = self._client.spec, with_events
        if self._described != wanted or not host.description.complete:
            found = await describe(self._client, cards, with_events)
            if found.complete or host.description.facts.engine == "other":
                host.description = found
        # vLLM stamps its entries anew on every call, which is no reason to send frontends a new topology.
        host.set_cards(cards if self._described is None else {n: host.cards.get(n, c) for n, c in cards.items()})
        self._described = wanted
