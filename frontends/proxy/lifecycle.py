"""What one request holds, and its end.

`states` lists the states. Every way out passes through `_close`, which releases the reservation and the memory and
counts the request, once.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from math import inf
from typing import Self

from msgspec.structs import replace

from frontends.api.errors import ApiError, internal_error
from frontends.api.usage import UNREPORTED, Counts
from frontends.http.messages import Sink, WholeReply
from frontends.memory.budget import Claim
from frontends.proxy.failover import Failover
from frontends.proxy.ports import ProxyDeps, Reservation
from frontends.proxy.request import Attempt, ProxyRequest
from frontends.proxy.response_writer import ResponseWriter
from frontends.proxy.states import (
    CLOSED,
    PREPARING,
    TRANSITIONS,
    State,
)
from frontends.proxy.stats import RequestStats
from frontends.proxy.usage_meter import counts_so_far
from ipc.causes import CLIENT_LEFT
from ipc.link import Outcome
from ipc.workers import DECODE, Worker

log = logging.getLogger(__name__)


class Lifecycle:
    __slots__ = (
        *("request", "writer", "worker", "state", "deadline", "_deps", "_open", "_stats", "_began_at", "_since"),
        *("_paused", "_is_placed", "_prepared_for", "_task", "_reservation", "_attempt", "_failover", "_copies"),
    )

    def __init__(self, deps: ProxyDeps, request: ProxyRequest, sink: Sink, open_exchanges: set[Self]) -> None:
        """The exchange is in `open_exchanges` until it closes."""
        now = deps.now()
        self._stats = stats = RequestStats(deps.telemetry, request.id, now)
        self.request = stats.begin_span(request) if deps.telemetry.tracer else request
        self.writer = ResponseWriter(sink, request.endpoint, deps.now, request.claim.budget)
        self.worker: Worker | None = None  # of the latest attempt
        self.state = PREPARING
        self.deadline = now + deps.timeouts.first_token
        self._deps = deps
        self._open = open_exchanges
        self._began_at = now  # with the present model
        self._since = now  # when the attempt was sent, the wait began, or the client last held the reply back
        self._paused = False
        self._is_placed = False  # A worker of the present model has been selected.
        self._prepared_for = 0  # the capabilities that the model had when the request was last tokenized
        self._task: asyncio.Task[None] | None = None
        self._reservation: Reservation | None = None
        self._attempt: Attempt | None = None
        self._failover: Failover | None = None
        self._copies: Claim | None = None  # the versions of the body that the present attempt is sent from
        open_exchanges.add(self)
        deps.retry_budget.requests += 1

    # What the client's side may do.

    def cancel(self) -> None:
        stream = self.writer.stream
        if stream and stream.done:  # Clients hang up on the last event, without waiting for the HTTP end.
            self._close(200, Outcome.OK)
        else:
            self._close(CLIENT_LEFT, Outcome.CANCELLED)

    def pause(self) -> None:
        self._paused = True
        if self._attempt:
            self._attempt.pause()

    def resume(self) -> None:
        self._paused = False
        if self._attempt:
            self._since = self._deps.now()  # The silence so far was the client's doing.
            self._attempt.resume()

    def fail(self, reply: WholeReply) -> None:
        """Ends with this error, with no retry and no blame."""
        if self.state is not CLOSED:
            self._close(reply.status, Outcome.CANCELLED, cut=self.writer.started, error=reply)
            self.writer.fail(reply)

    @property
    def has_failed(self) -> bool:
        return self._stats.has_failed

    # What the memory budget may do.

    @property
    def resume_bytes(self) -> int:
        """The memory that a running stream takes only in case it must be resumed."""
        stream = self.writer.stream
        assert stream
        return len(self.request.body) + stream.transcript.size + len(stream.held)

    def drop_resume_state(self) -> None:
        """Frees that memory. The stream goes on, but cannot be resumed from its text."""
        stream = self.writer.stream
        assert stream
        if not (self.worker and self.worker.spec.role == DECODE):  # The legs' attempt keeps the body to its end.
            self.request.claim.shrink(len(self.request.body))
        self.request = replace(self.request, body=b"")
        try:
            self.writer.write_events(stream.stop_holding())
        except ApiError as error:
            self.fail(error.reply())
        stream.transcript.forget_output()
        self.writer.count_memory()

    # States, tasks, and the end.

    def _enter(self, state: State, deadline: float) -> None:
        if state not in TRANSITIONS[self.state]:
            raise RuntimeError(f"a request cannot go from {self.state.name} to {state.name}")
        self.state = state
        self.deadline = deadline

    def _run(self, state: State, step: Callable[[], Awaitable[None]]) -> None:
        self._enter(state, self._deps.now() + self._deps.timeouts.first_token)
        self._task = asyncio.get_running_loop().create_task(self._run_step(step))

    async def _run_step(self, step: Callable[[], Awaitable[None]]) -> None:
        try:
            await step()
        except ApiError as error:
            self._task = None
            self.fail(error.reply())
        except Exception:
            log.exception("request %d failed", self.request.id)
            self._task = None
            self.fail(internal_error().reply())

    def _release(self, outcome: Outcome, counts: Counts = UNREPORTED) -> None:
        """Ends the attempt, and gives its reservation back."""
        if attempt := self._attempt:
            self._attempt = None
            attempt.cancel()
        if copies := self._copies:
            self._copies = None
            copies.release()
        if reservation := self._reservation:
            self._reservation = None
            self._deps.selector.finish(reservation, outcome, counts)

    def _close(
        self,
        status: int,
        outcome: Outcome,
        counts: Counts = UNREPORTED,
        cut: bool = False,
        error: WholeReply | None = None,
    ) -> None:
        if self.state is CLOSED:
            return
        self.state = CLOSED
        self.deadline = inf
        self._open.discard(self)
        if task := self._task:
            self._task = None
            task.cancel()
        if stream := self.writer.stream:
            counts = stream.counts
            if counts[2] < 0 or not stream.done:
                counts = counts_so_far(self.request, stream, exact=True)
        self._release(outcome, counts)
        if self.writer.claim:
            self.writer.claim.release()
        failures = 0
        if failover := self._failover:
            failures = failover.failures
            error = error or failover.last_error
        self._stats.close(self.request, self._deps.now(), status, cut, counts, self.worker, failures, error)
