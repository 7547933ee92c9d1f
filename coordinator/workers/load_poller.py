"""Asks engines how many requests they have, so that routing sees the work that bypasses Fleet.

Only engines that routing is choosing between are asked. An engine with outside work is asked every round, and the
others take turns. Both have a limit per round, so polling costs the same in a fleet of any size.
"""

import asyncio
import time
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
        hosts = {record.host for record in records}
        known = self._schedules
        self._schedules = {host: known.get(host) or _Schedule() for host in hosts if host}
        due = sorted((item for item in self._schedules.items() if item[1].due_at <= now), key=lambda i: i[1].due_at)
        busy = [item for item in due if item[1].has_outside_load]
        quiet = [item for item in due if not item[1].has_outside_load]
        return busy[:_BUSY_POLLS_PER_ROUND] + quiet[:_QUIET_POLLS_PER_ROUND]

    async def _poll(self, host: UpstreamHost, schedule: _Schedule) -> None:
        sink = self._sink
        in_flight = {worker_id: sink.in_flight(worker_id) for worker_id in host.worker_ids}
        ranks = await self._read(host)
        now = time.monotonic()
        for worker_id, before in in_flight.items():
            if record := self._registry.records.get(worker_id):
                load = _load_of(ranks or [], record.worker.spec.dp_rank)
                # The engine counted at some moment during the poll, so give our own requests the benefit of the doubt.
                ours = max(before, sink.in_flight(worker_id))
                sink.report_load(worker_id, max(0, load.running + load.waiting - ours), load.waiting, now)
        schedule.has_outside_load = any(map(sink.has_outside_load, in_flight))
        if schedule.has_outside_load:
            schedule.due_at = now
        else:
            schedule.due_at = now + (_UNSUPPORTED_POLL_SECONDS if ranks == [] else _QUIET_POLL_SECONDS)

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
