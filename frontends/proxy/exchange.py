"""One request from its arrival to its last byte, over as many attempts as that takes.

This module has the steps. `lifecycle` keeps the state and ends the request, `failover` says what follows a failed
attempt, and `response_writer` talks to the client.
"""

from functools import partial

from msgspec.structs import replace

from frontends.api.completions import CHAT
from frontends.api.errors import ApiError
from frontends.api.translation import Translation
from frontends.api.usage import UNREPORTED, counts_in_reply
from frontends.http.headers import answer_headers, worker_header
from frontends.http.messages import JSON_HEADERS, WholeReply
from frontends.memory.budget import UNCOUNTED_BYTES, Claim
from frontends.memory.subprocess import LIGHT_BYTES, is_heavy
from frontends.proxy import fallback
from frontends.proxy.editing import Edit, edit_forked
from frontends.proxy.event_stream import ErrorEvent
from frontends.proxy.failover import Failover, NextStep, refused_resumption
from frontends.proxy.lifecycle import Lifecycle
from frontends.proxy.outgoing import edit_outgoing, outgoing_request
from frontends.proxy.ports import Reservation
from frontends.proxy.preparation import for_worker, needs_chat, prepare, to_chat_route
from frontends.proxy.request import Attempt, Failure, Fault, ProxyRequest
from frontends.proxy.request_parser import parse_request, with_choices
from frontends.proxy.resume import Resumer
from frontends.proxy.retry import UNRESPONSIVE_SECONDS, Decision, outcome_of_fault, outcome_of_status, queue_timeout
from frontends.proxy.states import (
    AWAITING_OUTPUT,
    CLOSED,
    EDITING,
    PREPARING,
    SELECTING,
    STREAMING,
    WAITING_FOR_WORKER,
)
from frontends.proxy.topology import ModelNotListedYet, ModelView, meets
from frontends.proxy.usage_meter import counts_so_far
from frontends.proxy.waits import flush_head, needs_keep_alive, silence_limit
from ipc import metrics
from ipc.engines import TOKEN_API
from ipc.link import Outcome, Refusal
from ipc.workers import DECODE, Worker

_OK = Outcome.OK  # Reading a member from its class is slow.
_NO_SUCH_ROUTE = (404, 405, 501)
_ABORTED = Failure(Fault.ABORTED, "it aborted the request")
_ENDED_EARLY = Failure(Fault.BROKEN, "its stream ended early")


class Exchange(Lifecycle):
    __slots__ = ()

    def begin(self) -> None:
        if self.request.pinned:
            self._route()
        else:
            self._read(self._parsed)

    # As a `SelectionListener`.

    def on_selected(self, reservation: Reservation, worker: Worker) -> None:
        now = self._deps.now()
        if not self._is_placed:
            self._is_placed = True
            self.writer.gaps = self._stats.placed(self.request.model, now).gaps
        self.worker = worker
        request = self.request
        resumer = self._failover.resumer if self._failover else None
        try:
            translation = None
            if request.endpoint.translation and not request.pinned and self._translates(worker, resumer is not None):
                translation = request.endpoint.translation
                request = to_chat_route(request)
            if len(request.body) <= UNCOUNTED_BYTES and not resumer:
                self._send(for_worker(request, worker, self._deps.relay, translation), worker, now)
            elif resumer or is_heavy(request.body):
                self._run(EDITING, partial(self._edit_and_send, request, worker, translation, resumer))
            else:
                outgoing = outgoing_request(request, self._deps, worker, translation)
                if outgoing.body is not request.body:
                    self._copies = Claim(request.claim.budget, request.claim.size)
                    self._copies.grow(len(outgoing.body))
                self._send(outgoing, worker, now)
        except ApiError as error:
            self.fail((refused_resumption(error.message) if resumer else error).reply())

    def on_refused(self, reason: Refusal, error: ApiError) -> None:
        self._reservation = None
        topology = self._deps.topology
        if reason is Refusal.RATE_LIMIT:
            self.fail(error.reply())
        elif reason is Refusal.OTHER_MODEL and (model := topology.models.get(error.message)):
            self._start_over(partial(fallback.for_model, model=model, topology=topology))
        elif reason in (Refusal.OTHER_MODEL, Refusal.WOULD_WAIT):
            if not self._fall_back(fallback.ready_fallback(self.request, topology)):
                self.request = replace(self.request, split=None)
                self._route()
        else:
            self._follow(self._recovery().after_refusal(self.request, reason, error))

    # As the `Receiver` of an attempt.

    def on_head(self, status: int, headers: bytes, events: bool, length: int | None) -> None:
        assert self.worker
        headers += answer_headers(self.worker.spec.id, self.request.model)
        self.writer.head(self.request, self._deps.relay, self.worker, status, headers, events, length)

    def on_body(self, data: bytes) -> None:
        writer = self.writer
        if writer.relaying_events:
            try:
                if not writer.events(data):
                    self._check_stream()
            except ApiError as error:
                self.fail(error.reply())
        else:
            try:
                writer.body(data)
            except ApiError as error:
                self.fail(error.reply())
            if writer.last_output_at and self.state is AWAITING_OUTPUT:
                self._enter(STREAMING, writer.last_output_at + self._deps.timeouts.silence)
                if self.request.stream:
                    self._stats.first_token(writer.last_output_at)

    def on_end(self) -> None:
        try:
            if self.writer.relaying_events:
                self._end_stream()
            else:
                self._end_reply()
        except ApiError as error:
            self.fail(error.reply())

    def on_failure(self, failure: Failure, clean_eof: bool = False) -> None:
        assert self.worker
        request = self.request
        stream = self.writer.stream
        if stream and (stream.done or stream.is_finished(request.expected_choices(), clean_eof)):
            self._complete_stream(Outcome.OK)
        else:
            self._release(outcome_of_fault(failure.fault))
            seconds = self._deps.now() - self._since
            self._follow(self._recovery().after_failure(request, self.worker, failure, seconds))

    # What the proxy tells every exchange.

    def tick(self, now: float) -> None:
        self._stats.describe(self.request, self.worker)
        if self.writer.stream:
            self.writer.count_memory()
        if self._attempt:
            self._attempt.tick(now)
        if self._attempt:
            self._watch_attempt(now)
        elif self.state is SELECTING and self._deps.topology.is_coming(self.request.model):
            self.deadline = now + self._deps.selection_timeout  # The selector limits the wait for a load.
        if now > self.deadline:
            self._on_deadline(now)
        if self.request.stream and self.state is not CLOSED:
            self._keep_alive(now)

    def on_topology(self) -> None:
        if self.state is WAITING_FOR_WORKER:
            self._stop_waiting(self._deps.now())
        elif self.state is SELECTING and self._should_prepare(self._deps.topology.models.get(self.request.model)):
            # A generator has joined the model, and can take the request only once it is tokenized.
            self._release(Outcome.CANCELLED)
            self._route()

    # The steps of an attempt.

    def _parsed(self, request: ProxyRequest) -> ProxyRequest:
        return parse_request(request, self._deps.topology)

    def _read(self, parse: Edit) -> None:
        """Reads from the body what routing needs, and then routes."""
        request = self.request
        if len(request.body) > LIGHT_BYTES and is_heavy(request.body):
            self._run(PREPARING, partial(self._read_forked, parse))
            return
        try:
            parsed = parse(request)
            if parsed.body is not request.body:
                request.claim.grow(len(parsed.body))
        except ModelNotListedYet as error:
            self._wait_for_listing(error)
        except ApiError as error:
            self.fail(error.reply())
        else:
            self.request = parsed
            self._route()

    async def _read_forked(self, parse: Edit) -> None:
        topology = self._deps.topology.current
        request = replace(self.request, tokenized=None)  # Only plain data comes back from the fork.
        try:
            self.request = await edit_forked(request, lambda request: with_choices(parse(request)))
        except ModelNotListedYet as error:
            self._task = None
            self._wait_for_listing(error)
            if topology is not self._deps.topology.current:
                self.on_topology()
        else:
            self._task = None
            self._route()

    def _wait_for_listing(self, error: ModelNotListedYet) -> None:
        deadline = self._stats.arrived_at + self._deps.load_timeout
        if self._deps.now() > deadline:
            self.fail(error.reply())
        elif self.state is not WAITING_FOR_WORKER:
            self._enter(WAITING_FOR_WORKER, deadline)

    def _route(self) -> None:
        deps = self._deps
        request = self.request
        model = deps.topology.models.get(request.model)
        if request.fallbacks:
            ready = None if self.writer.has_sent_output else fallback.ready_fallback(request, deps.topology)
            if fallback.would_wait_for_worker(model) and self._fall_back(ready):
                return
            request = replace(request, can_overflow=ready is not None)
        if model and model.tokenizes and self._should_prepare(model):
            self._prepared_for |= model.capabilities
            self._run(PREPARING, partial(self._prepare, model))
            return
        exclude: tuple[str, ...] = ()
        if failover := self._failover:
            exclude = failover.retries.excluded
            if failover.resumer:
                request = replace(request, requires=failover.resumer.requires)
        role = model.role if model and not request.pinned else "any"
        self._enter(SELECTING, deps.now() + deps.selection_timeout)
        self._reservation = deps.selector.select(request, role, self, exclude, self.worker is not None)

    def _should_prepare(self, model: ModelView | None) -> bool:
        """True until the request has been tokenized for the kinds of worker that the model has now."""
        if model is None or self.request.tokenized or self.request.pinned or self.writer.stream:
            return False
        return model.tokenizes and bool(model.capabilities & ~self._prepared_for)

    async def _prepare(self, model: ModelView) -> None:
        prepared = await prepare(self.request, model, self._deps.tokenizer, self._deps.topology)
        self._task = None
        if isinstance(prepared, bytes):
            self._close(200, Outcome.OK)
            self.writer.sink.reply(200, JSON_HEADERS, prepared)
        else:
            self.request = prepared
            self._route()

    def _translates(self, worker: Worker, resumes: bool) -> bool:
        """Whether the attempt is a chat, in place of the client's API. Only a chat can be resumed."""
        writer = self.writer
        if writer.filter is None and (resumes or needs_chat(self.request, worker, self._deps.topology)):
            writer.translate(self.request)
        return writer.filter is not None

    async def _edit_and_send(
        self, request: ProxyRequest, worker: Worker, translation: Translation | None, resumer: Resumer | None
    ) -> None:
        self._copies = Claim(request.claim.budget, request.claim.size)
        outgoing = await edit_outgoing(request, self._deps, worker, translation, resumer, self._copies)
        self._task = None
        if isinstance(outgoing, bytes):
            self.writer.write_events(outgoing)
            self._complete_stream(Outcome.CANCELLED)
        else:
            self._send(outgoing, worker, self._deps.now())

    def _send(self, request: ProxyRequest, worker: Worker, now: float) -> None:
        self._since = now
        timeouts = self._deps.timeouts
        deadline = now + timeouts.first_token if request.stream else self._began_at + timeouts.request
        self._enter(AWAITING_OUTPUT, deadline)
        self._attempt = self._start_attempt(request, worker)
        if self._paused:
            self._attempt.pause()

    def _start_attempt(self, request: ProxyRequest, worker: Worker) -> Attempt:
        assert self._reservation
        deps = self._deps
        if worker.spec.role == DECODE and not request.pinned:
            return deps.start_prefill_decode(deps, request, self._reservation, self)
        return deps.transport.send(request, worker, self)

    def _check_stream(self) -> None:
        """Deals with the attempt's first token, and with an error event."""
        writer = self.writer
        stream = writer.stream
        assert stream and self.worker
        if writer.last_output_at and self.state is AWAITING_OUTPUT:
            assert self._reservation
            self._enter(STREAMING, writer.last_output_at + self._deps.timeouts.silence)
            self._deps.selector.first_token(self._reservation)
            self._stats.first_token(writer.last_output_at)
            if self._copies and self.worker.spec.role != DECODE:
                self._copies.resize(0)
            if self.request.tokenized and meets(self.worker, TOKEN_API):
                stream.transcript.stop_recording()
            if self._failover:
                self._failover.after_first_token(self.request)
        if stream.error:
            self._after_error_event(stream.error)

    def _end_stream(self) -> None:
        stream = self.writer.stream
        assert stream
        if not stream.done:
            self.writer.write_events(stream.last_event())
        if stream.error:
            self._after_error_event(stream.error)
        else:
            self.on_failure(_ENDED_EARLY, clean_eof=True)

    def _complete_stream(self, outcome: Outcome) -> None:
        try:
            self.writer.write_last_events()
        except ApiError as error:
            self.fail(error.reply())
        else:
            self._close(200, outcome)
            self.writer.sink.end()

    def _end_reply(self) -> None:
        writer = self.writer
        status = writer.status
        body = writer.whole_body()
        endpoint = CHAT if writer.filter else self.request.endpoint
        if body is None:
            self._close(status, outcome_of_status(status), writer.usage.counts if writer.usage else UNREPORTED)
            writer.sink.end()
        elif status >= 400 or writer.started:
            self._after_error_reply(WholeReply(status, writer.headers, body))
        elif (counts := counts_in_reply(body)) is None and writer.length is None and b"json" in writer.headers:
            self.on_failure(Failure(Fault.BROKEN, "its reply was cut short"))
        elif endpoint.was_aborted(body):
            self.on_failure(_ABORTED)
        else:
            writer.reply(body)
            self._close(status, _OK, counts or UNREPORTED)

    # After a failed attempt.

    def _after_error_reply(self, reply: WholeReply) -> None:
        assert self.worker
        self._release(outcome_of_status(reply.status))
        endpoint = self.request.endpoint
        if reply.status in _NO_SUCH_ROUTE and endpoint.translation and not (self.writer.filter or self.request.pinned):
            self._deps.topology.missing_routes.add((self.worker.spec.id, endpoint.route))
            self.writer.translate(self.request)
            self._follow(Decision.RETRY)
        elif reply.status < 400:
            error = ApiError(502, "The worker did not continue the stream.", code="worker_failed")
            self.fail(error.reply())
        else:
            self._follow(self._recovery().after_error(self.request, self.worker, reply, in_stream=False))

    def _after_error_event(self, event: ErrorEvent) -> None:
        assert self.worker
        error = event.error
        if error.aborted:
            self.on_failure(_ABORTED)
            return
        self._release(outcome_of_status(error.status))
        reply = error.reply(worker_header(self.worker.spec.id))
        step = self._recovery().after_error(self.request, self.worker, reply, in_stream=True)
        if step is Decision.RETRY:
            self._follow(step)
        elif self._fall_back(fallback.fallback_after_error(self.request, error.status, self._deps.topology), reply):
            return
        elif isinstance(step, WholeReply) and (step is not reply or self.request.endpoint.translation):
            self.fail(step)
        else:
            self._close(error.status, Outcome.CANCELLED, cut=True, error=reply)
            self.writer.write(event.events)
            self.writer.sink.end()

    def _recovery(self) -> Failover:
        self._failover = self._failover or Failover(self._deps, self.writer)
        return self._failover

    def _follow(self, step: NextStep) -> None:
        topology = self._deps.topology
        if isinstance(step, WholeReply):
            if not self._fall_back(fallback.fallback_after_error(self.request, step.status, topology), step):
                self.fail(step)
            return
        if step is Decision.WAIT and self._fall_back(fallback.ready_fallback(self.request, topology)):
            return
        self.writer.next_attempt()
        if step is Decision.WAIT:
            self._since = self._deps.now()
            self._enter(WAITING_FOR_WORKER, self._since)
        else:
            self._route()

    def _stop_waiting(self, now: float) -> None:
        if self.request.model or self.request.pinned:
            self._recovery().retries.after_wait(now - self._since)
            self._route()
        else:
            self.begin()

    def _fall_back(self, model: ModelView | None, error: WholeReply | None = None) -> bool:
        """False if there is no such model, or the client already has output of the present one."""
        if model is None or self.writer.has_sent_output:
            return False
        self._deps.telemetry.counters.add(metrics.FALLBACKS, self.request.model, model.name)
        if failover := self._failover:
            self._stats.fell_back(failover.failures, error or failover.last_error)
        self._start_over(partial(fallback.for_fallback, model=model, topology=self._deps.topology))
        return True

    def _start_over(self, for_model: Edit) -> None:
        """Goes on with the same request for another model."""
        self.writer.start_over()
        self._began_at = self._deps.now()
        self._is_placed = False
        self._prepared_for = 0
        self._failover = None
        self._read(for_model)

    # Deadlines.

    def _watch_attempt(self, now: float) -> None:
        """Moves the deadline past the latest output, and leaves a worker that has stopped responding."""
        assert self.worker
        deps = self._deps
        writer = self.writer
        if self._paused:  # The client's connection has the deadline meanwhile.
            self._since = now
        quiet_since = max(writer.last_output_at, self._since)
        if self.state is STREAMING:
            self.deadline = quiet_since + self._silence_limit()
            if now - writer.last_output_at < 1:
                deps.selector.active.add(self.worker.spec.id)
                if writer.stream:
                    self._stats.running(self.request, counts_so_far(self.request, writer.stream, exact=False))
        elif self.request.stream:
            self.deadline = quiet_since + self._silence_limit()
        is_stuck = now - quiet_since > UNRESPONSIVE_SECONDS and self.worker.spec.id in deps.topology.unresponsive
        if is_stuck and self._recovery().should_leave_unresponsive(self.request, self.worker):
            self.on_failure(Failure(Fault.TIMEOUT, "it stopped responding"))

    def _silence_limit(self) -> float:
        assert self.worker
        return silence_limit(self._deps, self.request, self.worker, self.state is STREAMING)

    def _keep_alive(self, now: float) -> None:
        writer = self.writer
        quiet_seconds = now - max(writer.last_write_at, self._stats.arrived_at)
        if not (writer.started or self.request.fallbacks):  # The head names the model, which may yet change.
            flush_head(writer, now - self._since)
        is_due = needs_keep_alive(self._deps, quiet_seconds, self._attempt is None and not writer.started)
        if is_due and self.request.endpoint.keep_alive and not self._paused:
            writer.keep_alive()

    def _on_deadline(self, now: float) -> None:
        timeouts = self._deps.timeouts
        if self.state is WAITING_FOR_WORKER:
            self._stop_waiting(now)
        elif self.state is SELECTING:
            self.fail(queue_timeout().reply())
        elif self._attempt is None:
            message = f"The request could not be prepared for a worker in {timeouts.first_token:g} s."
            self.fail(ApiError(504, message, code="timeout").reply())
        elif self.state is STREAMING:
            self.on_failure(Failure(Fault.TIMEOUT, f"it was silent for {self._silence_limit():g} s"))
        elif not self.request.stream:
            self._release(self._attempt.on_request_timeout())
            self._follow(ApiError(504, f"No reply came in {timeouts.request:g} s.", code="timeout").reply())
        else:
            self._since = now
            self.deadline = now + timeouts.first_token
            if not self._attempt.on_first_token_timeout():
                self.on_failure(Failure(Fault.TIMEOUT, f"it gave no first token in {self._silence_limit():g} s"))
