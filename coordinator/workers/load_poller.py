"""Asks engines how many requests they have, so that routing sees the work that bypasses Fleet.

Only engines that routing is choosing between are asked. An engine with outside work is asked every round, and the
others take turns. Both have a limit per round, so polling costs the same in a fleet of any size.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from math import inf
from typing import Protocol

import aiohttp

from coordinator.workers.client import EngineClient, ProbeError
from coordinator.workers.health import Condition
from coordinator.workers.probes import PROBES
from coordinator.workers.probes.load import POLL_SECONDS, EngineLoad
from coordinator.workers.registry import Registry
from coordinator.workers.upstream_host import UpstreamHost

_QUIET_POLL_SECONDS = 2.0
_QUIET_POLLS_PER_ROUND = 2
_BUSY_POLLS_PER_ROUND = 16
_UNSUPPORTED_POLL_SECONDS = 60.0  # The engine may be restarted with other flags.


class LoadSink(Protocol):
    def in_flight(self, worker_id: str) -> int: ...

    def contested_workers(self, now: float) -> Iterable[str]: ...

    def has_outside_load(self, worker_id: str) -> bool: ...

    def report_load(self, worker_id: str, outside: int, waiting: int, now: float) -> None: ...

    def forget_outside_load(self, worker_id: str) -> None: ...


@dataclass
class _Schedule:
    due_at: float = -inf  # infinite while a poll runs
    has_outside_load: bool = False


class LoadPoller:
    """Polls from `start` until `close`."""

    def __init__(self, session: aiohttp.ClientSession, registry: Registry, sink: LoadSink) -> None:
        self._session = session
        self._registry = registry
        self._sink = sink
        self._schedules: dict[UpstreamHost, _Schedule] = {}

    def start(self) -> None:
        self._task = asyncio.create_task(self._poll_forever())

    def close(self) -> None:
        self._task.cancel()

    async def _poll_forever(self) -> None:
        async with asyncio.TaskGroup() as polls:
            while True:
                await asyncio.sleep(POLL_SECONDS)
                for host, schedule in self._due(time.monotonic()):
                    schedule.due_at = inf
                    polls.create_task(self._poll(host, schedule))

    def _due(self, now: float) -> list[tuple[UpstreamHost, _Schedule]]:
        records = filter(None, map(self._registry.records.get, self._sink.contested_workers(now)))
        self._follow({record.host for record in records if record.host})
        due = sorted((item for item in self._schedules.items() if item[1].due_at <= now), key=lambda i: i[1].due_at)
        busy = [item for item in due if item[1].has_outside_load]
        quiet = [item for item in due if not item[1].has_outside_load]
        return busy[:_BUSY_POLLS_PER_ROUND] + quiet[:_QUIET_POLLS_PER_ROUND]

    def _follow(self, hosts: set[UpstreamHost]) -> None:
        """Forgets the last report of an engine that is no longer asked, since nothing would correct that report."""
        for host in hosts - self._schedules.keys():
            self._schedules[host] = _Schedule()
        for host in self._schedules.keys() - hosts:
            if self._schedules[host].due_at < inf:
                del self._schedules[host]
                for worker_id in host.worker_ids:
                    self._sink.forget_outside_load(worker_id)

    async def _poll(self, host: UpstreamHost, schedule: _Schedule) -> None:
        sink = self._sink
        before = self._own_requests(host)
        ranks = await self._read(host)
        now = time.monotonic()
        # The engine counted at some moment during the poll, so take the larger of our own two counts.
        own = before | self._own_requests(host)
        for worker_id, dp_rank in self._dp_ranks(host).items():
            load = _load_of(ranks or [], dp_rank)
            ours = own.total() if dp_rank is None else own[dp_rank] + own[None]
            sink.report_load(worker_id, max(0, load.running + load.waiting - ours), load.waiting, now)
        schedule.has_outside_load = any(map(sink.has_outside_load, host.worker_ids))
        if schedule.has_outside_load:
            schedule.due_at = now
        else:
            schedule.due_at = now + (_UNSUPPORTED_POLL_SECONDS if ranks == [] else _QUIET_POLL_SECONDS)

    def _dp_ranks(self, host: UpstreamHost) -> dict[str, int | None]:
        """By worker id."""
        records = filter(None, map(self._registry.records.get, host.worker_ids))
        return {record.worker.spec.id: record.worker.spec.dp_rank for record in records}

    def _own_requests(self, host: UpstreamHost) -> Counter[int | None]:
        """By DP rank. Several workers share a rank if the engine is declared in several roles."""
        requests: Counter[int | None] = Counter()
        for worker_id, dp_rank in self._dp_ranks(host).items():
            requests[dp_rank] += self._sink.in_flight(worker_id)
        return requests

    async def _read(self, host: UpstreamHost) -> list[EngineLoad] | None:
        """Empty if the engine reports no load, and None if it gave no answer. Probes judge its health."""
        if host.health.condition is not Condition.HEALTHY:
            return None
        probe = PROBES.get(host.description.facts.engine, PROBES["other"])
        try:
            ranks = await probe.read_load(EngineClient(self._session, host.spec))
        except ProbeError:
            return None
        return ranks if all(rank.is_sane for rank in ranks) else []


def _load_of(ranks: list[EngineLoad], dp_rank: int | None) -> EngineLoad:
    """A worker with no rank stands for the whole server."""
    own = ranks if dp_rank is None else ranks[dp_rank : dp_rank + 1]
    return EngineLoad(sum(rank.running for rank in own), sum(rank.waiting for rank in own))
