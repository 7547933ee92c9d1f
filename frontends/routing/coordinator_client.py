"""The proxy's `Selector`. It asks the coordinator, or the local selector whenever the coordinator is away or silent.

While the coordinator is away, nothing is sent to it but one ping. When it speaks again, one `Declare` replaces
all that it believed about this frontend, which also releases whatever it selected too late.

Limits hold meanwhile because a node's frontends show each other their load, from the first sign of trouble.
"""

import asyncio
import logging
from collections.abc import Callable, Mapping
from math import inf

from msgspec.structs import replace

from frontends.api.errors import ApiError
from frontends.api.usage import UNREPORTED, Counts
from frontends.proxy.ports import Reservation, SelectionListener
from frontends.proxy.request import ProxyRequest
from frontends.proxy.topology import TopologyView, meets
from frontends.routing.local import LocalSelector
from frontends.routing.node_use import NodeUse
from ipc import metrics
from ipc.counters import Counters
from ipc.keys import KeyLimits
from ipc.link import (
    SILENCE_SECONDS,
    Declare,
    Finish,
    FirstToken,
    HeldReservation,
    Outcome,
    Ping,
    Pong,
    Refusal,
    Refused,
    Select,
    Selected,
    ToCoordinator,
    ToFrontend,
)
from ipc.settings.routing import Limits
from ipc.workers import Role, Topology

# When the link closes, the time that the other frontends get to show their load before this one admits a request.
_LOAD_EXCHANGE_SECONDS = 0.1

log = logging.getLogger(__name__)


class CoordinatorClient:
    def __init__(
        self,
        topology: TopologyView,
        limits: Limits,
        key_limits: Mapping[str, KeyLimits],
        counters: Counters,
        now: Callable[[], float],
        node: NodeUse | None = None,
    ) -> None:
        self.active: set[str] = set()  # the workers that produced output since the last ping
        self.on_topology: list[Callable[[], None]] = []
        self._topology = topology
        self._counters = counters
        self._now = now
        self._local = LocalSelector(limits, key_limits, self._queue_local_answer, node)
        self._local_answers: list[Selected | Refused] = []
        self._link: Callable[[ToCoordinator], None] | None = None
        self._send: Callable[[ToCoordinator], None] = self._send_locally  # to whichever selector is in charge
        self._is_local = True
        self._live: dict[int, Reservation] = {}  # by attempt, in the order of asking
        self._attempts = 0
        self._ping_serial = 0
        self._pinged_at = inf  # when the unanswered ping was sent
        self._attempts_at_ping = 0
        self._attempts_heard = 0  # The coordinator has read the selections up to this attempt.
        self._paused_until: float | None = None  # While it is set, the local selector is asked for no worker.

    # As a `Selector`.

    def select(
        self, request: ProxyRequest, role: Role, listener: SelectionListener, exclude: tuple[str, ...], retry: bool
    ) -> Reservation:
        self._attempts = attempt = self._attempts + 1
        select = Select(
            request.id,
            role,
            attempt,
            request.model,
            request.key,
            request.stream,
            request.tenant,
            request.priority,
            exclude,
            retry,
            request.pinned,
            request.requires,
            request.can_overflow,
            request.split,
        )
        self._live[attempt] = reservation = Reservation(select, listener)
        self._send(select)
        return reservation

    def first_token(self, reservation: Reservation) -> None:
        reservation.prefilling = False
        select = reservation.select
        self._send(FirstToken(select.req_id, select.role))

    def finish(self, reservation: Reservation, outcome: Outcome, counts: Counts = UNREPORTED) -> None:
        reservation.listener = None
        select = reservation.select
        if self._live.pop(select.attempt, None):
            prompt, cached, completion = counts
            self._send(Finish(select.req_id, select.role, outcome, prompt, cached, completion))

    # As the listener of the link.

    def on_link_up(self, send: Callable[[ToCoordinator], None]) -> None:
        self._link = self._send = send
        self._is_local = False
        self._pinged_at = inf
        self._attempts_at_ping = 0
        self._attempts_heard = 0
        self._paused_until = None
        self._show_load()  # Other frontends may route by themselves for a moment longer.
        self._local_answers.clear()
        send(Declare(self._held()))
        self._ask_again()

    def on_link_down(self) -> None:
        self._link = None
        if not self._is_local:
            log.warning("the coordinator is away; routing on the last known topology")
            self._go_local(pause=_LOAD_EXCHANGE_SECONDS)

    def on_messages(self, messages: list[ToFrontend]) -> None:
        for message in messages:
            if type(message) is Selected or type(message) is Refused:
                if not self._is_local:
                    self._on_answer(message)
            elif type(message) is Topology:
                self.learn(message)
            elif type(message) is Pong and (message.asks_to_declare or message.serial == self._ping_serial):
                self._pinged_at = inf
                self._attempts_heard = self._attempts_at_ping
                if self._is_local:
                    log.info("the coordinator is back")
                if self._link and (self._is_local or message.asks_to_declare):
                    self.on_link_up(self._link)

    # For the process.

    def learn(self, topology: Topology) -> None:
        self._topology.update(topology)
        if self._is_local:
            self._local.set_topology(topology, self._now())
        for listener in self.on_topology:
            listener()

    def tick(self, now: float) -> None:
        if self._is_local:
            self._local.tick(now)
            if self._paused_until is not None and now >= self._paused_until:
                self._paused_until = None
                self._ask_again()
        elif now - self._pinged_at >= SILENCE_SECONDS:
            log.warning("the coordinator is silent; routing on the last known topology")
            self._go_local()
            self._ping(now)
        elif self._pinged_at != inf:
            self._show_load()  # Another frontend may have pinged earlier, and so give up on the coordinator first.
        elif self._live:
            self._ping(now)

    def _on_answer(self, answer: Selected | Refused) -> None:
        reservation = self._live.get(answer.attempt)
        if reservation is None or (listener := reservation.listener) is None:
            return
        try:
            if isinstance(answer, Refused):
                del self._live[answer.attempt]
                reservation.listener = None
                listener.on_refused(answer.reason, _refusal(answer.reason, answer.message, answer.retry_after))
            elif (worker := self._topology.workers.get(answer.worker)) is None:
                self.finish(reservation, Outcome.CANCELLED)
                listener.on_refused(Refusal.NO_WORKER, _refusal(Refusal.NO_WORKER, "The chosen worker has gone.", 1))
            elif (
                not reservation.select.requires & ~self._topology.capabilities[answer.worker]
                or reservation.select.pinned
            ):
                reservation.listener = None
                reservation.worker = worker
                reservation.cached_tokens = answer.cached_tokens
                listener.on_selected(reservation, worker)
            else:
                self._ask_without_unfit_workers(reservation)
        except Exception:
            # The request's own deadline ends it. The other answers of the batch must still be delivered.
            log.exception("request %d failed", answer.req_id)

    def _ask_without_unfit_workers(self, reservation: Reservation) -> None:
        """For a coordinator of a release that ignores `Select.requires`, as during an upgrade."""
        old = reservation.select
        self._send(Finish(old.req_id, old.role, Outcome.CANCELLED))
        unfit = [name for name, worker in self._topology.workers.items() if not meets(worker, old.requires)]
        reservation.select = replace(old, exclude=(*old.exclude, *unfit), retry=True)
        self._send(reservation.select)

    def _ping(self, now: float) -> None:
        self._ping_serial += 1
        self._pinged_at = now
        self._attempts_at_ping = self._attempts
        if self._link:
            self._link(Ping(self._ping_serial, list(self.active)))
        self.active.clear()

    def _go_local(self, pause: float = 0.0) -> None:
        self._is_local = True
        self._send = self._send_locally
        self._show_load()
        if pause and self._local.shares_limits:
            self._paused_until = self._now() + pause
        self._ask_again()

    def _show_load(self) -> None:
        """Tells the local selector the state, and so the other frontends. Doing it only now spares the hot path."""
        self._local.declare(self._held(), self._now())
        self._local.set_topology(self._topology.current, self._now())

    def _held(self) -> list[HeldReservation]:
        return [_as_held(each, each.worker.spec.id) for each in self._live.values() if each.worker]

    def _ask_again(self) -> None:
        for reservation in self._live.values():
            if not reservation.worker:
                self._send(reservation.select)

    def _send_locally(self, message: ToCoordinator) -> None:
        if type(message) is Select and self._paused_until is None:
            self._local.select(message, self._now(), was_queued=message.attempt <= self._attempts_heard)
        elif type(message) is Finish:
            self._local.finish(message, self._now())

    def _queue_local_answer(self, answer: Selected | Refused) -> None:
        """Defers the answer to the end of the turn, because a listener must not hear from inside `select`."""
        if not self._local_answers:
            asyncio.get_running_loop().call_soon(self._deliver_local_answers)
        self._local_answers.append(answer)

    def _deliver_local_answers(self) -> None:
        answers = self._local_answers
        self._local_answers = []
        for answer in answers:
            if type(answer) is Selected:
                self._counters.add(metrics.LOCAL_SELECTIONS)
            self._on_answer(answer)


def _refusal(reason: Refusal, message: str, retry_after: int) -> ApiError:
    return ApiError(reason.status, message, code=reason.name.lower(), retry_after=retry_after or 1)


def _as_held(reservation: Reservation, worker_id: str) -> HeldReservation:
    select = reservation.select
    return HeldReservation(
        select.req_id,
        select.role,
        worker_id,
        select.model,
        select.key.num_tokens,
        select.tenant,
        reservation.prefilling,
    )
