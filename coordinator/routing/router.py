"""The routing core: admits requests, places them and keeps the ledger. `now` is monotonic, in seconds."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from coordinator.routing import explain
from coordinator.routing.estimation import cache_capacity
from coordinator.routing.index.prefix_index import DENSE_BLOCKS, PrefixIndex, landmarks
from coordinator.routing.ledger import LatencySample, Reservation, WorkerLoad
from coordinator.routing.metrics import RoutingMetrics
from coordinator.routing.pools import Pools
from ipc.admission import ticket
from ipc.admission.controller import AdmissionController
from ipc.admission.ticket import Answer
from ipc.counters import Counters
from ipc.link import Finish, HeldReservation, Outcome, Refused, Select, Selected
from ipc.routing_key import RoutingKey
from ipc.settings.routing import KeyLimits, Limits, RoutingSettings
from ipc.workers import Role, Worker

# A pool learns from one request in this time, beyond a burst. It caps learning's CPU, and decides nothing.
_LESSON_GAP = 0.004
_LESSON_BURST = 128
_ASSUMED_BLOCK_TOKENS = 32  # for a caller that gives hashes and no size
_OK = Outcome.OK

Session = ticket.Session[Reservation]


class Router:
    def __init__(self, counters: Counters | None = None) -> None:
        self._tally = RoutingMetrics(counters) if counters else None
        self._pools = Pools()
        self._admission: AdmissionController[Reservation, WorkerLoad] = AdmissionController(self._place, self._refused)
        self._queue = self._admission.queue
        self._sessions: set[Session] = set()
        self._turn = 0
        self._recent: deque[Reservation] = deque(maxlen=explain.RECORDS)

    def configure(
        self, policy: str, routing: RoutingSettings, limits: Limits, key_limits: Mapping[str, KeyLimits], now: float
    ) -> None:
        """Load, caches and what keys have used so far all carry over."""
        self._pools.configure(policy, routing, limits.max_in_flight_per_worker)
        self._admission.configure(limits, key_limits, self._sessions)
        self._admission.dispatch(now)

    def set_workers(self, workers: Iterable[Worker], now: float) -> None:
        self._pools.set_workers(workers)
        self._admission.pools_changed(now)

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
        request = session.held[name] = Reservation(select, key, blocks, pool or pools.empty_pool, now, familiar)
        self._recent.append(request)
        answer = self._admission.admit(session, request, now)
        if answer is None:
            request.familiar = len(blocks)  # By its turn, a worker may hold it.
        if replaced:
            self._admission.dispatch(now)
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
            self._admission.dispatch(now)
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
                pool = self._pools.by_name.get((item.model, item.role), self._pools.empty_pool)
                request = session.held[name] = Reservation(select, key, [], pool, now)
                worker = self._pools.candidate(item.worker)
                self._admission.hold_quota(request)
                self._book(session, request, worker, now)
                if not item.prefilling:
                    worker.end_prefill(request, True, now)
        self._admission.dispatch(now)

    def drop(self, session: Session, now: float) -> None:
        self.declare(session, (), now)
        self._sessions.discard(session)

    def tick(self, now: float) -> None:
        """Ends the waits and leases that have run out."""
        self._admission.expire(now)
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

    def cache(self, worker_id: str) -> PrefixIndex | None:
        """For cache events to write to."""
        worker = self._pools.candidates.get(worker_id)
        return worker.cache if worker else None

    def worker_stats(self, worker_id: str, now: float) -> dict[str, Any]:
        worker = self._pools.candidates.get(worker_id) or WorkerLoad(worker_id, self._pools.openings)
        return explain.worker_stats(worker, now)

    def warnings(self) -> list[str]:
        return self._pools.warnings()

    def explain(self, req_id: int) -> dict[str, Any] | None:
        return explain.explanation(req_id, self._recent, time.time() - time.monotonic())

    def timelines(self, limit: int = 256) -> list[dict[str, Any]]:
        """The one call that another thread may make: it copies the records in one step, and only reads."""
        return explain.timelines(list(self._recent), limit, time.time() - time.monotonic())

    def _place(self, session: Session, request: Reservation, workers: list[WorkerLoad], now: float) -> Selected:
        select, pool = request.select, request.pool
        worker = pool.policy.choose(request, workers, now)
        if request.notes is None:
            explain.take_notes(request, workers, worker, now)
        if now >= pool.next_lesson_at:
            pool.next_lesson_at = max(pool.next_lesson_at, now - _LESSON_BURST * _LESSON_GAP) + _LESSON_GAP
            question = cache_capacity.ask(worker.cache, request.key, request.blocks)
            request.lesson = LatencySample(worker.pending_tokens(now), worker.load_seconds(now), question)
            pool.speeds.observe(worker, request, request.lesson)
        self._turn = worker.last_turn = self._turn + 1
        self._book(session, request, worker, now)
        return Selected(select.req_id, select.role, select.attempt, worker.id, request.cached_tokens)

    def _book(self, session: Session, request: Reservation, worker: WorkerLoad, now: float) -> None:
        self._admission.occupy(request, worker)
        worker.reserve(request, now)
        if session.lease:
            request.expires_at = now + session.lease

    def _release(self, request: Reservation, finish: Finish, now: float) -> None:
        request.finish, request.finished_at = finish, now
        worker, pool = request.worker, request.pool
        if worker is None:
            self._admission.release(request, finish, now)
        else:
            succeeded = finish.outcome is _OK
            if request.first_token_at is None:
                if succeeded and finish.role == "context":
                    worker.first_token(request, now)
                else:
                    worker.end_prefill(request, succeeded, now)
            self._admission.release(request, finish, now)
            worker.change_load(-1, now)
            if succeeded and request.lesson:
                pool.speeds.learn(worker, request, request.lesson, finish, now)
            if finish.cached_tokens >= 0 and self._tally and not worker.fed:
                self._tally.reported(request, finish)
        if len(request.blocks) >= DENSE_BLOCKS or request.key.conversation_id:
            explain.drop_hashes(request)

    def _refused(self, request: Reservation, refused: Refused, now: float) -> None:
        request.refusal = refused
        request.finished_at = now
        explain.drop_hashes(request)
        if self._tally:
            self._tally.refused(refused.reason)
