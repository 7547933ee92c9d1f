"""The routing core: admits requests, places them and keeps the ledger. `now` is monotonic, in seconds.

No waiter ever fits anywhere between two calls, so a newcomer that fits overtakes nobody.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from math import ceil, inf
from typing import Any

from msgspec.structs import replace

from coordinator.routing import capacity, records
from coordinator.routing.ledger import Answer, Candidate, Lesson, Request, Session
from coordinator.routing.pools import Pools
from coordinator.routing.prefixes import DENSE_BLOCKS, PrefixCache, landmarks
from coordinator.routing.quotas import Quota
from coordinator.routing.tally import Tally
from coordinator.routing.waiting import WaitingQueue
from ipc.counters import Counters
from ipc.link import Finish, HeldReservation, Outcome, Refusal, Refused, Select, Selected
from ipc.routing_key import RoutingKey
from ipc.settings.routing import KeyLimits, Limits, RoutingSettings
from ipc.workers import Role, Worker

# A pool learns from one request in this time, beyond a burst. It caps learning's CPU, and decides nothing.
_LESSON_GAP = 0.004
_LESSON_BURST = 128
_ASSUMED_BLOCK_TOKENS = 32  # for a caller that gives hashes and no size
_OK = Outcome.OK


class Router:
    def __init__(self, counters: Counters | None = None) -> None:
        self._tally = Tally(counters) if counters else None
        self._pools = Pools()
        self._queue = WaitingQueue()
        self._sessions: set[Session] = set()
        self._quotas: dict[str, Quota] = {}
        self._limits = Limits()
        self._fleet_limit: float = inf
        self._in_flight = 0  # A request counts once, so never for its `context` leg.
        self._turn = 0
        self._recent: deque[Request] = deque(maxlen=records.RECORDS)

    def configure(
        self, policy: str, routing: RoutingSettings, limits: Limits, key_limits: Mapping[str, KeyLimits], now: float
    ) -> None:
        """Load, caches and what keys have used so far all carry over."""
        self._limits, self._fleet_limit = limits, limits.max_in_flight or inf
        self._pools.configure(policy, routing, limits.max_in_flight_per_worker)
        limited = {name: limit for name, limit in key_limits.items() if limit != KeyLimits()}
        self._quotas = {name: self._quotas.get(name) or Quota(limit) for name, limit in limited.items()}
        for name, quota in self._quotas.items():
            quota.limits = limited[name]
        for session in self._sessions:
            for request in session.held.values():
                self._hold_quota(request)
        self._dispatch(now)

    def set_workers(self, workers: Iterable[Worker], now: float) -> None:
        self._pools.set_workers(workers)
        for waiter in list(self._queue.waiters.values()):
            if not waiter.request.pool.serves(waiter.request.select.exclude):
                waiter.session.deliver(self._refuse_for_want_of_workers(waiter.session, waiter.request, now))
        self._dispatch(now)

    def open(self, deliver: Callable[[Answer], None], lease: float | None = None) -> Session:
        """`deliver` gets the answers to selections that waited. It must not call the router."""
        session = Session(deliver, lease)
        self._sessions.add(session)
        return session

    def select(self, session: Session, select: Select, now: float) -> Answer | None:
        """None: the request waits, and its answer goes to the session's `deliver`."""
        name, key, pools = (select.req_id, select.role), select.key, self._pools
        replaced = name in session.held
        if replaced:
            self._release(session.held.pop(name), Finish(*name, Outcome.CANCELLED), now)
        blocks = key.block_hashes
        if not key.from_text:
            if key.num_tokens <= 0:
                key = replace(key, num_tokens=len(blocks) * (key.block_tokens or _ASSUMED_BLOCK_TOKENS))
            if len(blocks) > DENSE_BLOCKS:
                blocks = landmarks(key)
        pool = (
            pools.by_name.get((select.model, select.role)) if select.pinned is None else pools.pinned.get(select.pinned)
        )
        familiar = pools.openings.mark(blocks)
        request = session.held[name] = Request(select, key, blocks, pool or pools.nobody, now, familiar)
        self._recent.append(request)
        answer = self._admit(session, request, now)
        if replaced:
            self._dispatch(now)
        return answer

    def first_token(self, session: Session, req_id: int, role: Role, now: float) -> str | None:
        """Returns the worker's id, if the reservation is known."""
        request = session.held.get((req_id, role))
        if request is None or (worker := request.worker) is None:
            return None
        if request.first_token_at is None:
            worker.first_token(request, now)
        return worker.id

    def finish(self, session: Session, finish: Finish, now: float) -> str | None:
        """Returns the worker's id, if this released a reservation."""
        request = session.held.pop((finish.req_id, finish.role), None)
        if request is None:
            return None
        self._release(request, finish, now)
        if self._queue.waiters:
            self._dispatch(now)
        return request.worker.id if request.worker else None

    def renew(self, session: Session, req_id: int, role: Role, now: float) -> bool:
        request = session.held.get((req_id, role))
        if request and request.worker and session.lease:
            request.expires_at = now + session.lease
        return request is not None

    def declare(self, session: Session, held: Iterable[HeldReservation], now: float) -> None:
        """Makes `held` all that the session holds. It is counted whatever the limits, as it is running."""
        declared = {(item.req_id, item.role): item for item in held}
        for name, request in list(session.held.items()):
            item = declared.get(name)
            if item is None or request.worker is None or request.worker.id != item.worker:
                self._release(session.held.pop(name), Finish(*name, Outcome.CANCELLED), now)
            elif not item.prefilling:
                request.worker.end_prefill(request, True, now)
        for name, item in declared.items():
            if name not in session.held:
                key = RoutingKey(item.num_tokens)
                # Whether a first token will follow is unknown, so its work is left to run down.
                select = Select(item.req_id, item.role, 0, item.model, key, False, item.tenant)
                pool = self._pools.by_name.get((item.model, item.role), self._pools.nobody)
                request = session.held[name] = Request(select, key, [], pool, now)
                worker = self._pools.candidate(item.worker)
                self._hold_quota(request)
                self._book(session, request, worker, now)
                if not item.prefilling:
                    worker.end_prefill(request, True, now)
        self._dispatch(now)

    def drop(self, session: Session, now: float) -> None:
        self.declare(session, (), now)
        self._sessions.discard(session)

    def tick(self, now: float) -> None:
        """Ends the waits and leases that have run out."""
        timeout = self._limits.queue_timeout
        while (waiter := next(iter(self._queue.waiters.values()), None)) and waiter.request.arrived_at + timeout <= now:
            message = f"no worker had room within {timeout:g} s"
            waiter.session.deliver(self._refuse(waiter.session, waiter.request, Refusal.QUEUE_TIMEOUT, message, now))
        for session in self._sessions:
            if session.lease:
                for name in [name for name, request in session.held.items() if request.expires_at <= now]:
                    self.finish(session, Finish(*name, Outcome.CANCELLED), now)

    @property
    def queue_length(self) -> int:
        return len(self._queue.waiters)

    def in_flight(self, worker_id: str) -> int:
        worker = self._pools.candidates.get(worker_id)
        return worker.in_flight if worker else 0

    def cache(self, worker_id: str) -> PrefixCache | None:
        """For cache events to write to."""
        worker = self._pools.candidates.get(worker_id)
        return worker.cache if worker else None

    def worker_stats(self, worker_id: str, now: float) -> dict[str, Any]:
        worker = self._pools.candidates.get(worker_id) or Candidate(worker_id, self._pools.openings)
        return records.worker_stats(worker, now)

    def warnings(self) -> list[str]:
        return self._pools.warnings()

    def explain(self, req_id: int) -> dict[str, Any] | None:
        return records.explanation(req_id, self._recent, time.time() - time.monotonic())

    def timelines(self, limit: int = 256) -> list[dict[str, Any]]:
        """The one call that another thread may make: it copies the records in one step, and only reads."""
        return records.timelines(list(self._recent), limit, time.time() - time.monotonic())

    def _admit(self, session: Session, request: Request, now: float) -> Answer | None:
        select, pool = request.select, request.pool
        if not pool.members or (select.exclude and not pool.serves(select.exclude)):
            return self._refuse_for_want_of_workers(session, request, now)
        if self._quotas and (quota := self._quotas.get(select.tenant)) and select.role != "context":
            tokens = pool.estimated_tokens(request.key)
            if select.retry:
                request.charge = quota.hold(tokens)
            elif broken := quota.refusal(tokens, now):
                message = f"this API key is limited to {broken[0]}"
                return self._refuse(session, request, Refusal.RATE_LIMIT, message, now, broken[1])
            else:
                request.charge = quota.charge(tokens, now)
        workers = pool.open_but(select.exclude) if select.exclude else pool.open
        if workers and (self._in_flight < self._fleet_limit or select.role == "context"):
            return self._place(session, request, workers, now)
        request.familiar = len(request.blocks)  # By its turn, a worker may hold it.
        self._queue.push(session, request)
        if len(self._queue.waiters) > self._limits.queue_size:
            # The last in line goes, not the newcomer: a key that fills the queue must not lock others out.
            last = self._queue.last()
            message = f"the fleet is at its limit and its queue of {self._limits.queue_size} is full"
            refused = self._refuse(last.session, last.request, Refusal.QUEUE_FULL, message, now)
            if last.request is request:
                return refused
            last.session.deliver(refused)
        return None

    def _place(self, session: Session, request: Request, workers: list[Candidate], now: float) -> Selected:
        select, pool = request.select, request.pool
        worker = pool.policy.choose(request, workers, now)
        if request.notes is None:
            records.take_notes(request, workers, worker, now)
        if now >= pool.next_lesson_at:
            pool.next_lesson_at = max(pool.next_lesson_at, now - _LESSON_BURST * _LESSON_GAP) + _LESSON_GAP
            question = capacity.ask(worker.cache, request.key, request.blocks)
            request.lesson = Lesson(worker.pending_tokens(now), worker.load_seconds(now), question)
            pool.speeds.observe(worker, request, request.lesson)
        self._turn = worker.last_turn = self._turn + 1
        self._book(session, request, worker, now)
        return Selected(select.req_id, select.role, select.attempt, worker.id, request.cached_tokens)

    def _book(self, session: Session, request: Request, worker: Candidate, now: float) -> None:
        worker.book(request, now)
        if worker.in_flight == worker.limit:
            for pool in worker.pools:
                pool.open.remove(worker)
        if request.select.role != "context":
            self._in_flight += 1
        if session.lease:
            request.expires_at = now + session.lease

    def _release(self, request: Request, finish: Finish, now: float) -> None:
        request.finish, request.finished_at = finish, now
        worker, charge, pool = request.worker, request.charge, request.pool
        if worker is None:
            self._queue.remove(request)
            if charge:
                charge.quota.refund(charge)
        else:
            succeeded = finish.outcome is _OK
            if finish.role != "context":
                self._in_flight -= 1
            elif succeeded and request.first_token_at is None:
                worker.first_token(request, now)
            if request.first_token_at is None:
                worker.end_prefill(request, succeeded, now)
            if worker.in_flight == worker.limit:
                for its_pool in worker.pools:
                    its_pool.open.append(worker)
            worker.change_load(-1, now)
            if charge:
                charge.quota.settle(charge, finish, now)
            if succeeded and request.lesson:
                pool.speeds.learn(worker, request, request.lesson, finish, now)
            if finish.cached_tokens >= 0 and self._tally and not worker.fed:
                self._tally.reported(request, finish)
        if len(request.blocks) >= DENSE_BLOCKS or request.key.conversation_id:
            records.slim(request)

    def _dispatch(self, now: float) -> None:
        while waiter := self._queue.first(self._in_flight < self._fleet_limit):
            session, request = waiter.session, waiter.request
            self._queue.remove(request, served=True)
            session.deliver(self._place(session, request, request.pool.open_but(request.select.exclude), now))

    def _refuse_for_want_of_workers(self, session: Session, request: Request, now: float) -> Refused:
        select = request.select
        if select.pinned is not None:
            message = f"worker {select.pinned} is not available"
        else:
            kind = "worker" if select.role == "any" else f"{select.role} worker"
            message = f"no {'other ' * bool(request.pool.members)}healthy {kind} serves {select.model[:200]}"
        return self._refuse(session, request, Refusal.NO_WORKER, message, now, 1)

    def _refuse(
        self, session: Session, request: Request, reason: Refusal, message: str, now: float, retry_after: int = 0
    ) -> Refused:
        select = request.select
        if not retry_after:  # About as long as the queue is taking.
            oldest = next(iter(self._queue.waiters), request)
            retry_after = max(1, ceil(min(now - oldest.arrived_at, self._limits.queue_timeout)))
        del session.held[select.req_id, select.role]
        self._release(request, Finish(select.req_id, select.role, Outcome.CANCELLED), now)
        if self._tally:
            self._tally.refused(reason)
        request.refusal = Refused(select.req_id, select.role, select.attempt, reason, message, retry_after)
        return request.refusal

    def _hold_quota(self, request: Request) -> None:
        if request.charge is None and request.role != "context" and (quota := self._quotas.get(request.tenant)):
            request.charge = quota.hold(request.pool.estimated_tokens(request.key))
