"""Applies the limits: a request is placed at once, queued or refused.

The owner calls `dispatch` after anything that frees capacity. So if a new request finds a free worker, no
queued request could have used that worker, and the new request may skip the queue.

A request whose model is not loaded waits apart, with limits of its own, and joins the queue once the model is there.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from math import ceil, inf
from typing import Generic

from ipc.admission.eligibility import M
from ipc.admission.queue import FairQueue
from ipc.admission.quota import Quota
from ipc.admission.ticket import Answer, Session, T
from ipc.admission.window import Cells, Quantity, Window, private_cells
from ipc.keys import Allowance, KeyLimits
from ipc.link import Finish, Refusal, Refused, Selected
from ipc.settings.routing import Limits
from ipc.workers import PREFILL

# The requests that may wait for models to load, if `queue_size` is smaller.
_AWAITING_LOAD = 4096


class AdmissionController(Generic[T, M]):
    """Counts requests against the limits of workers, API keys and the fleet. Its owner chooses the workers.

    `place` picks one of the given workers, sets the ticket's `worker` and calls `occupy`.
    `on_refused` hears of each refusal, after the ticket has left its session.
    """

    def __init__(
        self,
        place: Callable[[Session[T], T, list[M], float], Selected],
        on_refused: Callable[[T, Refused, float], None] | None = None,
    ) -> None:
        self.queue: FairQueue[T] = FairQueue()
        self.awaiting_load: FairQueue[T] = FairQueue()
        self.quotas: dict[str, Quota] = {}  # of the API keys that have limits
        self.fleet_limit: float = inf
        self.in_flight = 0  # Prefill selections are left out, so that a disaggregated request counts once.
        # Gives the cells of a key's window. Set it before `configure`, for windows that other processes can read.
        self.open_window: Callable[[str, Quantity], Cells] = lambda key, quantity: private_cells()
        self._place = place
        self._on_refused = on_refused
        self._limits = Limits()

    def configure(self, limits: Limits, key_limits: Mapping[str, KeyLimits], sessions: Iterable[Session[T]]) -> None:
        """Sets new limits. Each key keeps what it has used, and a newly limited key's requests start to count."""
        self._limits = limits
        self.fleet_limit = limits.max_in_flight or inf
        limited = {name: limit for name, limit in key_limits.items() if limit != KeyLimits()}
        self.quotas = {name: self.quotas.get(name) or self._open_quota(name) for name in limited}
        for name, quota in self.quotas.items():
            quota.limits = limited[name]
        for session in sessions:
            for ticket in session.held.values():
                self.hold_quota(ticket)

    def set_allowances(self, allowances: Mapping[str, Sequence[Allowance]], clock_offset: float) -> None:
        for name, quota in self.quotas.items():
            quota.set_allowances(allowances.get(name, ()), clock_offset)

    def admit(self, session: Session[T], ticket: T, now: float) -> Answer | None:
        """Decides on a ticket that is in `session.held`. None: it waits, and its answer goes to `session.deliver`."""
        select = ticket.select
        pool = ticket.pool
        workers = pool.open
        if select.exclude or select.requires & pool.missing_capabilities:  # This test saves most requests a call.
            workers = pool.open_for(select)
        if not workers and not (pool.is_coming or pool.can_serve(select)):
            return self._refuse_unservable(session, ticket, now)
        if self.quotas and (quota := self.quotas.get(select.tenant)) and select.role != PREFILL:
            tokens = pool.estimated_tokens(ticket.key)
            if select.retry:
                ticket.charge = quota.hold(tokens)
            elif exceeded := quota.exceeded_limit(tokens, now):
                message = f"this API key is limited to {exceeded.description}"
                return self._refuse(session, ticket, Refusal.RATE_LIMIT, message, now, exceeded.retry_after)
            else:
                ticket.charge = quota.charge(tokens, now)
        if workers and (self.in_flight < self.fleet_limit or select.role == PREFILL):
            return self._place(session, ticket, workers, now)
        if select.can_overflow and not (workers or pool.is_coming):
            return self._refuse(session, ticket, Refusal.WOULD_WAIT, "its workers are full", now)
        return self._enqueue(session, ticket, now)

    def occupy(self, ticket: T, worker: M) -> None:
        """Counts a request as running on the worker, whatever the limits."""
        worker.in_flight += 1
        if worker.in_flight == worker.limit:
            for pool in worker.pools:
                pool.open.remove(worker)
        if ticket.select.role != PREFILL:
            self.in_flight += 1

    def hold_quota(self, ticket: T) -> None:
        """Counts a request that was admitted earlier, or elsewhere, among its key's requests in flight."""
        select = ticket.select
        if ticket.charge is None and select.role != PREFILL and (quota := self.quotas.get(select.tenant)):
            ticket.charge = quota.hold(ticket.pool.estimated_tokens(ticket.key))

    def release(self, ticket: T, finish: Finish, now: float) -> None:
        """Frees what a running or waiting ticket holds."""
        worker = ticket.worker
        if worker is None:
            self._withdraw(ticket)
            return
        if finish.role != PREFILL:
            self.in_flight -= 1
        if worker.in_flight == worker.limit:
            for pool in worker.pools:
                pool.open.append(worker)
        worker.in_flight -= 1
        if charge := ticket.charge:
            charge.quota.settle(charge, finish, now)

    def dispatch(self, now: float) -> None:
        """Places queued requests until none fits."""
        queue = self.queue
        while queue.waiters and (waiter := queue.pop_placeable(self.in_flight < self.fleet_limit)):
            ticket = waiter.ticket
            waiter.session.deliver(self._place(waiter.session, ticket, ticket.pool.open_for(ticket.select), now))

    def pools_changed(self, now: float) -> None:
        """Places the waiting requests that now fit, and refuses those that no worker can serve or will."""
        for queue in (self.queue, self.awaiting_load):
            for waiter in list(queue.waiters.values()):
                ticket = waiter.ticket
                if not (ticket.pool.is_coming or ticket.pool.can_serve(ticket.select)):
                    waiter.session.deliver(self._refuse_unservable(waiter.session, ticket, now))
                elif queue is not self._queue_of(ticket):
                    queue.remove(ticket)
                    self._queue_of(ticket).push(waiter.session, ticket, now)
        self.dispatch(now)

    def expire(self, now: float) -> None:
        """Refuses the requests that have waited for `queue_timeout`, or for `load_timeout`."""
        limits = self._limits
        for queue, timeout, reason, lack in (
            (self.queue, limits.queue_timeout, Refusal.QUEUE_TIMEOUT, "no worker had room"),
            (self.awaiting_load, limits.load_timeout, Refusal.LOAD_TIMEOUT, "the model was not loaded"),
        ):
            while (waiter := queue.oldest()) and waiter.since + timeout <= now:
                message = f"{lack} within {timeout:g} s"
                waiter.session.deliver(self._refuse(waiter.session, waiter.ticket, reason, message, now))

    def _open_quota(self, key: str) -> Quota:
        return Quota(KeyLimits(), Window(self.open_window(key, "requests")), Window(self.open_window(key, "tokens")))

    def _queue_of(self, ticket: T) -> FairQueue[T]:
        return self.awaiting_load if ticket.pool.is_coming else self.queue

    def _enqueue(self, session: Session[T], ticket: T, now: float) -> Refused | None:
        queue = self._queue_of(ticket)
        queue.push(session, ticket, now)
        size = self._limits.queue_size
        message = f"the fleet is at its limit and its queue of {size} is full"
        if queue is self.awaiting_load:
            size = max(size, _AWAITING_LOAD)
            message = f"{size} requests already wait for models to load"
        if len(queue.waiters) <= size:
            return None
        # The request that is shed need not be the new one, so that a key that fills the queue locks no other out.
        shed = queue.first_to_shed()
        refused = self._refuse(shed.session, shed.ticket, Refusal.QUEUE_FULL, message, now)
        if shed.ticket is ticket:
            return refused
        shed.session.deliver(refused)
        return None

    def _withdraw(self, ticket: T) -> None:
        for queue in (self.queue, self.awaiting_load):
            if ticket in queue.waiters:
                queue.remove(ticket)
        if charge := ticket.charge:
            charge.quota.refund(charge)

    def _refuse_unservable(self, session: Session[T], ticket: T, now: float) -> Refused:
        select = ticket.select
        members = ticket.pool.members
        kind = "worker" if select.role == "any" else f"{select.role} worker"
        if select.pinned is not None:
            message = f"worker {select.pinned} is not available"
        elif any(member.id not in select.exclude for member in members):
            message = f"no healthy {kind} of {select.model[:200]} supports this request"
        else:
            message = f"no {'other ' if members else ''}healthy {kind} serves {select.model[:200]}"
        return self._refuse(session, ticket, Refusal.NO_WORKER, message, now, 1)

    def _refuse(
        self, session: Session[T], ticket: T, reason: Refusal, message: str, now: float, retry_after: int = 0
    ) -> Refused:
        select = ticket.select
        if not retry_after:  # Suggest as long as the oldest waiter has waited.
            oldest = self.queue.oldest()
            waited = now - oldest.since if oldest else 0.0
            retry_after = max(1, ceil(min(waited, self._limits.queue_timeout)))
        del session.held[select.req_id, select.role]
        self._withdraw(ticket)
        refused = Refused(select.req_id, select.role, select.attempt, reason, message, retry_after)
        if self._on_refused:
            self._on_refused(ticket, refused, now)
        return refused
