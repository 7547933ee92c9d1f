"""Routing without a coordinator: least local load, under this frontend's share of each limit. No I/O."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable

from frontends.api.usage import Counts
from frontends.proxy.reservation import Reservation
from frontends.proxy.topology import TopologyView
from ipc.link import Outcome, Refusal
from ipc.settings.routing import KeyLimits, Limits
from ipc.workers import Worker

_AVOID_SECONDS = 3.0
_MINUTE = 60.0


class _Window:
    """A sum over the last minute."""

    def __init__(self) -> None:
        self._entries: deque[tuple[float, int]] = deque()
        self._total = 0

    def add(self, now: float, amount: int) -> None:
        self._entries.append((now, amount))
        self._total += amount

    def wait(self, now: float, limit: float) -> int:
        """Seconds until the oldest entry leaves, or 0 while there is room."""
        while self._entries and self._entries[0][0] <= now - _MINUTE:
            self._total -= self._entries.popleft()[1]
        return math.ceil(self._entries[0][0] + _MINUTE - now) if self._total >= limit else 0


class Fallback:
    def __init__(
        self, view: TopologyView, limits: Limits, key_limits: dict[str, KeyLimits], on_selection: Callable[[], None]
    ) -> None:
        self.waiting: list[Reservation] = []
        self._view = view
        self._limits = limits
        self._key_limits = key_limits
        self._on_selection = on_selection
        self._waiting_since: dict[int, float] = {}
        self._worker_load: Counter[str] = Counter()
        self._tenant_load: Counter[str] = Counter()
        self._requests: defaultdict[str, _Window] = defaultdict(_Window)
        self._tokens: defaultdict[str, _Window] = defaultdict(_Window)
        self._failed_at: dict[str, float] = {}
        self._turn = 0

    def reset(self, live: list[Reservation]) -> None:
        """Starts from these reservations. Counting only now keeps the fallback off the hot path."""
        self.waiting = [reservation for reservation in live if not reservation.worker]
        for state in (self._waiting_since, self._worker_load, self._tenant_load, self._failed_at):
            state.clear()
        for reservation in live:
            if reservation.worker:
                self._count(reservation, reservation.worker, 1)

    def release(self, reservation: Reservation, outcome: Outcome, counts: Counts, now: float) -> None:
        if worker := reservation.worker:
            self._count(reservation, worker, -1)
            if outcome >= Outcome.FAILED:
                self._failed_at[worker.spec.id] = now
            limits = self._key_limits.get(reservation.call.tenant)
            if limits and limits.tokens_per_minute and reservation.role != "context":
                self._tokens[reservation.call.tenant].add(now, max(counts[2], 0))

    def place(self, now: float) -> None:
        """Answers every waiting reservation that can be answered."""
        waiting, self.waiting = self.waiting, []
        since, self._waiting_since = self._waiting_since, {}
        # Those who already wait keep their places when the queue is full.
        room = self._share(self._limits.queue_size) - sum(bool(r.listener) and r.attempt in since for r in waiting)
        for reservation in sorted(waiting, key=lambda each: (not each.retry, each.call.priority, each.attempt)):
            if not reservation.listener or self._answer(reservation, now):
                continue
            if reservation.attempt not in since:
                if room <= 0 and not reservation.retry:
                    reservation.refuse(Refusal.QUEUE_FULL, "The fleet is at its limit and its queue is full.", 1)
                    continue
                room -= 1
            started = since.get(reservation.attempt, now)
            if now - started >= self._limits.queue_timeout:
                reservation.refuse(Refusal.QUEUE_TIMEOUT, "The request waited too long for a worker.", 1)
            else:
                self.waiting.append(reservation)
                self._waiting_since[reservation.attempt] = started

    def _answer(self, reservation: Reservation, now: float) -> bool:
        call, candidates = reservation.call, self._candidates(reservation)
        if not candidates:
            reservation.refuse(Refusal.NO_WORKER, f"No worker is available for {call.model!r}.", 1)
            return True
        counted = reservation.role != "context"
        key = self._key_limits.get(call.tenant, KeyLimits())
        charged = counted and not reservation.retry
        if charged and (wait := self._rate_wait(call.tenant, key, now)):
            reservation.refuse(Refusal.RATE_LIMIT, "This API key is over its limit for the minute.", wait)
            return True
        free = [worker for worker in candidates if self._worker_load[worker.spec.id] < self._capacity(worker)]
        fleet_full = self._tenant_load.total() >= self._share(self._limits.max_in_flight)
        if not free or (counted and (fleet_full or self._tenant_load[call.tenant] >= self._share(key.max_in_flight))):
            return False
        if charged and key.requests_per_minute:
            self._requests[call.tenant].add(now, 1)
        if charged and key.tokens_per_minute:
            self._tokens[call.tenant].add(now, call.key.num_tokens)
        worker = self._least_loaded(free, now)
        self._count(reservation, worker, 1)
        self._on_selection()
        reservation.grant(worker, 0)
        return True

    def _candidates(self, reservation: Reservation) -> list[Worker]:
        if pinned := reservation.call.pinned:
            return [self._view.workers[pinned]] if pinned in self._view.workers else []
        model = self._view.models.get(reservation.call.model)
        pool = model.pool(reservation.role) if model else []
        pool = [worker for worker in pool if worker.spec.id not in reservation.exclude]
        # Nobody tells us of recoveries now, so a worker last seen unwell is still worth a try.
        return [w for w in pool if w.state == "healthy"] or [w for w in pool if w.state != "draining"]

    def _least_loaded(self, workers: list[Worker], now: float) -> Worker:
        self._turn += 1
        start = self._turn % len(workers)
        return min(
            workers[start:] + workers[:start],
            key=lambda worker: (
                now - self._failed_at.get(worker.spec.id, -math.inf) < _AVOID_SECONDS,
                self._worker_load[worker.spec.id],
            ),
        )

    def _rate_wait(self, tenant: str, key: KeyLimits, now: float) -> int:
        return max(
            self._requests[tenant].wait(now, self._share(key.requests_per_minute)),
            self._tokens[tenant].wait(now, self._share(key.tokens_per_minute)),
        )

    def _capacity(self, worker: Worker) -> float:
        return self._share(worker.spec.max_in_flight or self._limits.max_in_flight_per_worker)

    def _share(self, limit: int | None) -> float:
        if limit is None:
            return math.inf
        return max(limit // max(self._view.topology.frontends, 1), min(limit, 1))

    def _count(self, reservation: Reservation, worker: Worker, change: int) -> None:
        self._worker_load[worker.spec.id] += change
        if reservation.role != "context":
            self._tenant_load[reservation.call.tenant] += change
