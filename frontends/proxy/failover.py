"""Applies the retry rules to one request: it checks that the stream can go on, logs, counts, and words the error."""

import logging

from frontends.api.engine_errors import error_details
from frontends.api.errors import ApiError
from frontends.http.messages import WholeReply
from frontends.proxy.ports import ProxyDeps
from frontends.proxy.request import Failure, Fault, ProxyRequest
from frontends.proxy.response_writer import ResponseWriter
from frontends.proxy.resume import Resumer, choose_resumer
from frontends.proxy.retry import Decision, FailedAttempt, RetryState, failure_reply, outcome_of_status
from frontends.proxy.splice import CannotResume
from frontends.proxy.topology import any_healthy
from ipc import metrics
from ipc.link import Outcome, Refusal
from ipc.workers import Worker

# `RETRY` or `WAIT`, or else the error that ends the request.
NextStep = Decision | WholeReply

log = logging.getLogger(__name__)


def refused_resumption(message: str) -> ApiError:
    """An error that clients retry, since the request that was refused is Fleet's own."""
    return CannotResume(f"the next worker cannot take it ({message.rstrip('.')})").api_error()


class Failover:
    """Made only when something goes wrong, so that the ordinary request does not pay for it."""

    def __init__(self, deps: ProxyDeps, writer: ResponseWriter) -> None:
        self.retries = RetryState(deps.relay.attempts, deps.timeouts.worker_wait, deps.retry_budget)
        self.resumer: Resumer | None = None  # set once the next attempt must continue the stream
        self.failures = 0
        self._deps = deps
        self._writer = writer
        self.last_error: WholeReply | None = None
        self._must_replay = False  # A worker has refused to continue from the output so far.

    def after_failure(self, request: ProxyRequest, worker: Worker, failure: Failure, seconds: float) -> NextStep:
        self.failures += 1
        fault = failure.fault
        worker_id = worker.spec.id
        problem = failure.message.rstrip(".")
        if fault is not Fault.SHORTAGE:
            problem = f"Worker {worker_id} failed: {problem}"
        level = logging.DEBUG if fault in (Fault.UNREACHABLE, Fault.PATH_LOST, Fault.SHORTAGE) else logging.WARNING
        log.log(level, "%s", problem, extra={"fields": {"request_id": str(request.id)}})
        try:
            self._choose_resumer(request, worker, is_lost=fault not in (Fault.ABORTED, Fault.SHORTAGE))
        except CannotResume as reason:
            return failure_reply(fault, f"{problem}. The reply cannot be resumed: {reason}.", worker_id)
        # An earlier worker's real error tells the client more than a refused connection does.
        if fault is not Fault.UNREACHABLE or not self.last_error:
            self.last_error = failure_reply(fault, f"{problem}.", worker_id)
        decision = self.retries.after_failure(self._describe(request, worker, seconds), fault, self._deps.now())
        if decision is Decision.GIVE_UP:
            return failure_reply(fault, f"{problem}. The request has failed too often and is given up.", worker_id)
        if decision is Decision.STOP or request.pinned:
            return self.last_error
        self._count_retry(request, fault.value)
        return decision

    def after_error(self, request: ProxyRequest, worker: Worker, reply: WholeReply, *, in_stream: bool) -> NextStep:
        """After an error reply, or an error event `in_stream`."""
        self.failures += 1
        was_resumption = self.resumer is not None
        try:
            self._choose_resumer(request, worker, is_lost=True)
        except CannotResume:
            return reply
        if was_resumption and outcome_of_status(reply.status) is Outcome.REJECTED:
            return self._after_refused_resumption(request, worker, reply)
        # A resumption adds no load that the fleet had not already accepted, so the retry budget does not apply.
        budgeted = not (in_stream and self.resumer)
        attempt = self._describe(request, worker, 0.0)
        if self.retries.after_error(attempt, reply.status, self._deps.now(), budgeted=budgeted) is Decision.STOP:
            return reply
        self.last_error = reply
        self._count_retry(request, "error_reply")
        return Decision.RETRY

    def after_refusal(self, request: ProxyRequest, reason: Refusal, error: ApiError) -> NextStep:
        model = self._deps.topology.models.get(request.model)
        if reason == Refusal.NO_WORKER and model and model.status.state in ("failed", "stopped"):
            message = f"The model {model.name!r} cannot run: {model.status.detail}"
            return ApiError(503, message, code=f"model_{model.status.state}", retry_after=5).reply()
        may_wait = reason == Refusal.NO_WORKER and self._expects_a_worker(request)
        if may_wait and self.retries.after_no_worker() is Decision.WAIT:
            return Decision.WAIT
        return self.last_error or error.reply()

    def after_first_token(self, request: ProxyRequest) -> None:
        self.retries.after_first_token()
        if self.resumer:
            self._deps.telemetry.counters.add(metrics.RESUMPTIONS, request.model)

    def should_leave_unresponsive(self, request: ProxyRequest, worker: Worker) -> bool:
        # Some engines answer no probe while they compute a whole reply. A request that makes a second worker
        # fall silent is just long.
        if self.retries.attempts_used and not request.stream:
            return False
        # With no other worker the request stays: this one may resume, and a restart ends the attempt anyway.
        return self._has_alternative(request, worker)

    def _after_refused_resumption(self, request: ProxyRequest, worker: Worker, reply: WholeReply) -> NextStep:
        """The client's own request was accepted before, so the next attempt is a replay of that request."""
        if self._must_replay:
            return refused_resumption(error_details(reply.status, reply.body)["message"]).reply()
        self._must_replay = True
        self._choose_resumer(request, worker, is_lost=False)
        return Decision.RETRY

    def _choose_resumer(self, request: ProxyRequest, worker: Worker, *, is_lost: bool) -> None:
        """`is_lost`: the next attempt should not count on that worker. Raises `CannotResume`."""
        lost = (worker.spec.id,) if is_lost else ()
        self.resumer = choose_resumer(self._deps, request, self._writer, worker, lost, must_replay=self._must_replay)

    def _describe(self, request: ProxyRequest, worker: Worker, seconds: float) -> FailedAttempt:
        tokens = request.tokenized.output_tokens if request.tokenized else 0
        has_alternative = self._has_alternative(request, worker)
        return FailedAttempt(worker.spec.id, has_alternative, seconds, self._writer.last_output_at, tokens)

    def _has_alternative(self, request: ProxyRequest, worker: Worker) -> bool:
        model = self._deps.topology.models.get(request.model)
        if model is None or request.pinned:
            return False
        requires = self.resumer.requires if self.resumer else request.requires
        return any_healthy(model.serving, (worker.spec.id, *self.retries.excluded), requires)

    def _expects_a_worker(self, request: ProxyRequest) -> bool:
        model = self._deps.topology.models.get(request.model)
        return bool(model and model.supervised and not request.pinned)

    def _count_retry(self, request: ProxyRequest, cause: str) -> None:
        if not self.resumer:
            self._deps.telemetry.counters.add(metrics.RETRIES, request.model, cause)
