"""Selects workers while the coordinator is away: least load, within this frontend's share of each limit. No I/O."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from math import inf
from typing import get_args

from msgspec import Struct
from msgspec.structs import replace

from ipc.admission.controller import AdmissionController
from ipc.admission.eligibility import PoolMember, WorkerPool, workers_by_model, workers_for_role
from ipc.admission.quota import Charge
from ipc.admission.ticket import Answer, Session
from ipc.engines import capabilities_of
from ipc.keys import KeyLimits
from ipc.link import Finish, HeldReservation, Outcome, Select, Selected
from ipc.routing_key import RoutingKey
from ipc.settings.routing import Limits
from ipc.workers import Role, Topology, Worker

# For this long after a failure, a worker is chosen only if no other has room.
_AVOID_SECONDS = 3.0

# A pool is named by its model and role, or by the id of the one worker that pinned requests need.
_PoolName = tuple[str, Role] | str


class _WorkerLoad(PoolMember):
    __slots__ = ("last_turn", "avoid_until")

    def __init__(self, worker_id: str) -> None:
        super().__init__(worker_id)
        self.last_turn = 0
        self.avoid_until = -inf


_Pool = WorkerPool[_WorkerLoad]


class _Ticket(Struct, eq=False):
    select: Select
    key: RoutingKey
    pool: _Pool
    worker: _WorkerLoad | None = None
    charge: Charge | None = None


class LocalSelector:
    """Takes the messages of the coordinator's link and gives the same answers, from this frontend's load alone.

    `deliver` is called last in the method that decides an answer, and may call this object again.
    """

    def __init__(self, limits: Limits, key_limits: Mapping[str, KeyLimits], deliver: Callable[[Answer], None]) -> None:
        self._limits = limits
        self._key_limits = key_limits
        self._deliver = deliver
        self._answers: deque[Answer] = deque()
        self._delivering = False
        self._session: Session[_Ticket] = Session(self._answers.append)
        self._admission: AdmissionController[_Ticket, _WorkerLoad] = AdmissionController(self._place)
        self._workers: dict[str, _WorkerLoad] = {}
        self._healthy_pools: dict[_PoolName, _Pool] = {}
        # These pools include unhealthy workers. Nobody reports a recovery now, so such a worker is worth a try.
        self._last_resort_pools: dict[_PoolName, _Pool] = {}
        self._empty_pool = _Pool("any")
        self._turn = 0

    def set_topology(self, topology: Topology, now: float) -> None:
        added = {key.name: key.rules.limits for key in topology.added_keys.keys}
        self._share_limits({**added, **self._key_limits}, topology.frontends)
        spent = {name: [allowance] for name, allowance in topology.spent_keys.items()}
        self._admission.set_allowances(spent, now - time.time())
        self._workers = {name: load for name, load in self._workers.items() if load.in_flight}
        for worker in topology.workers:
            load = self._load(worker.spec.id)
            load.capabilities = capabilities_of(worker)
            limit = worker.spec.max_in_flight or self._limits.max_in_flight_per_worker
            load.limit = _share(limit, topology.frontends) or inf
        healthy: dict[_PoolName, list[Worker]] = {}
        last_resort: dict[_PoolName, list[Worker]] = {worker.spec.id: [worker] for worker in topology.workers}
        for model, serving in workers_by_model(topology.workers, topology.models).items():
            for role in get_args(Role):
                workers = workers_for_role(serving, role)
                healthy[model, role] = [worker for worker in workers if worker.state == "healthy"]
                last_resort[model, role] = [worker for worker in workers if worker.state != "draining"]
        self._healthy_pools = self._refill(self._healthy_pools, healthy)
        self._last_resort_pools = self._refill(self._last_resort_pools, last_resort)
        for model, status in topology.models.items():
            for role in get_args(Role):
                self._healthy_pools[model, role].await_model(status)
        self._admission.pools_changed(now)
        self._flush()

    def declare(self, held: Iterable[HeldReservation], now: float) -> None:
        """Replaces all that is held or waits, with no answer. `held` is running, so it counts whatever the limits."""
        self._answers.clear()
        for name in list(self._session.held):
            self._release(Finish(*name, Outcome.CANCELLED), now)
        for item in held:
            key = RoutingKey(item.num_tokens)
            select = Select(item.req_id, item.role, 0, item.model, key, tenant=item.tenant)
            worker = self._load(item.worker)
            ticket = self._session.held[item.req_id, item.role] = _Ticket(select, key, self._empty_pool, worker)
            self._admission.hold_quota(ticket)
            self._admission.occupy(ticket, worker)

    def select(self, select: Select, now: float) -> None:
        """Replaces any earlier selection with the same request id and role."""
        self._release(Finish(select.req_id, select.role, Outcome.CANCELLED), now)
        name = (select.model, select.role) if select.pinned is None else select.pinned
        pool = self._healthy_pools.get(name, self._empty_pool)
        if not (pool.is_coming or pool.can_serve(select)):
            pool = self._last_resort_pools.get(name, self._empty_pool)
        ticket = self._session.held[select.req_id, select.role] = _Ticket(select, select.key, pool)
        if answer := self._admission.admit(self._session, ticket, now):
            self._answers.append(answer)
        self._admission.dispatch(now)
        self._flush()

    def finish(self, finish: Finish, now: float) -> None:
        """Releases a reservation, or takes a selection out of the queue. Idempotent."""
        self._release(finish, now)
        self._admission.dispatch(now)
        self._flush()

    def tick(self, now: float) -> None:
        """Refuses the requests that have waited too long."""
        self._admission.expire(now)
        self._flush()

    def _share_limits(self, whole: Mapping[str, KeyLimits], frontends: int) -> None:
        limits = Limits(
            max_in_flight=_share(self._limits.max_in_flight, frontends),
            queue_size=_share(self._limits.queue_size, frontends) or 0,
            queue_timeout=self._limits.queue_timeout,
            load_timeout=self._limits.load_timeout,
        )
        key_limits = {
            name: replace(
                key,
                max_in_flight=_share(key.max_in_flight, frontends),
                requests_per_minute=_share(key.requests_per_minute, frontends),
                tokens_per_minute=_share(key.tokens_per_minute, frontends),
            )
            for name, key in whole.items()
        }
        self._admission.configure(limits, key_limits, [self._session])

    def _refill(self, pools: dict[_PoolName, _Pool], members: dict[_PoolName, list[Worker]]) -> dict[_PoolName, _Pool]:
        """Pools with those members. An existing pool is reused or emptied, because queued requests refer to it."""
        for pool in pools.values():
            pool.set_members([])
        refilled = {}
        for name, workers in members.items():
            pool = refilled[name] = pools.get(name) or _Pool("any" if isinstance(name, str) else name[1])
            pool.set_members([self._workers[worker.spec.id] for worker in workers])
        return refilled

    def _load(self, worker_id: str) -> _WorkerLoad:
        if worker_id not in self._workers:
            self._workers[worker_id] = _WorkerLoad(worker_id)
        return self._workers[worker_id]

    def _place(self, session: Session[_Ticket], ticket: _Ticket, workers: list[_WorkerLoad], now: float) -> Selected:
        worker = ticket.worker = min(workers, key=lambda load: (now < load.avoid_until, load.in_flight, load.last_turn))
        self._turn += 1
        worker.last_turn = self._turn
        self._admission.occupy(ticket, worker)
        select = ticket.select
        return Selected(select.req_id, select.role, select.attempt, worker.id, 0)

    def _release(self, finish: Finish, now: float) -> None:
        if ticket := self._session.held.pop((finish.req_id, finish.role), None):
            self._admission.release(ticket, finish, now)
            if ticket.worker and finish.outcome in (Outcome.FAILED, Outcome.UNREACHABLE):
                ticket.worker.avoid_until = now + _AVOID_SECONDS

    def _flush(self) -> None:
        """Delivers the answers in order. A nested call leaves its answers to the outer one, which bounds the stack."""
        if self._delivering:
            return
        self._delivering = True
        try:
            while self._answers:
                self._deliver(self._answers.popleft())
        finally:
            self._delivering = False


def _share(limit: int | None, frontends: int) -> int | None:
    """One frontend's part of a limit. It is at least 1, so that every frontend can serve."""
    return limit and max(1, limit // max(1, frontends))
