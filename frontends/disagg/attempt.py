"""An attempt with a prefill and a decode worker. The `Exchange` has reserved the decode worker.

    reserve prefill -> run the pairs -> release prefill -> the decode worker's reply
          ^                  |
          +-- prefill failed-+-> no prefill worker is left: decode does it, or else waits for a restart

The decode worker's failures go to the `Exchange`, like any attempt's. The prefill worker's are settled here,
by the same retry rules. A decode worker's 500 after a hand-off may be either one's fault, so it is first taken
for a lost transfer.
"""

import asyncio
import logging
from collections.abc import Callable

from frontends.api.errors import ApiError
from frontends.api.usage import UNREPORTED, counts_in_reply
from frontends.disagg.dialects import dialect_of
from frontends.disagg.merge import Merge
from frontends.disagg.pair import Pair
from frontends.disagg.plan import Plan, forked_plan_of, is_slow_to_plan, plan_of, unreadable
from frontends.disagg.prefill import PrefillError, outcome_for, reply_for
from frontends.disagg.split import MAX_PARTS, Part
from frontends.http.messages import WholeReply
from frontends.proxy.ports import ProxyDeps, Reservation
from frontends.proxy.request import Attempt, Failure, Fault, ProxyRequest, Receiver
from frontends.proxy.retry import UNRESPONSIVE_SECONDS, Decision, FailedAttempt, RetryState, queue_timeout
from frontends.proxy.topology import any_healthy, meets
from ipc import metrics
from ipc.engines import TOKEN_API, profile_of
from ipc.link import Outcome, Refusal
from ipc.workers import DECODE, PREFILL, Role, Worker

log = logging.getLogger(__name__)


class PrefillDecodeAttempt(Attempt):
    def __init__(
        self,
        deps: ProxyDeps,
        request: ProxyRequest,
        decode: Reservation,
        receiver: Receiver,
        *,
        next_id: Callable[[], int],
        max_local_prefill: int,
    ) -> None:
        assert decode.worker
        self._deps = deps
        self._request = request
        self._receiver = receiver
        self._next_id = next_id
        self._decode = decode.worker
        self._profile = profile_of(decode.worker)
        self._prefill: Reservation | None = None
        self._pairs: list[Pair] = []
        self._merge: Merge | None = None
        self._local: Attempt | None = None  # the decode worker's request, when it does its own prefill
        self._first_step: asyncio.Handle | asyncio.Task[None] | None = None  # set if it could not be taken at once
        self._retries = RetryState(deps.relay.attempts, deps.timeouts.worker_wait, deps.retry_budget)
        self._last_error: WholeReply | None = None
        self._suspect: tuple[str, ...] = ()  # the prefill worker whose KV the decode worker could not get
        self._decode_errors = 0
        self._since = deps.now()  # when the prefill worker was asked for, or else when the pairs were sent
        self._is_first_transfer = not decode.select.retry  # Only the first may be named by the request's own id.
        self._awaits_restart = False  # No prefill worker is left, but one is expected.
        self._paused = False
        self._prefers_local = 0 < max_local_prefill >= request.key.num_tokens - decode.cached_tokens
        try:
            self._begin()
        except ApiError as error:
            self._first_step = asyncio.get_running_loop().call_soon(receiver.fail, error.reply())

    # As an `Attempt`.

    def cancel(self) -> None:
        if self._first_step:
            self._first_step.cancel()
            self._first_step = None
        if self._local:
            self._local.cancel()
            self._local = None
        if self._pairs and all(pair.prefilled is not None or pair.trailing for pair in self._pairs):
            self._release_prefill()
        self._abandon(Outcome.CANCELLED)

    def pause(self) -> None:
        self._paused = True
        for running in self._running:
            running.pause()

    def resume(self) -> None:
        self._paused = False
        for running in self._running:
            running.resume()

    def tick(self, now: float) -> None:
        if self._awaits_restart:
            self._stop_waiting(now)
            return
        if self._prefill is None:
            return
        worker = self._prefill.worker
        seconds = now - self._since
        if worker is None:
            if seconds > self._deps.selection_timeout:
                self._receiver.fail(queue_timeout().reply())
            return
        is_stuck = seconds > UNRESPONSIVE_SECONDS and worker.spec.id in self._deps.topology.unresponsive
        if is_stuck and not self._answering and (self._profile.local_prefill or self._has_alternative(worker.spec.id)):
            self._after_prefill_error(Failure(Fault.TIMEOUT, "it stopped responding"))

    def on_first_token_timeout(self) -> bool:
        late = self._late_role()
        if late == DECODE:
            return False
        if self._pairs:  # With no pairs, the request is waiting for a prefill worker, and `tick` limits that wait.
            failure = Failure(Fault.TIMEOUT, "it gave no first token in time")
            self._after_prefill_error(failure, blamed=late == PREFILL)
        return True

    def on_request_timeout(self) -> Outcome:
        late = self._late_role()
        self._abandon(Outcome.FAILED if late == PREFILL else Outcome.CANCELLED)
        return Outcome.FAILED if late == DECODE else Outcome.CANCELLED

    # As the `SelectionListener` of a prefill worker.

    def on_selected(self, reservation: Reservation, worker: Worker) -> None:
        dialect = dialect_of(self._decode, worker) or self._dialect
        self._merge = Merge(self._parts, self._receiver, self._request.claim) if len(self._parts) > 1 else None
        self._since = self._deps.now()
        may_repeat = self._profile.local_prefill or self._may_transfer_again
        for index, part in enumerate(self._parts):
            transfer_id = self._request.id if self._is_first_transfer else self._next_id()
            self._is_first_transfer = False
            receiver = self._merge.branches[index] if self._merge else self._receiver
            transfer = dialect(self._request, part.fields, transfer_id, worker, self._decode, part.batch_size)
            try:
                self._pairs.append(Pair(self._deps.transport, transfer, self, receiver, may_repeat=may_repeat))
            except (ApiError, ValueError, RecursionError) as error:
                self._receiver.fail((error if isinstance(error, ApiError) else unreadable()).reply())
                return
        if self._paused:
            self.pause()

    def on_refused(self, reason: Refusal, error: ApiError) -> None:
        self._prefill = None
        if reason != Refusal.NO_WORKER:
            self._receiver.fail(error.reply())
        elif self._should_await_restart():
            self._awaits_restart = True
        else:
            self._without_prefill()

    # As the `PairOwner`.

    def on_prefilled(self, pair: Pair) -> None:
        self._deps.selector.active.add(pair.dialect.prefill.spec.id)
        if all(each.prefilled is not None for each in self._pairs):
            self._release_prefill()

    def on_prefill_error(self, pair: Pair, error: PrefillError) -> None:
        if pair.answering and not self._merge and pair.dialect.output_proves_transfer:
            if self._prefill:
                self._deps.selector.finish(self._prefill, outcome_for(error))
            self._prefill = None
            self._count_prefill("remote")
        elif isinstance(error, Failure) and error.fault is Fault.PATH_LOST:
            self.on_transfer_lost(error)
        elif isinstance(error, Failure) and error.fault is Fault.SHORTAGE:
            self._abandon(Outcome.CANCELLED)
            self._receiver.on_failure(error)
        else:
            self._after_prefill_error(error)

    def on_transfer_lost(self, failure: Failure) -> None:
        answering = self._answering
        self._abandon(Outcome.CANCELLED)
        if answering:
            self._receiver.on_failure(failure)
        elif self._retries.after_lost_transfer() is Decision.RETRY:
            self._retry(failure.fault.value)
        else:
            self._warn(f"The KV transfer to {self._decode.spec.id} failed: {failure.message}")
            self._last_error = ApiError(502, f"The KV transfer failed: {failure.message}.").reply()
            self._without_prefill()

    def on_decode_error(self, pair: Pair) -> None:
        """Tries another prefill worker, then none. Only the last 500 counts against the decode worker."""
        prefill_id = pair.dialect.prefill.spec.id
        answering = self._answering
        may_transfer_again = self._may_transfer_again
        self._decode_errors += 1
        self._abandon(Outcome.CANCELLED)
        self._warn(f"Decode worker {self._decode.spec.id} answered 500 after a KV transfer from {prefill_id}")
        if answering:
            self._receiver.on_failure(Failure(Fault.BROKEN, "it answered 500 to a part of the request"))
        elif may_transfer_again and self._has_alternative(prefill_id):
            self._suspect = (prefill_id,)
            self._retry("lost_transfer")
        elif self._profile.local_prefill:
            self._without_prefill()
        else:
            self._retry("lost_transfer")  # with the same prefill worker, which is blamed if it has died

    # The steps.

    def _begin(self) -> None:
        """Raises `ApiError`."""
        dialect = dialect_of(self._decode, *self._peers())
        if dialect is None:
            worker_id = self._decode.spec.id
            raise ApiError(503, f"The engine of {worker_id} was not recognised; start the fleet with --dialect.")
        self._dialect = dialect
        if meets(self._decode, TOKEN_API):
            self._follow(Plan(self._request, [Part({})], True))
        elif is_slow_to_plan(self._request):
            self._first_step = asyncio.get_running_loop().create_task(self._follow_forked_plan())
        else:
            self._follow(plan_of(self._request, dialect))

    async def _follow_forked_plan(self) -> None:
        try:
            self._follow(await forked_plan_of(self._request, self._dialect))
        except ApiError as error:
            self._receiver.fail(error.reply())

    def _follow(self, plan: Plan) -> None:
        """Sends the request to the decode worker alone, or asks for a prefill worker. Raises `ApiError`."""
        self._request, parts, is_transferable = plan
        can_prefill_locally = self._profile.local_prefill
        if self._request.endpoint not in self._dialect.endpoints:
            self._send_locally()
        elif can_prefill_locally and (self._prefers_local or not is_transferable):
            self._count_prefill("local")
            self._send_locally()
        elif parts is None:
            raise ApiError(400, f"`n` may be at most {MAX_PARTS} on this model.", param="n")
        elif self._peers():
            self._parts = parts
            self._select()
        elif can_prefill_locally:
            self._without_prefill()
        else:
            raise _no_prefill(self._request)

    def _select(self) -> None:
        self._since = self._deps.now()
        retry = not self._is_first_transfer
        self._prefill = self._deps.selector.select(self._request, PREFILL, self, self._unusable(), retry)

    def _stop_waiting(self, now: float) -> None:
        self._awaits_restart = False
        self._suspect = ()
        self._retries.after_wait(now - self._since)
        self._select()

    def _retry(self, cause: str) -> None:
        self._deps.telemetry.counters.add(metrics.RETRIES, self._request.model, cause)
        self._select()

    def _after_prefill_error(self, error: PrefillError, blamed: bool = True) -> None:
        worker_id = self._pairs[0].dialect.prefill.spec.id
        answering = self._answering
        outcome = outcome_for(error)
        self._abandon(outcome if blamed else Outcome.CANCELLED)
        self._last_error = reply_for(error, worker_id)
        if isinstance(error, Failure) and error.fault is not Fault.UNREACHABLE:
            self._warn(f"Prefill worker {worker_id} failed: {error.message}")
        if answering or outcome == Outcome.REJECTED:
            self._receiver.fail(self._last_error)
            return
        attempt = FailedAttempt(worker_id, self._has_alternative(worker_id))
        if isinstance(error, Failure):
            decision = self._retries.after_failure(attempt, error.fault, self._deps.now())
        else:
            decision = self._retries.after_error(attempt, error.status, self._deps.now())
        if decision is Decision.RETRY:
            self._retry(error.fault.value if isinstance(error, Failure) else "error_reply")
        elif decision is Decision.GIVE_UP:
            # Keep the request from the decode worker, because the request may be what breaks workers.
            self._receiver.fail(self._last_error)
        else:
            self._without_prefill()

    def _without_prefill(self) -> None:
        if self._profile.local_prefill:
            self._count_prefill("fallback")
            self._send_locally()
        else:
            self._receiver.fail(self._last_error or _no_prefill(self._request).reply())

    def _send_locally(self) -> None:
        self._local = self._deps.transport.send(self._request, self._decode, self._receiver)
        if self._paused:
            self._local.pause()

    def _release_prefill(self) -> None:
        if reservation := self._prefill:
            self._prefill = None
            reply = self._pairs[0].prefilled
            counts = counts_in_reply(reply[-1]) if reply and not self._merge else None
            self._deps.selector.finish(reservation, Outcome.OK, counts or UNREPORTED)
            self._count_prefill("remote" if all(pair.transferred for pair in self._pairs) else "fallback")

    def _abandon(self, outcome: Outcome) -> None:
        """Ends both legs of every pair, and the prefill worker's reservation."""
        if self._merge:
            self._merge.close()
        for pair in self._pairs:
            pair.cancel()
        if self._prefill:
            self._deps.selector.finish(self._prefill, outcome)
        self._pairs = []
        self._merge = None
        self._prefill = None

    @property
    def _running(self) -> list[Attempt]:
        return [self._local] if self._local else [*self._pairs]

    @property
    def _answering(self) -> bool:
        return self._merge.answering if self._merge else any(pair.answering for pair in self._pairs)

    @property
    def _may_transfer_again(self) -> bool:
        return not self._decode_errors and self._deps.relay.attempts > 1

    def _late_role(self) -> Role | None:
        roles = {pair.late_role for pair in self._pairs}
        if self._local or roles == {DECODE}:
            return DECODE
        return PREFILL if PREFILL in roles else None

    def _prefill_workers(self) -> list[Worker]:
        model = self._deps.topology.models.get(self._request.model)
        return model.prefill if model else []

    def _peers(self) -> list[Worker]:
        """The prefill workers that run the decode worker's engine."""
        return [worker for worker in self._prefill_workers() if profile_of(worker) is self._profile]

    def _should_await_restart(self) -> bool:
        if self._profile.local_prefill or not any(worker.spec.supervised for worker in self._peers()):
            return False
        return self._retries.after_no_worker() is Decision.WAIT

    def _unusable(self) -> tuple[str, ...]:
        """The prefill workers that have failed, and those of another engine than the decode worker's."""
        others = (worker.spec.id for worker in self._prefill_workers() if profile_of(worker) is not self._profile)
        return (*others, *self._retries.excluded, *self._suspect)

    def _has_alternative(self, worker_id: str) -> bool:
        return any_healthy(self._prefill_workers(), (worker_id, *self._unusable()))

    def _count_prefill(self, mode: str) -> None:
        self._deps.telemetry.counters.add(metrics.PREFILLS, self._request.model, mode)

    def _warn(self, problem: str) -> None:
        log.warning("%s", problem, extra={"fields": {"request_id": str(self._request.id)}})


def _no_prefill(request: ProxyRequest) -> ApiError:
    return ApiError(503, f"No prefill worker is available for {request.model!r}.", code="no_worker", retry_after=1)
