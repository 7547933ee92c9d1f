"""A WebSocket session. Its handshake is routed and retried like any request, and then frames pass both ways.

The session's state is in the engine, so no other worker can take it over. If the worker is lost, the client gets a
close frame that says why.
"""

from typing import Any
from urllib.parse import parse_qsl, urlencode

from msgspec.structs import replace
from websockets.frames import DATA_OPCODES, Close, CloseCode, Frame, Opcode
from websockets.protocol import Protocol, Side

from frontends.api.engine_errors import error_details
from frontends.api.errors import ApiError
from frontends.api.realtime import counts_in_event
from frontends.api.usage import UNREPORTED, Counts
from frontends.http.headers import answer_headers, without_prefixed
from frontends.http.messages import UpgradableSink, WholeReply
from frontends.proxy.exchange import Exchange
from frontends.proxy.model_names import check_adapter_applies
from frontends.proxy.ports import ProxyDeps
from frontends.proxy.request import Attempt, Failure, Fault, ProxyRequest
from frontends.proxy.retry import UNRESPONSIVE_SECONDS, failure_reply, outcome_of_fault
from frontends.proxy.states import CLOSED, STREAMING
from ipc.link import Outcome
from ipc.routing_key import RoutingKey
from ipc.workers import Worker

_UPGRADE_HEADERS = b"upgrade: websocket\r\nconnection: upgrade\r\n"
_MAX_MESSAGE_BYTES = 64 * 2**20
_MAX_REASON_BYTES = 123  # what fits in a control frame


class WebSocketExchange(Exchange):
    """The session is open while the state is `STREAMING`. Until then, the base class does the work."""

    __slots__ = ("_sink", "_frames", "_counts")

    def __init__(self, deps: ProxyDeps, request: ProxyRequest, sink: UpgradableSink, open_exchanges: set[Any]) -> None:
        super().__init__(deps, request, sink, open_exchanges)
        self._sink = sink
        self._frames = Protocol(Side.CLIENT, max_size=_MAX_MESSAGE_BYTES)  # It only reads the worker's frames.
        self._counts = UNREPORTED

    def cancel(self) -> None:
        if self.state is STREAMING:
            self._close(101, Outcome.CANCELLED, self._counts)
        else:
            super().cancel()

    def fail(self, reply: WholeReply) -> None:
        if self.state is STREAMING:
            self._cut(reply, Outcome.CANCELLED)
        else:
            super().fail(reply)

    def on_head(self, status: int, headers: bytes, events: bool, length: int | None) -> None:
        if status != 101:
            super().on_head(status, headers, False, length)
            return
        assert self.worker and self._attempt and self._reservation
        self._since = self._deps.now()
        self._enter(STREAMING, self._since + self._deps.timeouts.request)
        self._deps.selector.first_token(self._reservation)
        headers += _UPGRADE_HEADERS + answer_headers(self.worker.spec.id, self.request.model)
        self._sink.upgrade(headers, self._attempt.connect_tunnel)

    def on_body(self, data: bytes) -> None:
        if self.state is not STREAMING:
            super().on_body(data)
            return
        self._frames.receive_data(data)
        self._frames.data_to_send()  # The client answers pings and closes, so the parser's own answers are dropped.
        for frame in self._frames.events_received():
            assert isinstance(frame, Frame)
            if frame.opcode in DATA_OPCODES:
                self._on_message(frame)
            self._sink.write(frame.serialize(mask=False))
        if problem := self._frames.parser_exc:
            self.on_failure(Failure(Fault.BROKEN, f"its frames cannot be read ({problem})"))

    def on_end(self) -> None:
        if self.state is STREAMING:
            self.on_failure(Failure(Fault.BROKEN, "it closed the connection"))
        elif self.state is not CLOSED:
            super().on_end()

    def on_failure(self, failure: Failure, clean_eof: bool = False) -> None:
        assert self.worker
        if self.state is not STREAMING:
            super().on_failure(failure, clean_eof)
        elif self._frames.close_rcvd:
            self._close(101, Outcome.OK, self._counts)
            self._sink.end()
        else:
            worker_id = self.worker.spec.id
            reply = failure_reply(failure.fault, f"Worker {worker_id} failed: {failure.message}.", worker_id)
            self._cut(reply, outcome_of_fault(failure.fault))

    def _parsed(self, request: ProxyRequest) -> ProxyRequest:
        """The model is named in the query, because the handshake has no body."""
        parameters = parse_qsl(request.query[1:].decode(errors="replace"), keep_blank_values=True)
        named = dict(parameters).get("model")
        if request.rules:
            request.rules.check(named, self._deps.topology)
        model = self._deps.topology.resolve(named)
        query = urlencode([(name, model.name if name == "model" else value) for name, value in parameters])
        # No compression is offered to the worker, so that its usage can be read.
        headers = without_prefixed(request.headers, (b"sec-websocket-extensions:",))
        return replace(
            request,
            model=model.name,
            key=RoutingKey(1),
            query=f"?{query}".encode() if query else b"",
            headers=headers + _UPGRADE_HEADERS,
            body=b"",
        )

    def _start_attempt(self, request: ProxyRequest, worker: Worker) -> Attempt:
        """A decode worker serves a session by itself."""
        check_adapter_applies(request, worker)
        return self._deps.transport.send(request, worker, self)

    def _on_message(self, frame: Frame) -> None:
        self.writer.last_output_at = self._deps.now()
        counts = counts_in_event(bytes(frame.data))
        if counts != UNREPORTED:
            self._counts = _sum(self._counts, counts)
            self._stats.running(self.request, self._counts)

    def _watch_attempt(self, now: float) -> None:
        assert self.worker
        if self.state is not STREAMING:
            super()._watch_attempt(now)
            return
        deps = self._deps
        last_output_at = self.writer.last_output_at
        quiet_since = max(last_output_at, self._since)
        self.deadline = quiet_since + deps.timeouts.request
        if now - last_output_at < 1:
            deps.selector.active.add(self.worker.spec.id)
        if now - quiet_since > UNRESPONSIVE_SECONDS and self.worker.spec.id in deps.topology.unresponsive:
            self.on_failure(Failure(Fault.TIMEOUT, "it stopped responding"))

    def _on_deadline(self, now: float) -> None:
        if self.state is STREAMING:
            message = f"The session had no message from its worker for {self._deps.timeouts.request:g} s."
            self.fail(ApiError(504, message, code="timeout").reply())
        else:
            super()._on_deadline(now)

    def _cut(self, reply: WholeReply, outcome: Outcome) -> None:
        self._close(reply.status, outcome, self._counts, cut=True, error=reply)
        if not self._frames.close_rcvd:
            self._sink.write(_close_frame(reply))
        self._sink.end()


def _sum(first: Counts, second: Counts) -> Counts:
    prompt, cached, completion = (max(a, b, a + b) for a, b in zip(first, second, strict=True))  # -1 adds nothing.
    return prompt, cached, completion


def _close_frame(reply: WholeReply) -> bytes:
    code = CloseCode.SERVICE_RESTART if reply.status == 503 else CloseCode.INTERNAL_ERROR
    message: str = error_details(reply.status, reply.body)["message"]
    reason = message.encode()[:_MAX_REASON_BYTES].decode(errors="ignore")
    return Frame(Opcode.CLOSE, Close(code, reason).serialize()).serialize(mask=False)
