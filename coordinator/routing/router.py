"""The routing core: admits requests, places them and keeps the ledger. `now` is monotonic, in seconds."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from coordinator.routing import explain, feedback
from coordinator.routing.conversations import ConversationModels
from coordinator.routing.index.prefix_index import PrefixIndex
from coordinator.routing.index.sampling import DENSE_BLOCKS, sampled_blocks
from coordinator.routing.ledger import Reservation, WorkerLoad
from coordinator.routing.metrics import RoutingMetrics
from coordinator.routing.policies.cache_aware.shortlist import SMALL_POOL
from coordinator.routing.pools import Pools
from coordinator.routing.snapshot import Record, restore_snapshot, take_snapshot
from ipc.admission import ticket
from ipc.admission.controller import AdmissionController
from ipc.admission.ticket import Answer
from ipc.counters import Counters
from ipc.keys import KeyLimits
from ipc.link import Finish, HeldReservation, Outcome, Refusal, Refused, Select, Selected
from ipc.replicas import GroupStatus, PoolLoad
from ipc.routing_key import RoutingKey
from ipc.settings.routing import Limits, RoutingSettings
from ipc.workers import PREFILL, ModelStatus, Role, Worker

_ASSUMED_BLOCK_TOKENS = 32  # for a caller that gives hashes and no size
_IN_USE_SECONDS = 60  # after its last selection, for a pool
_OK = Outcome.OK

Session = ticket.Session[Reservation]


class Router:
    """Chooses a worker for each selection, and counts its load until its session finishes it."""

    def __init__(self, counters: Counters | None = None) -> None:
        self._metrics = RoutingMetrics(counters) if counters else None
        self._pools = Pools()
        self.admission = AdmissionController[Reservation, WorkerLoad](self._place, self._on_refused)
        self._waiters = self.admission.queue.waiters
        self._sessions: set[Session] = set()
        self._conversations = ConversationModels()
        self.on_model_awaited: Callable[[], None] = lambda: None  # It must not call the router.
        self.selections = 0
        self._recent: deque[Reservation] = deque(maxlen=explain.RECORDS)

    def configure(
        self, policy: str, routing: RoutingSettings, limits: Limits, key_limits: Mapping[str, KeyLimits], now: float
    ) -> None:
        """Applies new settings. Load, the index and what each API key has used all carry over."""
        self._pools.configure(policy, routing, limits.max_in_flight_per_worker)
        self.admission.configure(limits, key_limits, self._sessions)
        self.admission.dispatch(now)

    def set_workers(
        self,
        workers: Iterable[Worker],
        now: float,
        models: Mapping[str, ModelStatus] | None = None,
        groups: Iterable[GroupStatus] = (),
    ) -> None:
        """`models` may have no worker yet, and `groups` say whose load to measure."""
        self._pools.set_workers(workers, models or {})
        self._pools.measure(groups)
        self.admission.pools_changed(now)

    def open(self, deliver: Callable[[Answer], None], lease: float | None = None) -> Session:
        """`deliver` gets the answers to selections that waited. It must not call the router."""
        session = Session(deliver, lease)
        self._sessions.add(session)
        return session

    def select(self, session: Session, select: Select, now: float) -> Answer | None:
        """None: the request waits, and its answer goes to the session's `deliver`."""
        name = (select.req_id, select.role)
        replaced = name in session.held
        if replaced:
            self._cancel(session, name, now)
        if select.split and (model := self._conversations.settle(select.split, select.model)) != select.model:
            return Refused(select.req_id, select.role, select.attempt, Refusal.OTHER_MODEL, model)
        key = select.key
        blocks = key.block_hashes
        if not key.from_text:
            if key.num_tokens <= 0:
                key = replace(key, num_tokens=len(blocks) * (key.block_tokens or _ASSUMED_BLOCK_TOKENS))
            if len(blocks) > DENSE_BLOCKS:
                blocks = sampled_blocks(key)
        pools = self._pools
        if select.pinned is None:
            pool = pools.by_name.get((select.model, select.role), pools.empty_pool)
        else:
            pool = pools.pinned.get(select.pinned, pools.empty_pool)
        reservation = session.held[name] = Reservation(select, key, blocks, pool, now, pools.prefix_filter.add(blocks))
        self._recent.append(reservation)
        answer = self.admission.admit(session, reservation, now)
        if answer is None:
            reservation.max_match_blocks = len(blocks)  # A worker may get the same prompt while this one waits.
            if pool.is_coming:
                self.on_model_awaited()
        if replaced:
            self.admission.dispatch(now)
        return answer

    def first_token(self, session: Session, req_id: int, role: Role, now: float) -> str | None:
        """Returns the worker's id, if the reservation is known."""
        reservation = session.held.get((req_id, role))
        if reservation is None or (worker := reservation.worker) is None:
            return None
        if reservation.first_token_at is None:
            worker.first_token(reservation, now)
        return worker.id

    def finish(self, session: Session, finish: Finish, now: float) -> str | None:
        """Returns the worker's id, if this released a reservation."""
        reservation = session.held.pop((finish.req_id, finish.role), None)
        if reservation is None:
            return None
        worker_id = self._release(reservation, finish, now)
        if self._waiters:
            self.admission.dispatch(now)
        return worker_id

    def renew(self, session: Session, req_id: int, role: Role, now: float) -> bool:
        reservation = session.held.get((req_id, role))
        if reservation and reservation.worker and session.lease:
            reservation.expires_at = now + session.lease
        return reservation is not None

    def declare(self, session: Session, held: Iterable[HeldReservation], now: float) -> None:
        """Makes `held` all that the session holds. Those requests are running, so they count whatever the limits."""
        declared = {(item.req_id, item.role): item for item in held}
        for name, reservation in list(session.held.items()):
            item = declared.get(name)
            if item is None or reservation.worker is None or reservation.worker.id != item.worker:
                self._cancel(session, name, now)
            elif not item.prefilling:
                reservation.worker.end_prefill(reservation, True, now)
        for name, item in declared.items():
            if name not in session.held:
                self._adopt(session, item, now)
        self.admission.dispatch(now)

    def drop(self, session: Session, now: float) -> None:
        self.declare(session, (), now)
        self._sessions.discard(session)

    def tick(self, now: float) -> None:
        """Ends the waits and leases that have run out."""
        self.admission.expire(now)
        for session in self._sessions:
            if session.lease:
                for name in [name for name, reservation in session.held.items() if reservation.expires_at <= now]:
                    self.finish(session, Finish(*name, Outcome.CANCELLED), now)

    @property
    def queue_length(self) -> int:
        return len(self._waiters) + len(self.admission.awaiting_load.waiters)

    def awaited_models(self) -> tuple[str, ...]:
        return tuple(sorted({ticket.select.model for ticket in self.admission.awaiting_load.waiters}))

    def sample_loads(self, now: float) -> tuple[PoolLoad, ...]:
        """The load of each measured model that has a worker."""
        queued = Counter(ticket.pool.meter for ticket in self._waiters)
        loads = []
        for meter in self._pools.meters.values():
            pool = self._pools.by_name.get((meter.model, PREFILL if meter.is_prefill else "any"))
            if pool and pool.members:
                loads.append(meter.sample(pool.members, queued[meter], now))
        return tuple(loads)

    def snapshot(self) -> Iterator[Record]:
        return take_snapshot(self._pools)

    def restore(self, records: Iterable[Record]) -> None:
        """Starts from another router's `snapshot`. Call it after `set_workers`."""
        restore_snapshot(self._pools, records)

    def contested_workers(self, now: float) -> set[str]:
        """The workers that recent selections have had a choice between."""
        # A pool in use takes samples, which keeps `next_sample_at` close to its last selection.
        in_use = (pool for pool in self._pools.by_name.values() if pool.next_sample_at > now - _IN_USE_SECONDS)
        return {worker.id for pool in in_use if len(pool.members) > 1 for worker in pool.members}

    def has_outside_load(self, worker_id: str) -> bool:
        worker = self._pools.loads.get(worker_id)
        return worker is not None and worker.outside.requests > 0

    def report_load(self, worker_id: str, outside: int, waiting: int, now: float) -> None:
        """`outside`: the engine's requests that bypassed this router. `waiting`: all those in the engine's queue."""
        if worker := self._pools.loads.get(worker_id):
            pools = (pool for pool in self._pools.by_name.values() if pool in worker.pools) if outside else ()
            tokens = max((pool.latency.uncached_tokens.value for pool in pools), default=0.0)
            worker.report_load(outside, waiting, tokens, now)

    def forget_outside_load(self, worker_id: str) -> None:
        if worker := self._pools.loads.get(worker_id):
            worker.forget_outside_load()

    def in_flight(self, worker_id: str) -> int:
        worker = self._pools.loads.get(worker_id)
        return worker.in_flight if worker else 0

    def streams(self, worker_id: str) -> int:
        """The worker's requests that have had a first token."""
        worker = self._pools.loads.get(worker_id)
        return worker.streams if worker else 0

    def prefix_index(self, worker_id: str) -> PrefixIndex | None:
        """The index that the worker's cache events write to."""
        worker = self._pools.loads.get(worker_id)
        return worker.index if worker else None

    def worker_stats(self, worker_id: str, now: float) -> dict[str, Any]:
        worker = self._pools.loads.get(worker_id) or WorkerLoad(worker_id, self._pools.prefix_filter)
        return explain.worker_stats(worker, now)

    def warnings(self) -> list[str]:
        return self._pools.warnings()

    def explain(self, req_id: int) -> dict[str, Any] | None:
        return explain.explanation(req_id, self._recent, time.time() - time.monotonic())

    def timelines(self, limit: int = 256) -> list[dict[str, Any]]:
        """The one call that another thread may make: it copies the records in one step, and only reads."""
        return explain.timelines(list(self._recent), limit, time.time() - time.monotonic())

    def _place(self, session: Session, reservation: Reservation, workers: list[WorkerLoad], now: float) -> Selected:
        pool = reservation.pool
        worker = self._pools.policies[pool].choose(reservation, workers, now)
        if reservation.match_blocks < 0:
            reservation.match_blocks = worker.match_blocks(reservation)
        if reservation.candidate_scores is None:
            explain.record_candidates(reservation, workers[:SMALL_POOL], worker, now)
        if now >= pool.next_sample_at:
            feedback.start_sample(reservation, worker, reservation.candidates or workers[:SMALL_POOL], now)
        self.selections = worker.last_turn = self.selections + 1
        self.admission.occupy(reservation, worker)
        worker.reserve(reservation, now)
        if pool.meter:
            pool.meter.placed(reservation, worker)
        if session.lease:
            reservation.expires_at = now + session.lease
        select = reservation.select
        return Selected(select.req_id, select.role, select.attempt, worker.id, reservation.cached_tokens)

    def _adopt(self, session: Session, item: HeldReservation, now: float) -> None:
        """Counts a running request that this router did not place."""
        key = RoutingKey(item.num_tokens)
        # It is taken as non-streaming, so that its prompt work runs down even if no first token is reported.
        select = Select(item.req_id, item.role, 0, item.model, key, stream=False, tenant=item.tenant)
        pool = self._pools.by_name.get((item.model, item.role), self._pools.empty_pool)
        reservation = session.held[item.req_id, item.role] = Reservation(select, key, [], pool, now)
        worker = self._pools.load_of(item.worker)
        self.admission.hold_quota(reservation)
        self.admission.occupy(reservation, worker)
        worker.reserve(reservation, now)
        if pool.meter:
            pool.meter.placed(reservation, worker)
        if not item.prefilling:
            worker.end_prefill(reservation, True, now)

    def _cancel(self, session: Session, name: tuple[int, Role], now: float) -> None:
        self._release(session.held.pop(name), Finish(*name, Outcome.CANCELLED), now)

    def _release(self, reservation: Reservation, finish: Finish, now: float) -> str | None:
        reservation.finish = finish
        reservation.finished_at = now
        worker = reservation.worker
        if worker is None:
            self.admission.release(reservation, finish, now)
            reservation.drop_hashes()
            return None
        succeeded = finish.outcome is _OK
        if reservation.first_token_at is None:
            if succeeded and finish.role == PREFILL:
                worker.first_token(reservation, now)
            else:
                worker.end_prefill(reservation, succeeded, now)
        if reservation.first_token_at is not None:
            worker.streams -= 1
        self.admission.release(reservation, finish, now)
        worker.load_changed(-1, now)
        if meter := reservation.pool.meter:
            meter.released(reservation, finish, now)
        if succeeded and reservation.sample:
            feedback.learn(reservation, worker, reservation.sample, finish, now)
        if self._metrics and finish.cached_tokens >= 0 and not worker.has_remote_prefill:
            self._metrics.count_cached_tokens(reservation, finish)
        if len(reservation.blocks) >= DENSE_BLOCKS or reservation.key.conversation_id:
            reservation.drop_hashes()
        return worker.id

    def _on_refused(self, reservation: Reservation, refused: Refused, now: float) -> None:
        reservation.refusal = refused
        reservation.finished_at = now
        reservation.drop_hashes()
        if refused.reason is Refusal.WOULD_WAIT:
            if meter := reservation.pool.meter:
                meter.overflowed()
        elif self._metrics:
            self._metrics.count_refusal(refused.reason)
