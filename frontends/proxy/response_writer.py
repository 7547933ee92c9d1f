"""Carries an attempt's reply to the sink, and keeps from the client whatever another attempt could still replace."""

from collections.abc import Callable

from frontends.api.completions import CHAT
from frontends.api.endpoint import Endpoint
from frontends.api.transcript import TextTranscript
from frontends.api.translation import ReplyFilter
from frontends.api.usage import UsageScanner
from frontends.http.messages import SSE_HEADERS, UNBUFFERED_HEADER, Sink, WholeReply
from frontends.memory.budget import UNCOUNTED_BYTES, Claim, MemoryBudget
from frontends.proxy.event_stream import EventStream
from frontends.proxy.request import ProxyRequest
from frontends.proxy.topology import meets
from ipc.engines import TOKEN_API
from ipc.settings.frontend import RelaySettings
from ipc.workers import Worker

# A JSON reply up to this size is sent whole, so that a failure in its middle can still be retried.
_WHOLE_REPLY_BYTES = 8 * 2**20
# A stream is never ended for a smaller part of an event than this.
_LARGE_EVENT_BYTES = 2**18


class ResponseWriter:
    __slots__ = (
        "sink",
        "stream",
        "status",
        "headers",
        "length",
        "started",
        "is_event_stream",
        "relaying_events",
        "last_output_at",
        "last_write_at",
        "filter",
        "gaps",
        "usage",
        "claim",
        "_budget",
        "_endpoint",
        "_now",
        "_parts",
        "_size",
    )
    gaps: list[float]  # gets the seconds between events; set before the first attempt

    def __init__(self, sink: Sink, endpoint: Endpoint, now: Callable[[], float], budget: MemoryBudget) -> None:
        self.sink = sink
        self.stream: EventStream | None = None
        self.started = False  # The client has a head, so the status can no longer change.
        self.is_event_stream = False  # That head announced events.
        self.last_write_at = 0.0
        self.filter: ReplyFilter | None = None  # set once attempts are chats, and the client speaks another API
        self.usage: UsageScanner | None = None  # of a JSON reply that is relayed rather than gathered
        self.status = 0  # of the current attempt; 0 until its head
        self.relaying_events = False
        self.last_output_at = 0.0  # of the current attempt; 0 before its first output
        self.claim: Claim | None = None  # set once the reply holds more than its request's own claim covers
        self._budget = budget
        self._endpoint = endpoint
        self._now = now
        self._parts: list[bytes] | None = None  # a body that is being gathered

    def next_attempt(self) -> None:
        self.status = 0
        self.relaying_events = False
        self.last_output_at = 0.0
        self._parts = None
        if self.stream:
            self.stream.next_attempt()
        self.count_memory()

    @property
    def has_sent_output(self) -> bool:
        """False while the client has at most a stream's head and keep-alives."""
        if self.stream and (self.stream.transcript.size or self.stream.transcript.events):
            return True
        return self.started and not self.is_event_stream

    def start_over(self) -> None:
        """Forgets all attempts, of which the client has no output."""
        self.stream = None
        self.filter = None
        self.next_attempt()

    def translate(self, request: ProxyRequest) -> None:
        """From now on, workers reply to a chat. Their stream goes on from whatever the client has."""
        translation = self._endpoint.translation
        assert translation and self.filter is None
        sent = self.stream.transcript if self.stream else None
        self.filter = translation.new_filter(request.id, request.model, sent)
        if self.stream and isinstance(sent, TextTranscript):
            self.stream = self.stream.as_chat(sent)

    def head(
        self,
        request: ProxyRequest,
        relay: RelaySettings,
        worker: Worker,
        status: int,
        headers: bytes,
        events: bool,
        length: int | None,
    ) -> None:
        self.status = status
        self.headers = headers
        self.length = length
        endpoint = CHAT if self.filter else self._endpoint
        if status == 200 and (events or (request.stream and endpoint.is_event_stream(headers))):
            self.relaying_events = True
            self.headers += UNBUFFERED_HEADER
            if self.stream is None:
                hides_usage = request.lacks_usage and (relay.ask_for_usage or request.tokenized is not None)
                self.stream = EventStream(endpoint, hides_usage, holds_preamble=bool(request.fallbacks))
            if request.has_tools and relay.resume and relay.hold_tool_calls:
                # Generators resume from their tokens, even inside a tool call.
                self.stream.hold_tool_calls(not meets(worker, TOKEN_API))
        elif (
            self.started
            or status >= 400
            or (not request.stream and (length or b"application/json" in headers))
            or self.filter
        ):
            self._parts = []
            self._size = 0

    def events(self, data: bytes) -> bool:
        """Relays a part of an event stream. Returns False after the attempt's first output, and after any trouble.

        Raises `ApiError`.
        """
        stream = self.stream
        assert stream is not None
        before = self.last_output_at
        passed = stream.try_passthrough(data)
        if passed is not None:
            self.last_output_at = now = self._now()
            self.gaps.append(now - before)
            if passed is data and self.filter is None:
                self.sink.write(data)
                self.last_write_at = now
            elif passed:
                self.write_events(passed)
            else:
                self._limit_stream_memory(stream)
            return True
        self.write_events(stream.feed(data))
        if stream.unsent_bytes > UNCOUNTED_BYTES:
            self._limit_stream_memory(stream)
        if not stream.had_output:
            return False
        self.last_output_at = self._now()
        if before and not stream.done:
            self.gaps.append(self.last_output_at - before)
        return bool(before) and stream.error is None

    def body(self, data: bytes) -> None:
        """Takes a part of any other body. Raises `ApiError`."""
        parts = self._parts
        if parts is None:
            self._relay(data)
            return
        self._size += len(data)
        parts.append(data)
        if self._size > UNCOUNTED_BYTES and not self._gathers_more():
            self._parts = None
            self.count_memory()
            # Do not join the parts: that is a copy, and a write buffer keeps all of it until its last byte is sent.
            for part in parts:
                self._relay(part)

    def _relay(self, data: bytes) -> None:
        if not self.started and b"json" in self.headers:
            self.usage = UsageScanner()
        if self.usage:
            self.usage.feed(data)
        self.last_output_at = self._now()
        self.write(data)

    def whole_body(self) -> bytes | None:
        """The attempt's body, unless the client already has it."""
        parts = self._parts
        if parts is None:
            return None if self.started else b""
        return b"".join(parts)

    def reply(self, body: bytes) -> None:
        """Sends the attempt's whole reply. Raises `ApiError`."""
        self.sink.reply(self.status, self.headers, self.filter.reply(body) if self.filter else body)

    def write_events(self, events: bytes) -> None:
        """Sends events of the attempt's API, in the client's. Raises `ApiError`."""
        if events and self.filter:
            events = self.filter.events(events)
            if self.stream and self.stream.done:
                events += self.filter.end()
        if events:
            self.write(events)

    def write_last_events(self) -> None:
        """Completes a stream that has reached its true end. Raises `ApiError`."""
        assert self.stream
        if self.stream.held:
            self.write_events(self.stream.release())
        if self.filter and (events := self.filter.end()):
            self.write(events)

    def write(self, data: bytes) -> None:
        if not self.started:
            self.started = True
            self.is_event_stream = self.relaying_events
            self.sink.start(self.status, self.headers, None if self.relaying_events else self.length)
        self.sink.write(data)
        self.last_write_at = self._now()

    def keep_alive(self) -> None:
        """Shows that the stream goes on. Without a head from a worker, this commits the reply to the status 200."""
        if not (self.started or self.relaying_events):
            self.started = self.is_event_stream = True
            self.sink.start(200, SSE_HEADERS + UNBUFFERED_HEADER, None)
        if self.is_event_stream or not self.started:
            self.write(self._endpoint.keep_alive)

    def fail(self, reply: WholeReply) -> None:
        """Ends with an error, in whichever form the client can still see."""
        if not self.started:
            self.sink.reply(*self._endpoint.error_reply(reply))
        elif self.is_event_stream:
            self.sink.write(self._endpoint.error_event(reply))
            self.sink.end()
        else:
            self.sink.abort()

    def count_memory(self) -> None:
        """Tells the budget what the reply holds: a body that is being gathered, or a stream's text and held events."""
        size = self._size if self._parts else 0
        if self.stream:
            size += self.stream.transcript.size + self.stream.unsent_bytes
        if self.claim is None and size > UNCOUNTED_BYTES:
            self.claim = Claim(self._budget)
        if self.claim:
            self.claim.resize(size)

    def _gathers_more(self) -> bool:
        """False for a reply that goes on to the client as it comes, at the price of its retry. Raises `ApiError`."""
        self.count_memory()
        if self._size == self.length:  # All of it has come.
            return True
        if self.started or self.filter:  # The client cannot take it in parts.
            self._check_ceiling()
            return True
        return self._size <= _WHOLE_REPLY_BYTES and self._budget.room >= 0

    def _limit_stream_memory(self, stream: EventStream) -> None:
        """Past the budget, tool calls go on to the client as they come. Raises `ApiError`."""
        self.count_memory()
        if self._budget.room < 0 and stream.unsent_bytes > UNCOUNTED_BYTES:
            if len(stream.held) > UNCOUNTED_BYTES:
                self.write_events(stream.stop_holding())
                self.count_memory()
            if stream.unsent_bytes > _LARGE_EVENT_BYTES:
                self._check_ceiling()

    def _check_ceiling(self) -> None:
        if self._budget.held > self._budget.ceiling:
            raise self._budget.refusal(0)
