"""Decides what follows a failed attempt: another worker, a wait for one, or the error that the client gets."""

import logging
import time
from enum import Enum, auto
from typing import TYPE_CHECKING

from frontends.api.errors import ApiError
from frontends.proxy import continuation, engine_tokens
from frontends.proxy.ports import Failure, Fault, ProxyRequest
from frontends.proxy.reservation import outcome_of
from frontends.proxy.response_writer import ResponseWriter, WholeReply, worker_header
from ipc import metrics
from ipc.link import Outcome, Refusal
from ipc.workers import Worker

if TYPE_CHECKING:
    from frontends.process.wiring import Services

# A stream that has run this long since its last failure is not what killed that worker.
_INNOCENT_SECONDS = 60.0
# A generator resumes with the same tokens, so a request that kills it gets no further the next time. One that
# does get further was probably only in the same batch, and its failure counts as this much of an attempt.
_BYSTANDER_STRIKE = 0.25

log = logging.getLogger(__name__)


class Step(Enum):
    SELECT = auto()
    WAIT = auto()


class Failover:
    """Made only when something goes wrong, so that the ordinary request does not pay for it."""

    def __init__(self, services: "Services", call: ProxyRequest, delivery: ResponseWriter) -> None:
        self.setbacks = 0
        self.must_continue = False  # the next leg must be asked for the remainder of the stream
        self._services = services
        self._call = call
        self._delivery = delivery
        self._failed: list[str] = []
        self._unfit: tuple[str, ...] = ()  # workers that cannot continue this stream
        self._strikes = 0.0
        self._struck_at = 0.0
        self._struck_at_token = 0
        self._waiting_since: float | None = None
        self._last_error: WholeReply | None = None
        self._resuming = False

    @property
    def exclude(self) -> tuple[str, ...]:
        return (*self._failed, *self._unfit)

    def after_failure(self, worker: Worker | None, failure: Failure) -> Step | WholeReply:
        assert worker
        self.setbacks += 1
        problem = f"Worker {worker.spec.id} failed: {failure.message.rstrip('.')}"
        level = logging.DEBUG if failure.fault in (Fault.UNREACHABLE, Fault.PATH_LOST) else logging.WARNING
        log.log(level, "%s", problem, extra={"fields": {"request_id": str(self._call.id)}})
        status = 504 if failure.fault is Fault.TIMEOUT else 502
        if reason := self._obstacle(worker):
            return _error(status, f"{problem}. The reply cannot be resumed: {reason}.", worker)
        if failure.fault is not Fault.UNREACHABLE or not self._last_error:
            self._last_error = _error(status, f"{problem}.", worker)
        if failure.fault in (Fault.BROKEN, Fault.TIMEOUT) and not self._strike():
            return _error(status, f"{problem}. The request has failed too often and is given up.", worker)
        if self._call.pinned:
            return self._last_error
        self._count(failure.fault.value)
        if failure.fault is Fault.PATH_LOST:
            return self._wait() or self._last_error
        self._failed.append(worker.spec.id)
        return Step.SELECT

    def after_error_reply(self, worker: Worker | None, reply: WholeReply) -> Step | WholeReply:
        assert worker
        if self._worth_retrying(worker, reply.status) and self._services.retry_budget.spend(time.monotonic()):
            self._last_error = reply
            self._count("error_reply")
            return Step.SELECT
        return reply if reply.status >= 400 else _error(502, "The worker did not continue the stream.", worker)

    def can_outlive_error_event(self, worker: Worker | None, status: int) -> bool:
        assert worker
        if not self._worth_retrying(worker, status):
            return False
        if not self._resuming and not self._services.retry_budget.spend(time.monotonic()):
            return False
        self._last_error = _error(502, f"Worker {worker.spec.id} reported an error in its stream.", worker)
        self._count("error_reply")
        return True

    def after_refusal(self, reason: Refusal, error: ApiError) -> Step | WholeReply:
        if reason == Refusal.NO_WORKER and self._expects_a_worker() and (step := self._wait()):
            return step
        return self._last_error or WholeReply.of(error)

    def should_leave_unresponsive(self, worker_id: str) -> bool:
        # Some engines answer no probe while they compute a whole reply. If this one makes a second worker
        # fall silent, it is just long.
        if self._strikes and not self._call.stream:
            return False
        return self._expects_a_worker() or self._another_is_healthy(worker_id)

    def forgive(self) -> None:
        """After a wait, a worker that failed may be its own restarted successor."""
        self._failed.clear()

    def made_progress(self) -> None:
        self._waiting_since = None
        if self._resuming:
            self._resuming = False
            self._services.counters.add(metrics.RESUMPTIONS, self._call.model)

    async def remainder(self, worker: Worker) -> ProxyRequest | bytes:
        """The request for the rest of the stream, or its closing events if no token is left to ask for."""
        stream = self._delivery.stream
        assert stream
        transcript, call = stream.transcript, self._call
        text = transcript.text.decode()
        counted, ids = await engine_tokens.tokenize(self._services.backend, worker, call, text) if text else (0, None)
        tokens = transcript.reported_tokens or counted or transcript.content_events
        rest = continuation.Continuation(call, transcript.identity, text, tokens, ids)
        try:
            if reason := continuation.obstacle(call, transcript):  # The memory budget may have struck since.
                raise ValueError(reason)
            request = rest.request(worker)
        except ValueError as error:
            message = f"A worker failed, and the reply cannot be resumed: {error}."
            raise ApiError(502, message, code="worker_failed") from None
        stream.next_leg(rest.rewrite if request else None)
        return request or stream.feed(rest.closing_events(max(stream.counts[0], 0) or call.key.num_tokens))

    def _obstacle(self, worker: Worker) -> str | None:
        """Why no other leg can follow what the client already has. Prepares for that leg otherwise."""
        call, stream = self._call, self._delivery.stream
        if stream is None:
            return "a part of it has been sent" if self._delivery.started else None
        stream.next_leg(None)
        transcript = stream.transcript
        transcript.parse_buffered()
        if not transcript.events:
            return None
        if not self._services.settings.relay.resume:
            return "`relay.resume` is off"
        self._resuming = True
        model = self._services.view.models.get(call.model)
        if call.generation and worker.spec.kind == "generator":
            self._unfit = model.engine_ids if model else ()
            return None
        if reason := continuation.obstacle(call, transcript):
            return reason
        serving = model.serving if model else []
        self._unfit = tuple(w.spec.id for w in serving if not continuation.can_continue(w, call, transcript))
        self.must_continue = True
        if serving and len(self._unfit) == len(serving):
            return "its engine is not known to continue an assistant message (see `continue_chat`)"
        return None

    def _worth_retrying(self, worker: Worker, status: int) -> bool:
        self.setbacks += 1
        retriable = outcome_of(status) in (Outcome.BUSY, Outcome.FAILED) and not self._call.pinned
        if not (
            retriable and not self._obstacle(worker) and self._another_is_healthy(worker.spec.id) and self._strike()
        ):
            return False
        self._failed.append(worker.spec.id)
        return True

    def _strike(self) -> bool:
        now = time.monotonic()
        if self._delivery.last_output_at - self._struck_at > _INNOCENT_SECONDS:
            self._strikes = 0
        tokens = self._call.generation.output_tokens if self._call.generation else 0
        self._strikes += _BYSTANDER_STRIKE if self._strikes and tokens > self._struck_at_token else 1
        self._struck_at, self._struck_at_token = now, tokens
        return self._strikes < self._services.settings.relay.attempts

    def _another_is_healthy(self, worker_id: str) -> bool:
        model, unusable = self._services.view.models.get(self._call.model), (worker_id, *self.exclude)
        serving = model.serving if model and not self._call.pinned else []
        return any(worker.state == "healthy" and worker.spec.id not in unusable for worker in serving)

    def _expects_a_worker(self) -> bool:
        model = self._services.view.models.get(self._call.model)
        return bool(model and model.supervised and not self._call.pinned)

    def _wait(self) -> Step | None:
        now = time.monotonic()
        self._waiting_since = self._waiting_since or now
        return Step.WAIT if now - self._waiting_since < self._services.settings.timeouts.worker_wait else None

    def _count(self, cause: str) -> None:
        if not self._resuming:
            self._services.counters.add(metrics.RETRIES, self._call.model, cause)


def _error(status: int, message: str, worker: Worker) -> WholeReply:
    error = ApiError(status, message, code="timeout" if status == 504 else "worker_failed")
    return WholeReply(status, error.headers() + worker_header(worker.spec.id), error.body())
