"""Carries an attempt's reply to the sink, and keeps from the client whatever another attempt could still replace."""

from collections.abc import Callable

from frontends.api.endpoint import Endpoint
from frontends.http.messages import UNBUFFERED_HEADER, Sink, WholeReply
from frontends.proxy.event_stream import EventStream
from frontends.proxy.request import ProxyRequest

# A JSON reply up to this size is sent whole, so that a failure in its middle can still be retried.
_WHOLE_REPLY_BYTES = 8 * 2**20


class ResponseWriter:
    __slots__ = (
        "sink",
        "stream",
        "status",
        "headers",
        "length",
        "started",
        "relaying_events",
        "last_output_at",
        "gaps",
        "_endpoint",
        "_now",
        "_parts",
        "_size",
    )
    gaps: list[float]  # gets the seconds between events; set before the first attempt

    def __init__(self, sink: Sink, endpoint: Endpoint, now: Callable[[], float]) -> None:
        self.sink = sink
        self.stream: EventStream | None = None
        self.started = False  # The client has a head, so the status can no longer change.
        self.status = 0  # of the current attempt; 0 until its head
        self.relaying_events = False
        self.last_output_at = 0.0  # of the current attempt; 0 before its first output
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

    def head(
        self, request: ProxyRequest, status: int, headers: bytes, events: bool, length: int | None, hide_usage: bool
    ) -> None:
        self.status = status
        self.headers = headers
        self.length = length
        if status == 200 and (events or (request.stream and self._endpoint.is_event_stream(headers))):
            self.relaying_events = True
            self.headers += UNBUFFERED_HEADER
            self.stream = self.stream or EventStream(self._endpoint, hide_usage)
        elif self.started or status >= 400 or (not request.stream and (length or b"application/json" in headers)):
            self._parts = []
            self._size = 0

    def events(self, data: bytes) -> bool:
        """Relays a part of an event stream. Returns False after the attempt's first output, and after any trouble."""
        stream = self.stream
        assert stream is not None
        before = self.last_output_at
        if stream.try_passthrough(data):
            self.sink.write(data)
            self.last_output_at = now = self._now()
            self.gaps.append(now - before)
            return True
        if passed := stream.feed(data):
            self.write(passed)
        if not stream.had_output:
            return False
        self.last_output_at = self._now()
        if before and not stream.done:
            self.gaps.append(self.last_output_at - before)
        return bool(before) and stream.error is None

    def body(self, data: bytes) -> None:
        """Takes a part of any other body."""
        parts = self._parts
        if parts is not None:
            if self._size <= _WHOLE_REPLY_BYTES:
                self._size += len(data)
                parts.append(data)
            if self._size <= _WHOLE_REPLY_BYTES or self.started:
                return
            data = b"".join(parts)
            self._parts = None
        self.last_output_at = self._now()
        self.write(data)

    def whole_body(self) -> bytes | None:
        """The attempt's body, unless the client already has it."""
        parts = self._parts
        if parts is None:
            return None if self.started else b""
        return b"".join(parts)

    def write(self, data: bytes) -> None:
        if not self.started:
            self.started = True
            self.sink.start(self.status, self.headers, None if self.relaying_events else self.length)
        self.sink.write(data)

    def fail(self, reply: WholeReply) -> None:
        """Ends with an error, in whichever form the client can still see."""
        if not self.started:
            self.sink.reply(*self._endpoint.error_reply(reply))
        elif self.stream:
            self.sink.write(self._endpoint.error_event(reply))
            self.sink.end()
        else:
            self.sink.abort()
