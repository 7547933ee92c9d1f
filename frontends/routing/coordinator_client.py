"""Gets reservations from the coordinator, and from the fallback whenever the coordinator is away or silent.

While it is away, nothing is sent but one ping. When it speaks again, one `Declare` replaces all that it
believed about this frontend, which also releases whatever it selected too late.
"""

import asyncio
import logging
import time
from collections.abc import Callable

from frontends.api.usage import Counts
from frontends.process.clock import NEVER
from frontends.proxy.ports import ProxyRequest
from frontends.proxy.reservation import Reservation, SelectionListener
from frontends.proxy.topology import TopologyView
from frontends.routing.fallback import Fallback
from ipc.link import (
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
from ipc.workers import Role, Topology

SILENCE_SECONDS = 1.0

log = logging.getLogger(__name__)


class CoordinatorClient:
    send: Callable[[ToCoordinator], None]  # set by the owner of the link

    def __init__(self, view: TopologyView, fallback: Fallback) -> None:
        self.active: set[str] = set()  # the workers that produced output since the last ping
        self.on_topology: list[Callable[[], None]] = []
        self._view = view
        self._fallback = fallback
        self._live: dict[int, Reservation] = {}  # by attempt, in the order of asking
        self._attempts = 0
        self._reachable = False
        self._ping_serial = 0
        self._pinged_at = NEVER  # when the unanswered ping was sent

    def select(
        self,
        call: ProxyRequest,
        role: Role,
        listener: SelectionListener,
        exclude: tuple[str, ...] = (),
        retry: bool = False,
    ) -> Reservation:
        self._attempts = attempt = self._attempts + 1
        reservation = self._live[attempt] = Reservation(self, attempt, call, role, listener, exclude, retry)
        if self._reachable:
            self._ask(reservation)
        else:
            self._fallback.waiting.append(reservation)
            asyncio.get_running_loop().call_soon(self._place_locally)
        return reservation

    def first_token(self, reservation: Reservation) -> None:
        if self._reachable:
            self.send(FirstToken(reservation.call.id, reservation.role))

    def finish(self, reservation: Reservation, outcome: Outcome, counts: Counts) -> None:
        if self._live.pop(reservation.attempt, None) is None:
            return
        if self._reachable:
            self.send(Finish(reservation.call.id, reservation.role, outcome, *counts))
        else:
            self._fallback.release(reservation, outcome, counts, time.monotonic())
            asyncio.get_running_loop().call_soon(self._place_locally)

    def forget(self, reservation: Reservation) -> None:
        self._live.pop(reservation.attempt, None)

    def tick(self, now: float) -> None:
        if not self._reachable:
            self._place_locally()
        elif now - self._pinged_at >= SILENCE_SECONDS:
            log.warning("the coordinator is silent; routing on the last known topology")
            self._go_local()
            self._ping(now)
        elif self._pinged_at == NEVER and self._live:
            self._ping(now)

    def on_link_up(self) -> None:
        self._reachable, self._pinged_at = True, NEVER
        self._fallback.reset([])
        live = list(self._live.values())
        self.send(Declare([_held(each, each.worker.spec.id) for each in live if each.worker]))
        for reservation in live:
            if not reservation.worker:
                self._ask(reservation)

    def on_link_down(self) -> None:
        if self._reachable:
            log.warning("the coordinator is away; routing on the last known topology")
            self._go_local()

    def on_messages(self, messages: list[ToFrontend]) -> None:
        for message in messages:
            if type(message) is Selected:
                if self._reachable and (reservation := self._live.get(message.attempt)):
                    if worker := self._view.workers.get(message.worker):
                        reservation.grant(worker, message.cached_tokens)
                    else:
                        self.send(Finish(message.req_id, message.role, Outcome.CANCELLED))
                        reservation.refuse(Refusal.NO_WORKER, "The chosen worker has gone.", 1)
            elif type(message) is Refused:
                if self._reachable and (reservation := self._live.get(message.attempt)):
                    reservation.refuse(message.reason, message.message, message.retry_after)
            elif type(message) is Pong:
                if message.serial == self._ping_serial:
                    self._pinged_at = NEVER
                    if not self._reachable:
                        log.info("the coordinator is back")
                        self.on_link_up()
            elif type(message) is Topology:
                self.learn(message)

    def learn(self, topology: Topology) -> None:
        self._view.update(topology)
        for listener in self.on_topology:
            listener()

    def _ask(self, reservation: Reservation) -> None:
        call = reservation.call
        self.send(
            Select(
                call.id,
                reservation.role,
                reservation.attempt,
                call.model,
                call.key,
                call.stream,
                call.tenant,
                call.priority,
                reservation.exclude,
                reservation.retry,
                call.pinned,
            )
        )

    def _ping(self, now: float) -> None:
        self._ping_serial += 1
        self._pinged_at = now
        self.send(Ping(self._ping_serial, list(self.active)))
        self.active.clear()

    def _go_local(self) -> None:
        self._reachable = False
        self._fallback.reset(list(self._live.values()))
        self._place_locally()

    def _place_locally(self) -> None:
        if not self._reachable:
            self._fallback.place(time.monotonic())


def _held(reservation: Reservation, worker: str) -> HeldReservation:
    call = reservation.call
    return HeldReservation(
        call.id, reservation.role, worker, call.model, call.key.num_tokens, call.tenant, reservation.prefilling
    )
