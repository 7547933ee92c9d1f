"""The one prefill/decode lifecycle. To the `Exchange`, which has reserved decode, it is a single leg.

    reserve prefill -> run the pairs -> release prefill -> the decode worker's reply
          ^                  |
          +-- prefill failed-+-> no prefill worker is left: decode does it, where its engine can

The decode worker's failures go to the `Exchange`, like any leg's. The prefill worker's are settled here.
"""

import asyncio
import logging
import time
from typing import TYPE_CHECKING, Protocol

from frontends.api.errors import ApiError
from frontends.api.usage import UNREPORTED, counts_in_reply
from frontends.disagg.dialects import dialect_of
from frontends.disagg.dialects.base import MESSAGES
from frontends.disagg.merge import Merge
from frontends.disagg.pair import Pair
from frontends.disagg.prefill import PrefillError, outcome_for, reply_for
from frontends.disagg.split import MAX_PARTS, Part, split
from frontends.proxy.ports import Failure, Fault, ProxyRequest, Receiver, UpstreamRequest
from frontends.proxy.reservation import Reservation
from frontends.proxy.response_writer import WholeReply
from frontends.upstream.kv_fields import fields_or_none, strip_for_legs
from frontends.upstream.ranks import engine_of
from ipc import metrics
from ipc.link import Outcome, Refusal
from ipc.workers import Worker

if TYPE_CHECKING:
    from frontends.process.wiring import Services

# How long a prefill may run on a worker that the coordinator has found unresponsive.
_UNRESPONSIVE_SECONDS = 3.0

log = logging.getLogger(__name__)


class AttemptReceiver(Receiver, Protocol):
    def fail(self, status: int, headers: bytes, body: bytes) -> None:
        """Ends the request with an error that is not the decode worker's."""


class PrefillDecodeAttempt:
    def __init__(
        self, services: "Services", call: ProxyRequest, decode: Reservation, receiver: AttemptReceiver
    ) -> None:
        assert decode.worker
        self._services, self._call, self._receiver = services, call, receiver
        self._decode = decode.worker
        self._prefill: Reservation | None = None
        self._pairs: list[Pair] = []
        self._merge: Merge | None = None
        self._local: UpstreamRequest | None = None
        self._refusal: asyncio.Handle | None = None
        self._excluded: list[str] = []
        self._last_error: WholeReply | None = None
        self._attempts = self._losses = 0
        self._fresh_id = not decode.retry  # no transfer has used the request's own id
        self._paused = False
        try:
            self._begin(call.key.num_tokens - decode.cached_tokens)
        except ApiError as error:
            self._refusal = asyncio.get_running_loop().call_soon(receiver.fail, *WholeReply.of(error))

    # As a `UpstreamRequest`.

    def cancel(self) -> None:
        if self._refusal:
            self._refusal.cancel()
        if self._local:
            self._local.cancel()
            self._local = None
        if self._pairs and all(pair.prefilled is not None or pair.trailing for pair in self._pairs):
            self._release_prefill()
        self._abandon(Outcome.CANCELLED)

    def pause(self) -> None:
        self._paused = True
        for leg in self._legs:
            leg.pause()

    def resume(self) -> None:
        self._paused = False
        for leg in self._legs:
            leg.resume()

    # Deadlines.

    def tick(self, now: float) -> None:
        worker = self._prefill and self._prefill.worker
        if not worker or worker.spec.id not in self._services.view.unresponsive or self._answering:
            return
        if now - self._sent_at > _UNRESPONSIVE_SECONDS and (self._dialect.local_prefill or self._another_is_healthy()):
            self._after_setback(Failure(Fault.TIMEOUT, "it stopped responding"))

    def time_out(self) -> None:
        """No first token has come in time. A wait for a prefill worker has the queue's own limit."""
        failure, late = Failure(Fault.TIMEOUT, "it gave no first token in time"), self._late_role()
        if late == "generation":
            self._receiver.on_failure(failure)
        elif self._pairs:
            self._after_setback(failure, blamed=late == "context")

    def expire(self) -> Outcome:
        """The whole request has run out of time. Returns what that means for the decode worker."""
        late = self._late_role()
        self._abandon(Outcome.FAILED if late == "context" else Outcome.CANCELLED)
        return Outcome.FAILED if late == "generation" else Outcome.CANCELLED

    # As the `SelectionListener` of a prefill worker.

    def on_selected(self, reservation: Reservation, worker: Worker) -> None:
        dialect = dialect_of(self._decode, worker) or self._dialect
        self._merge = Merge(self._parts, self._receiver) if len(self._parts) > 1 else None
        self._sent_at = time.monotonic()
        for index, part in enumerate(self._parts):
            transfer_id = self._call.id if self._fresh_id else self._services.ids.next_id()
            self._fresh_id = False
            receiver = self._merge.branches[index] if self._merge else self._receiver
            transfer = dialect(self._call, part.fields, transfer_id, worker, self._decode)
            try:
                self._pairs.append(Pair(self._services, transfer, self, receiver))
            except (ValueError, RecursionError):
                self._receiver.fail(*WholeReply.of(_unreadable()))
                return
        if self._paused:
            self.pause()

    def on_refused(self, reason: Refusal, error: ApiError) -> None:
        self._prefill = None
        if reason == Refusal.NO_WORKER:
            self._without_prefill()
        else:
            self._receiver.fail(*WholeReply.of(error))

    # As the owner of pairs.

    def on_prefilled(self, pair: Pair) -> None:
        self._services.dispatcher.active.add(pair.dialect.prefill.spec.id)
        if all(each.prefilled is not None for each in self._pairs):
            self._release_prefill()

    def on_prefill_setback(self, pair: Pair, setback: PrefillError) -> None:
        if pair.answering and not self._merge and pair.dialect.output_proves_transfer:
            if self._prefill:
                self._prefill.finish(outcome_for(setback))
            self._prefill = None
            self._count("remote")
        elif isinstance(setback, Failure) and setback.fault is Fault.PATH_LOST:
            self.on_transfer_lost(setback)
        else:
            self._after_setback(setback)

    def on_transfer_lost(self, failure: Failure) -> None:
        answering = self._answering
        self._abandon(Outcome.CANCELLED)
        self._losses += 1
        if answering:
            self._receiver.on_failure(failure)
        elif self._losses < self._services.settings.relay.attempts:
            self._retry(failure.fault.value)
        else:
            self._warn(f"The KV transfer to {self._decode.spec.id} failed: {failure.message}")
            self._last_error = WholeReply.of(ApiError(502, f"The KV transfer failed: {failure.message}."))
            self._without_prefill()

    # The steps.

    def _begin(self, uncached: int) -> None:
        decode, services = self._decode, self._services
        model = services.view.models.get(self._call.model)
        pool = model.prefill if model else []
        peers = [worker for worker in pool if _can_pair(worker, decode)]
        fields = None if decode.spec.kind == "generator" else fields_or_none(self._call.body)
        if fields is not None:
            self._call, fields = strip_for_legs(self._call, fields)
        call, dialect = self._call, dialect_of(decode, *peers)
        if dialect is None:
            raise ApiError(503, f"The engine of {decode.spec.id} was not recognised; start the fleet with --dialect.")
        self._dialect = dialect
        if call.path not in dialect.routes:
            if call.path == MESSAGES and not dialect.local_prefill:
                raise ApiError(400, f"{engine_of(decode)} cannot serve /v1/messages with prefill and decode apart.")
            self._send_locally()
            return
        try:
            parts = split(call.path, fields, dialect.carries_batches) if fields else [Part({})]
            transferable = parts is not None and dialect.can_transfer(fields or {})
        except (ValueError, RecursionError):
            raise _unreadable() from None
        limit = services.settings.max_local_prefill
        if dialect.local_prefill and (not transferable or (limit and uncached <= limit)):
            self._count("local")
            self._send_locally()
        elif parts is None:
            raise ApiError(400, f"`n` may be at most {MAX_PARTS} on this model.", param="n")
        elif not peers and not dialect.local_prefill:
            raise _no_prefill(call)
        elif not peers:
            self._without_prefill()
        else:
            self._parts, self._peers = parts, peers
            self._excluded = [worker.spec.id for worker in pool if not _can_pair(worker, decode)]
            self._select()

    def _select(self) -> None:
        exclude, retry = tuple(self._excluded), not self._fresh_id
        self._prefill = self._services.dispatcher.select(self._call, "context", self, exclude, retry)

    def _retry(self, cause: str) -> None:
        self._services.counters.add(metrics.RETRIES, self._call.model, cause)
        self._select()

    def _after_setback(self, setback: PrefillError, blamed: bool = True) -> None:
        worker, answering, outcome = self._pairs[0].dialect.prefill.spec.id, self._answering, outcome_for(setback)
        self._abandon(outcome if blamed else Outcome.CANCELLED)
        self._last_error = reply_for(setback, worker)
        if isinstance(setback, Failure) and outcome != Outcome.UNREACHABLE:
            self._warn(f"Prefill worker {worker} failed: {setback.message}")
        if answering or outcome == Outcome.REJECTED:
            self._receiver.fail(*self._last_error)
            return
        self._excluded.append(worker)
        self._attempts += outcome != Outcome.UNREACHABLE
        may_retry = self._attempts < self._services.settings.relay.attempts
        if isinstance(setback, Failure) and may_retry:
            self._retry(setback.fault.value)
        elif isinstance(setback, Failure):
            self._receiver.fail(*self._last_error)  # The request may be what breaks them, so decode is spared it.
        elif may_retry and self._another_is_healthy() and self._services.retry_budget.spend(time.monotonic()):
            self._retry("error_reply")
        else:
            self._without_prefill()

    def _without_prefill(self) -> None:
        if self._dialect.local_prefill:
            self._count("fallback")
            self._send_locally()
        else:
            self._receiver.fail(*(self._last_error or WholeReply.of(_no_prefill(self._call))))

    def _send_locally(self) -> None:
        self._local = self._services.backend.send(self._call, self._decode, self._receiver)
        if self._paused:
            self._local.pause()

    def _release_prefill(self) -> None:
        reservation, self._prefill = self._prefill, None
        if reservation:
            reply = self._pairs[0].prefilled
            counts = counts_in_reply(reply[-1]) if reply and not self._merge else None
            reservation.finish(Outcome.OK, counts or UNREPORTED)
            self._count("remote" if all(pair.transferred for pair in self._pairs) else "fallback")

    def _abandon(self, outcome: Outcome) -> None:
        """Ends this attempt: both legs of every pair, and the prefill worker's reservation."""
        if self._merge:
            self._merge.closed = True
        for pair in self._pairs:
            pair.cancel()
        if self._prefill:
            self._prefill.finish(outcome)
        self._pairs, self._merge, self._prefill = [], None, None

    @property
    def _legs(self) -> list[UpstreamRequest]:
        return [self._local] if self._local else [*self._pairs]

    @property
    def _answering(self) -> bool:
        return self._merge.answering if self._merge else any(pair.answering for pair in self._pairs)

    def _late_role(self) -> str | None:
        roles = {pair.late_role for pair in self._pairs}
        if self._local or roles == {"generation"}:
            return "generation"
        return "context" if "context" in roles else None

    def _another_is_healthy(self) -> bool:
        workers = self._services.view.workers
        current = (workers.get(peer.spec.id) for peer in self._peers if peer.spec.id not in self._excluded)
        return any(worker and worker.state == "healthy" for worker in current)

    def _count(self, mode: str) -> None:
        self._services.counters.add(metrics.PREFILLS, self._call.model, mode)

    def _warn(self, problem: str) -> None:
        log.warning("%s", problem, extra={"fields": {"request_id": str(self._call.id)}})


def _can_pair(prefill: Worker, decode: Worker) -> bool:
    return engine_of(prefill) == engine_of(decode)


def _no_prefill(call: ProxyRequest) -> ApiError:
    return ApiError(503, f"No prefill worker is available for {call.model!r}.", code="no_worker", retry_after=1)


def _unreadable() -> ApiError:
    return ApiError(400, "The request holds a value that is too long or nested too deeply.", code="invalid_json")
