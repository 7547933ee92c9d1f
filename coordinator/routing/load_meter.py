"""Measures the load on a model whose replicas follow it. Other models have no meter, and pay nothing."""

from collections import Counter
from collections.abc import Sequence
from math import inf

from coordinator.routing.estimation.batch_capacity import BatchCapacity
from coordinator.routing.ledger import Reservation, WorkerLoad
from ipc.link import Finish, Outcome
from ipc.replicas import PoolLoad, Usage

_CACHE_WORTH_HALF_LIFE = 60.0


def server_of(worker_id: str) -> str:
    """The DP ranks of one server are workers of their own."""
    return worker_id.partition("@")[0]


class LoadMeter:
    """Follows the requests of one model and its adapters, either on its prefill workers or on the others."""

    def __init__(self, model: str, is_prefill: bool) -> None:
        self.model = model
        self.is_prefill = is_prefill
        self._running: dict[Reservation, int] = {}  # each with its worker's requests when it was placed
        self._used_names: set[str] = set()  # since the last sample
        self._overflowed = 0
        self._capacity = BatchCapacity()
        self._cache_worth: dict[str, float] = {}
        self._halved_at = -inf

    def placed(self, reservation: Reservation, worker: WorkerLoad) -> None:
        self._running[reservation] = worker.in_flight
        self._used_names.add(reservation.select.model)
        server = server_of(worker.id)
        self._cache_worth[server] = self._cache_worth.get(server, 0) + reservation.cached_tokens

    def overflowed(self) -> None:
        """A request went to a fallback rather than wait."""
        self._overflowed += 1

    def released(self, reservation: Reservation, finish: Finish, now: float) -> None:
        concurrency = self._running.pop(reservation, 0)
        if not concurrency or finish.outcome is not Outcome.OK or self.is_prefill:
            return
        if reservation.first_token_at is None:
            tokens = finish.completion_tokens if finish.completion_tokens > 0 else max(1, finish.prompt_tokens)
            self._capacity.add(concurrency, now - reservation.selected_at, tokens)
        elif finish.completion_tokens > 1:
            self._capacity.add(concurrency, now - reservation.first_token_at, finish.completion_tokens - 1)

    def sample(self, workers: Sequence[WorkerLoad], queued: int, now: float) -> PoolLoad:
        """`workers` are the healthy ones, and `queued` the requests that wait for room on them."""
        servers = {server_of(worker.id) for worker in workers}
        ranks = max(1, len(workers) // max(1, len(servers)))
        names = self._used_names.union(reservation.select.model for reservation in self._running)
        if now - self._halved_at >= _CACHE_WORTH_HALF_LIFE:
            self._halved_at = now
            self._cache_worth = {server: self._cache_worth.get(server, 0) / 2 for server in servers}
        load = PoolLoad(
            model=self.model,
            is_prefill=self.is_prefill,
            servers=len(servers),
            outside_servers=len({server_of(worker.id) for worker in workers if not worker.group}),
            in_use=bool(names or queued),
            prefill=self._prefill_usage(ranks),
            batch=self._batch_usage(workers, ranks, queued + self._overflowed),
            adapters_in_use=tuple(sorted(names - {self.model})),
            cache_worth={server: round(worth) for server, worth in self._cache_worth.items()},
        )
        self._used_names = set()
        self._overflowed = 0
        return load

    def _prefill_usage(self, ranks: int) -> Usage:
        """A worker is busy while a request awaits its first token there, and further such requests wait."""
        awaiting = Counter(
            each.worker
            for each in self._running
            if each.first_token_at is None
            and (self.is_prefill or (each.select.stream and each.worker and not each.worker.has_remote_prefill))
        )
        return Usage(len(awaiting) / ranks, awaiting.total() - len(awaiting), ranks)

    def _batch_usage(self, workers: Sequence[WorkerLoad], ranks: int, queued: int) -> Usage:
        limit = min(self._capacity.estimate(), min((worker.limit for worker in workers), default=inf))
        if limit == inf:
            return Usage()
        slots = int(limit)
        seated = sum(min(worker.in_flight, slots) for worker in workers)
        beyond = sum(worker.in_flight for worker in workers) - seated
        return Usage(seated / (slots * ranks), beyond + queued, slots * ranks)
