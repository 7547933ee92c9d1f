"""Selects workers while the coordinator is away: least load, within what the rest of the node leaves of each limit."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from math import ceil, inf
from typing import get_args

from msgspec import Struct
from msgspec.structs import replace

from frontends.routing.node_use import NodeUse, room
from ipc.admission.controller import AdmissionController
from ipc.admission.eligibility import PoolMember, WorkerPool, workers_by_model, workers_for_role
from ipc.admission.quota import Charge
from ipc.admission.ticket import Answer, Session
from ipc.engines import capabilities_of
from ipc.keys import Allowance, KeyLimits
from ipc.link import Finish, HeldReservation, Outcome, Select, Selected
from ipc.routing_key import RoutingKey
from ipc.settings.routing import Limits
from ipc.shared_limits import Load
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
    """Takes the messages of the coordinator's link and gives the same answers. It balances only its own load.

    `deliver` is called last in the method that decides an answer, and may call this object again.
    With no `node`, each limit is this selector's alone.
    """

    def __init__(
        self,
        limits: Limits,
        key_limits: Mapping[str, KeyLimits],
        deliver: Callable[[Answer], None],
        node: NodeUse | None = None,
    ) -> None:
        self.shares_limits = False  # There is a limit, so the node's other frontends must know this one's load.
        self._limits = limits
        self._key_limits = key_limits
        self._node = node
        self._fleet_limit: int | None = None
        self._worker_limits: dict[str, int] = {}
        self._spent_keys: dict[str, list[Allowance]] = {}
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
        if node:
            self._admission.open_window = node.shared.open_window

    def set_topology(self, topology: Topology, now: float) -> None:
        self._set_limits(topology, now)
        self._workers = {name: load for name, load in self._workers.items() if load.in_flight}
        for worker in topology.workers:
            load = self._load(worker.spec.id)
            load.capabilities = capabilities_of(worker)
            load.limit = self._worker_limits.get(load.id, inf)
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
        with self._deciding(now):
            self._admission.pools_changed(now)

    def declare(self, held: Iterable[HeldReservation], now: float) -> None:
        """Replaces all that is held or waits, with no answer. `held` is running, so it counts whatever the limits."""
        self._answers.clear()
        with self._deciding(now):
            for name in list(self._session.held):
                self._release(Finish(*name, Outcome.CANCELLED), now)
            for item in held:
                key = RoutingKey(item.num_tokens)
                select = Select(item.req_id, item.role, 0, item.model, key, tenant=item.tenant)
                worker = self._load(item.worker)
                ticket = self._session.held[item.req_id, item.role] = _Ticket(select, key, self._empty_pool, worker)
                self._admission.hold_quota(ticket)
                self._admission.occupy(ticket, worker)

    def select(self, select: Select, now: float, was_queued: bool = False) -> None:
        """Replaces any earlier selection with the same request id and role.

        A request that `was_queued` at the coordinator is in the coordinator's windows, so they cannot refuse it.
        """
        self._release(Finish(select.req_id, select.role, Outcome.CANCELLED), now)
        name = (select.model, select.role) if select.pinned is None else select.pinned
        pool = self._healthy_pools.get(name, self._empty_pool)
        if not (pool.is_coming or pool.can_serve(select)):
            pool = self._last_resort_pools.get(name, self._empty_pool)
        ticket = self._session.held[select.req_id, select.role] = _Ticket(select, select.key, pool)
        with self._deciding(now, select.tenant, was_queued):
            self._admission.dispatch(now)  # Room that another frontend has freed is for the queue first.
            if answer := self._admission.admit(self._session, ticket, now):
                self._answers.append(answer)

    def finish(self, finish: Finish, now: float) -> None:
        """Releases a reservation, or takes a selection out of the queue. Idempotent."""
        with self._deciding(now):
            self._release(finish, now)
            self._admission.dispatch(now)

    def tick(self, now: float) -> None:
        """Gives the queue the room that other frontends have freed, and refuses what has waited too long."""
        with self._deciding(now):
            self._admission.dispatch(now)
            self._admission.expire(now)

    @contextmanager
    def _deciding(self, now: float, key: str | None = None, was_queued: bool = False) -> Iterator[None]:
        """Counts the other frontends' use first. Afterwards it tells them the new load, and delivers the answers."""
        if self._node and self.shares_limits:
            with self._node.shared.locked():
                others = self._node.shared.loads(now)
                self._leave_room_for(others)
                if key is not None:
                    self._count_elsewhere(self._node, key, others, now, was_queued)
                yield
                self._publish_load(now)
        else:
            yield
        self._flush()

    def _leave_room_for(self, others: list[Load]) -> None:
        if self._fleet_limit:
            self._admission.fleet_limit = room(self._fleet_limit, sum(load.running for load in others), others)
        by_worker: Counter[str] = Counter()
        for load in others:
            by_worker.update(load.by_worker)
        for worker_id, limit in self._worker_limits.items():
            self._workers[worker_id].set_limit(room(limit, by_worker[worker_id], others))

    def _count_elsewhere(self, node: NodeUse, key: str, others: list[Load], now: float, was_queued: bool) -> None:
        quota = self._admission.quotas.get(key)
        if quota is None:
            return
        quota.in_flight_elsewhere = sum(load.by_key.get(key, 0) for load in others)
        uses = node.shared.frontends_uses if was_queued else node.uses
        if quota.limits.requests_per_minute:
            quota.requests.set_elsewhere(uses(key, "requests", now))
        if quota.limits.tokens_per_minute:
            quota.tokens.set_elsewhere(uses(key, "tokens", now))
        if quota.limits.tokens_per_day or quota.limits.tokens_per_month:
            quota.set_allowances(self._spent_keys.get(key, []) + node.allowances(key, now), now - time.time())

    def _publish_load(self, now: float) -> None:
        if self._node and self.shares_limits:
            admission = self._admission
            load = Load(
                running=admission.in_flight,
                by_worker={name: load.in_flight for name, load in self._workers.items() if load.in_flight},
                by_key={name: quota.in_flight for name, quota in admission.quotas.items() if quota.in_flight},
                has_waiters=bool(admission.queue.waiters),
            )
            self._node.shared.write(load, now)

    def _set_limits(self, topology: Topology, now: float) -> None:
        """Takes this node's part of each limit, and this frontend's part of the queue."""
        if self._node:
            self._node.read_terms()
        self._fleet_limit = self._node_part(self._limits.max_in_flight)
        self._worker_limits = {
            worker.spec.id: limit
            for worker in topology.workers
            if (limit := self._node_part(worker.spec.max_in_flight or self._limits.max_in_flight_per_worker))
        }
        added = {key.name: key.rules.limits for key in topology.added_keys.keys}
        key_limits = {
            name: replace(
                whole,
                max_in_flight=self._node_part(whole.max_in_flight),
                requests_per_minute=self._node_part(whole.requests_per_minute),
                tokens_per_minute=self._node_part(whole.tokens_per_minute),
            )
            for name, whole in {**added, **self._key_limits}.items()
        }
        queue_size = ceil(self._limits.queue_size / topology.frontends)
        limits = replace(self._limits, max_in_flight=self._fleet_limit, queue_size=queue_size)
        self._admission.configure(limits, key_limits, [self._session])
        self._spent_keys = {name: [allowance] for name, allowance in topology.spent_keys.items()}
        self._admission.set_allowances(self._spent_keys, now - time.time())
        self.shares_limits = bool(self._node and (self._fleet_limit or self._worker_limits or self._admission.quotas))

    def _node_part(self, limit: int | None) -> int | None:
        return self._node.node_part(limit) if self._node else limit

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
