"""Carries a leg's reply to the sink, and keeps from the client whatever another attempt could still replace."""

from functools import lru_cache
from time import monotonic
from typing import NamedTuple
from urllib.parse import quote

import msgspec

from frontends.api.errors import ApiError
from frontends.http.headers import value_in
from frontends.http.sse import event_of
from frontends.proxy.event_stream import EventStream
from frontends.proxy.meters import Meters
from frontends.proxy.ports import CHAT, COMPLETIONS, ProxyRequest, Sink

# A JSON reply up to this size is sent whole, so that a failure in its middle can still be retried.
_WHOLE_REPLY_BYTES = 8 * 2**20


class WholeReply(NamedTuple):
    status: int
    headers: bytes
    body: bytes

    @classmethod
    def of(cls, error: ApiError) -> "WholeReply":
        return cls(error.status, error.headers(), error.body())


@lru_cache(maxsize=4096)
def worker_header(worker_id: str) -> bytes:
    return b"x-fleet-worker: %b\r\n" % quote(worker_id, safe="/:@[]").encode()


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
        "_parts",
        "_size",
    )

    def __init__(self, sink: Sink) -> None:
        self.sink = sink
        self.stream: EventStream | None = None
        self.status = 0  # of the current leg; 0 until its head
        self.started = False  # the client has a head, so the status can no longer change
        self.relaying_events = False
        self.last_output_at = 0.0  # when the current leg last produced output; 0 before its first
        self._parts: list[bytes] | None = None

    def next_leg(self) -> None:
        self.status, self.relaying_events, self.last_output_at, self._parts = 0, False, 0.0, None

    def head(self, call: ProxyRequest, status: int, headers: bytes, events: bool, length: int | None) -> None:
        self.status, self.headers, self.length = status, headers, length
        if call.stream and not events and call.path in (CHAT, COMPLETIONS):  # Some engines mislabel their streams.
            events = b"json" not in value_in(headers, b"content-type")
        if events and status == 200:
            self.relaying_events = True
            self.headers += b"x-accel-buffering: no\r\n"
            self.stream = self.stream or EventStream(call.hide_usage)
        elif self.started or status >= 400 or (not call.stream and (length or b"application/json" in headers)):
            self._parts, self._size = [], 0

    def events(self, data: bytes, meters: Meters) -> bool:
        """Relays a part of an event stream. False when the leg's first event, or trouble, needs attention."""
        stream, before = self.stream, self.last_output_at
        assert stream is not None
        if stream.try_passthrough(data):
            self.sink.write(data)
            self.last_output_at = now = monotonic()
            meters.gaps.append(now - before)
            return True
        if passed := stream.feed(data):
            self.write(passed)
        if not stream.heard:
            return False
        self.last_output_at = monotonic()
        if before and not stream.done:
            meters.gaps.append(self.last_output_at - before)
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
            data, self._parts = b"".join(parts), None
        self.last_output_at = monotonic()
        self.write(data)

    def whole_body(self) -> bytes | None:
        """The leg's body, unless the client already has it."""
        parts = self._parts
        if parts is None:
            return None if self.started else b""
        return b"".join(parts)

    def write(self, data: bytes) -> None:
        if not self.started:
            self.started = True
            self.sink.start(self.status, self.headers, None if self.relaying_events else self.length)
        self.sink.write(data)

    def fail(self, call: ProxyRequest, reply: WholeReply) -> None:
        """Ends with an error in whichever form the client can still see."""
        if not self.started:
            self.sink.reply(*reply)
        elif self.stream:
            self.sink.write(_error_event(call, reply))
            self.sink.end()
        else:
            self.sink.abort()


def _error_event(call: ProxyRequest, reply: WholeReply) -> bytes:
    try:
        parsed = msgspec.json.decode(reply.body, type=dict)
    except (ValueError, RecursionError):
        parsed = {}
    error = parsed.get("error", parsed)
    if not (isinstance(error, dict) and error.get("message")):
        error = {"message": f"The worker answered {reply.status}.", "type": "server_error", "code": reply.status}
    if call.path == b"/v1/messages":
        return b"event: error\n" + event_of(msgspec.json.encode({"type": "error", "error": error}))
    return event_of(msgspec.json.encode({"error": error}))
