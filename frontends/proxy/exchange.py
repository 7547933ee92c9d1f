"""One request from arrival to its last byte, over as many attempts as that takes.

    begin -> select -> send -> first token -> end
               ^                  |
               +-- retry, resume -+       `recovery` decides which; `delivery` talks to the client

Every way out passes through `_close`, which releases the reservation and counts the request, once.
"""

import asyncio
import logging
import time
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any

from frontends.api.errors import ApiError
from frontends.api.usage import UNREPORTED, Counts, counts_in_reply
from frontends.disagg.attempt import PrefillDecodeAttempt
from frontends.proxy.continuation import expected_choices
from frontends.proxy.failover import Failover, Step
from frontends.proxy.ports import JSON_HEADERS, Failure, Fault, ProxyRequest, Sink, UpstreamRequest
from frontends.proxy.preparation import prepare
from frontends.proxy.request_parser import read_call
from frontends.proxy.reservation import Reservation, outcome_of, outcome_of_fault
from frontends.proxy.response_writer import ResponseWriter, WholeReply, worker_header
from frontends.proxy.stats import CLIENT_LEFT, RequestStats
from frontends.proxy.topology import ModelView
from ipc.link import Outcome, Refusal
from ipc.workers import Role, Worker

if TYPE_CHECKING:
    from frontends.process.wiring import Services

# How long a stream's head waits for the first event, so that the two leave in one packet.
_HEAD_HOLD_SECONDS = 0.25
# How long a leg may stay silent on a worker that the coordinator has found unresponsive.
_UNRESPONSIVE_SILENCE_SECONDS = 3.0

log = logging.getLogger(__name__)


class Exchange:
    __slots__ = (
        "call",
        "delivery",
        "_services",
        "_role",
        "_exclude",
        "_reservation",
        "_worker",
        "_leg",
        "_task",
        "_recovery",
        "_parked",
        "_paused",
        "_closed",
        "_sent_at",
        "_account",
    )

    def __init__(self, services: "Services", call: ProxyRequest, route: str, sink: Sink) -> None:
        """`route` labels the request in metrics, so it must not come from the client."""
        self.call = call
        self.delivery = ResponseWriter(sink)
        self._services = services
        self._role: Role = "any"
        self._exclude: tuple[str, ...] = ()
        self._reservation: Reservation | None = None
        self._worker: Worker | None = None
        self._leg: UpstreamRequest | None = None
        self._task: asyncio.Task[None] | None = None
        self._recovery: Failover | None = None
        self._parked = self._paused = self._closed = False
        self._account = RequestStats(services, call, route)
        services.exchanges.add(self)
        services.retry_budget.requests += 1

    @property
    def worker_id(self) -> str | None:
        return self._worker.spec.id if self._worker else None

    def begin(self) -> None:
        services, call = self._services, self.call
        try:
            if call.pinned:
                self._select()
                return
            model = read_call(call, services.view, services.settings.relay.ask_for_usage)
        except ApiError as error:
            self.give_up(error)
            return
        self._role = model.role
        if model.generator_ids or model.token_block:
            self._spawn(self._prepare(model))
        else:
            self._select()

    # What the client's side may do.

    def cancel(self) -> None:
        stream = self.delivery.stream
        if stream and stream.done:  # Clients hang up on `[DONE]` without waiting for the HTTP end.
            self._close(200, Outcome.OK)
        else:
            self._close(CLIENT_LEFT, Outcome.CANCELLED)

    def pause(self) -> None:
        self._paused = True
        if self._leg:
            self._leg.pause()

    def resume(self) -> None:
        self._paused = False
        self._sent_at = time.monotonic()  # The silence so far was the client's doing.
        if self._leg:
            self._leg.resume()

    def give_up(self, error: ApiError) -> None:
        self.fail(*WholeReply.of(error))

    def fail(self, status: int, headers: bytes, body: bytes) -> None:
        """Ends with this error, with no retry and no blame."""
        if not self._closed:
            self._close(status, Outcome.CANCELLED, cut=self.delivery.started)
            self.delivery.fail(self.call, WholeReply(status, headers, body))

    # As a `SelectionListener`.

    def on_selected(self, reservation: Reservation, worker: Worker) -> None:
        self._worker = worker
        self._account.placed()
        if self._recovery and self._recovery.must_continue:
            self._spawn(self._continue(self._recovery, worker))
        else:
            self._send(self.call, worker)

    def on_refused(self, reason: Refusal, error: ApiError) -> None:
        self._reservation = None
        self._follow(self._recover().after_refusal(reason, error))

    # As a `Receiver`.

    def on_head(self, status: int, headers: bytes, events: bool, length: int | None) -> None:
        assert self._worker
        self.delivery.head(self.call, status, headers + worker_header(self._worker.spec.id), events, length)

    def on_body(self, data: bytes) -> None:
        delivery = self.delivery
        if not delivery.relaying_events:
            delivery.body(data)
        elif not delivery.events(data, self._account.meters):
            self._attend_to_stream()

    def on_end(self) -> None:
        delivery = self.delivery
        if delivery.relaying_events:
            assert delivery.stream
            if not delivery.stream.done and (last := delivery.stream.last_event()):
                delivery.write(last)
            self._end_stream(Failure(Fault.BROKEN, "its stream ended early"), tidy=True)
            return
        status, body = delivery.status, delivery.whole_body()
        if body is None:
            self._close(status, outcome_of(status))
            delivery.sink.end()
        elif status >= 400 or delivery.started:
            self._release(outcome_of(status))
            self._follow(self._recover().after_error_reply(self._worker, WholeReply(status, delivery.headers, body)))
        elif (counts := counts_in_reply(body)) is None and delivery.length is None and b"json" in delivery.headers:
            self.on_failure(Failure(Fault.BROKEN, "its reply was cut short"))
        else:
            delivery.sink.reply(status, delivery.headers, body)
            self._close(status, Outcome.OK, counts or UNREPORTED)

    def on_failure(self, failure: Failure) -> None:
        self._end_stream(failure, tidy=False)

    # Deadlines.

    def tick(self, now: float) -> None:
        if self._parked:
            self.wake()
        leg = self._leg
        if isinstance(leg, PrefillDecodeAttempt):
            leg.tick(now)
        if self._leg is None or self._worker is None or self._paused:
            return
        services, delivery, worker = self._services, self.delivery, self._worker.spec.id
        timeouts = services.settings.timeouts
        silent = now - max(delivery.last_output_at, self._sent_at)
        if delivery.last_output_at:
            if silent < 1:
                services.dispatcher.active.add(worker)
            elif silent > timeouts.silence:
                self._time_out(f"it was silent for {timeouts.silence:g} s")
                return
        elif not self.call.stream:
            if now - self._account.arrived_at > timeouts.request:
                self._release(leg.expire() if isinstance(leg, PrefillDecodeAttempt) else Outcome.FAILED)
                self.give_up(ApiError(504, f"No reply came in {timeouts.request:g} s.", code="timeout"))
                return
        elif silent > timeouts.first_token:
            self._time_out(f"it gave no first token in {timeouts.first_token:g} s")
            return
        elif delivery.relaying_events and not delivery.started and silent > _HEAD_HOLD_SECONDS:
            delivery.write(b"")
        unwell = silent > _UNRESPONSIVE_SILENCE_SECONDS and worker in services.view.unresponsive
        if unwell and self._recover().should_leave_unresponsive(worker):
            self.on_failure(Failure(Fault.TIMEOUT, "it stopped responding"))

    def wake(self) -> None:
        """Tries again for a request that waits for a worker to come back."""
        if self._parked:
            self._parked = False
            self._recover().forgive()
            self._select()

    # The steps.

    async def _prepare(self, model: ModelView) -> None:
        reply = await prepare(self.call, self._account.route, model, self._services.generators)
        self._task = None
        if reply is None:
            self._exclude = () if self.call.generation else model.generator_ids
            self._select()
        else:
            self._close(200, Outcome.OK)
            self.delivery.sink.reply(200, JSON_HEADERS, reply)

    def _select(self) -> None:
        recovery = self._recovery
        exclude = self._exclude + recovery.exclude if recovery else self._exclude
        retry = self._worker is not None
        self._reservation = self._services.dispatcher.select(self.call, self._role, self, exclude, retry)

    def _send(self, call: ProxyRequest, worker: Worker) -> None:
        assert self._reservation
        self._sent_at = time.monotonic()
        if worker.spec.role == "generation" and not call.pinned:
            self._leg = PrefillDecodeAttempt(self._services, call, self._reservation, self)
        else:
            self._leg = self._services.backend.send(call, worker, self)
        if self._paused:
            self._leg.pause()

    async def _continue(self, recovery: Failover, worker: Worker) -> None:
        remainder = await recovery.remainder(worker)
        self._task = None
        if isinstance(remainder, ProxyRequest):
            self._send(remainder, worker)
        else:
            self._close(200, Outcome.CANCELLED)
            self.delivery.sink.write(remainder)
            self.delivery.sink.end()

    def _attend_to_stream(self) -> None:
        delivery, stream = self.delivery, self.delivery.stream
        assert stream
        if delivery.last_output_at and self._reservation and self._reservation.prefilling:
            self._reservation.first_token()
            self._account.first_token(delivery.last_output_at)
            if self._worker and self._worker.spec.kind == "generator":
                stream.transcript.stop_recording()
            if self._recovery:
                self._recovery.made_progress()
        if stream.error is not None:
            error, status = stream.error, stream.error_status
            self._release(outcome_of(status))
            if self._recover().can_outlive_error_event(self._worker, status):
                self._follow(Step.SELECT)
                return
            self._close(status, Outcome.CANCELLED, cut=True)
            delivery.write(error)
            delivery.sink.end()
        elif stream.overflowed:
            self.give_up(ApiError(502, "The worker sent an event that is too large to relay.", code="worker_failed"))

    def _end_stream(self, failure: Failure, tidy: bool) -> None:
        stream = self.delivery.stream
        if stream and (stream.done or stream.transcript.is_finished(expected_choices(self.call), tidy)):
            self._close(200, Outcome.OK)
            self.delivery.sink.end()
        else:
            self._release(outcome_of_fault(failure.fault))
            self._follow(self._recover().after_failure(self._worker, failure))

    def _time_out(self, what: str) -> None:
        if isinstance(self._leg, PrefillDecodeAttempt) and not self.delivery.last_output_at:
            self._sent_at = time.monotonic()
            self._leg.time_out()  # It knows which of its two workers is late.
        else:
            self.on_failure(Failure(Fault.TIMEOUT, what))

    def _recover(self) -> Failover:
        self._recovery = self._recovery or Failover(self._services, self.call, self.delivery)
        return self._recovery

    def _follow(self, step: Step | WholeReply) -> None:
        if isinstance(step, WholeReply):
            self.fail(*step)
            return
        self.delivery.next_leg()
        if step is Step.SELECT:
            self._select()
        else:
            self._parked = True

    def _spawn(self, step: Coroutine[Any, Any, None]) -> None:
        self._task = asyncio.get_running_loop().create_task(step)
        self._task.add_done_callback(self._after_task)

    def _after_task(self, task: "asyncio.Task[None]") -> None:
        if not task.cancelled() and (error := task.exception()):
            if not isinstance(error, ApiError):
                log.error("request %d failed", self.call.id, exc_info=error)
                error = ApiError(500, "The frontend failed; its log has the cause.")
            self.give_up(error)

    def _release(self, outcome: Outcome, counts: Counts = UNREPORTED) -> None:
        leg, reservation = self._leg, self._reservation
        self._leg = self._reservation = None
        if leg:
            leg.cancel()
        if reservation:
            reservation.finish(outcome, counts)

    def _close(self, status: int, outcome: Outcome, counts: Counts = UNREPORTED, cut: bool = False) -> None:
        if self._closed:
            return
        self._closed, self._parked = True, False
        stream = self.delivery.stream
        self._services.exchanges.discard(self)
        if self._task:
            self._task.cancel()
        if stream:
            counts = stream.counts
        self._release(outcome, counts)
        self._account.close(status, cut, counts, self._worker, self._recovery.setbacks if self._recovery else 0)
