"""Decides what follows a failed attempt, and who is blamed for it. No I/O and no clock."""

from enum import Enum, auto
from typing import NamedTuple

from frontends.api.errors import ApiError
from frontends.http.headers import worker_header
from frontends.http.messages import WholeReply
from frontends.proxy.request import Fault
from frontends.proxy.retry_budget import RetryBudget
from ipc.link import Outcome

# A stream that has run this long since its last failure is not what killed that worker.
ATTEMPT_RESET_SECONDS = 60.0
# A generator resumes with the same tokens, so a request that kills it gets no further the next time. A request
# that does get further was probably only in the same batch, and its failure costs this much of an attempt.
PARTIAL_ATTEMPT_COST = 0.25
# How long a request may stay silent on a worker that the coordinator has found unresponsive.
UNRESPONSIVE_SECONDS = 3.0
# A request waits only this long for a shortage to pass, since its own connection is part of that shortage.
SHORTAGE_SECONDS = 2.0

_OUTCOMES = {
    Fault.UNREACHABLE: Outcome.UNREACHABLE,
    Fault.BROKEN: Outcome.FAILED,
    Fault.TIMEOUT: Outcome.FAILED,
    Fault.ABORTED: Outcome.CANCELLED,
    Fault.PATH_LOST: Outcome.CANCELLED,
    Fault.SHORTAGE: Outcome.CANCELLED,
}


class Decision(Enum):
    RETRY = auto()  # Select a worker again now.
    WAIT = auto()  # Select again when the topology changes, or at the next tick.
    STOP = auto()  # Another attempt would not help.
    GIVE_UP = auto()  # The request has failed so often that it may be the cause.


class FailedAttempt(NamedTuple):
    worker_id: str
    has_alternative: bool  # Another healthy worker could take the request.
    seconds: float = 0.0  # how long the attempt ran
    last_output_at: float = 0.0
    output_tokens: int = 0  # of the whole request, where the frontend counts them


class RetryState:
    """One request's failures on the workers of one role."""

    def __init__(self, max_attempts: int, max_wait: float, budget: RetryBudget) -> None:
        self.excluded: tuple[str, ...] = ()
        self.attempts_used = 0.0
        self._max_attempts = max_attempts
        self._max_wait = max_wait
        self._budget = budget
        self._waited = 0.0  # for a worker, since one last took the request
        self._lost_transfers = 0
        self._failed_at = 0.0
        self._failed_at_token = 0
        self._has_new_output = False  # since the last failure

    def after_failure(self, attempt: FailedAttempt, fault: Fault, now: float) -> Decision:
        if fault is Fault.SHORTAGE:
            return Decision.WAIT if self._waited < SHORTAGE_SECONDS else Decision.STOP
        if fault is Fault.PATH_LOST:
            return self.after_no_worker()
        # A worker that failed before the latest output has had time to recover, and is better than no worker.
        if self._has_new_output and not attempt.has_alternative:
            self.excluded = ()
        self._has_new_output = False
        if fault is Fault.UNREACHABLE:
            if self._waited:
                self._waited += attempt.seconds
        elif not self._use_attempt(attempt, now):
            return Decision.GIVE_UP
        # A worker that aborted a request is not broken, so it may take the request again.
        if attempt.has_alternative or fault is not Fault.ABORTED:
            self.excluded += (attempt.worker_id,)
        return Decision.RETRY

    def after_error(self, attempt: FailedAttempt, status: int, now: float, *, budgeted: bool = True) -> Decision:
        """After an error reply or an error event. The retry budget applies if `budgeted`."""
        is_retriable = outcome_of_status(status) in (Outcome.BUSY, Outcome.FAILED)
        if not (is_retriable and attempt.has_alternative):
            return Decision.STOP
        if not self._use_attempt(attempt, now):
            return Decision.STOP
        if budgeted and not self._budget.spend(now):
            return Decision.STOP
        self.excluded += (attempt.worker_id,)
        return Decision.RETRY

    def after_lost_transfer(self) -> Decision:
        """A KV transfer failed through no known fault of either worker."""
        self._lost_transfers += 1
        return Decision.RETRY if self._lost_transfers < self._max_attempts else Decision.STOP

    def after_no_worker(self) -> Decision:
        """No worker can take the request now, but one is expected."""
        return Decision.WAIT if self._waited < self._max_wait else Decision.STOP

    def after_wait(self, seconds: float) -> None:
        """Clears the exclusions, because a worker that failed may have been restarted under the same id."""
        self._waited += seconds
        self.excluded = ()

    def after_first_token(self) -> None:
        self._has_new_output = True
        self._waited = 0.0

    def _use_attempt(self, attempt: FailedAttempt, now: float) -> bool:
        """Counts the attempt, and returns whether another is left."""
        if attempt.last_output_at - self._failed_at > ATTEMPT_RESET_SECONDS:
            self.attempts_used = 0
        got_further = self.attempts_used and attempt.output_tokens > self._failed_at_token
        self.attempts_used += PARTIAL_ATTEMPT_COST if got_further else 1
        self._failed_at = now
        self._failed_at_token = attempt.output_tokens
        self._waited = 0.0
        return self.attempts_used < self._max_attempts


def outcome_of_status(status: int) -> Outcome:
    if status < 400:
        return Outcome.OK
    if status in (429, 503):
        return Outcome.BUSY
    # A 417 is never the client's fault, as `Expect` does not travel. Some engines give it for an internal error.
    if status == 417:
        return Outcome.FAILED
    return Outcome.REJECTED if status < 500 or status == 501 else Outcome.FAILED


def outcome_of_fault(fault: Fault) -> Outcome:
    return _OUTCOMES[fault]


def failure_reply(fault: Fault, message: str, worker_id: str) -> WholeReply:
    """What the client gets if no later attempt does better."""
    if fault is Fault.SHORTAGE:
        return ApiError(503, message, code="overloaded", retry_after=1).reply()
    if fault is Fault.TIMEOUT:
        return ApiError(504, message, code="timeout").reply(worker_header(worker_id))
    return ApiError(502, message, code="worker_failed").reply(worker_header(worker_id))


def queue_timeout() -> ApiError:
    """For a selection that got no answer at all."""
    return ApiError(429, "The request waited too long for a worker.", code="queue_timeout", retry_after=1)
