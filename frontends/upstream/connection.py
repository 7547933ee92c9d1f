"""One connection to an engine: it carries one request at a time and parses the reply."""

import asyncio
from collections.abc import Callable
from typing import Protocol, cast

import httptools

from frontends.http.headers import STRIPPED_REPLY_HEADERS, without_named
from frontends.http.json_body import Pieces
from frontends.http.messages import FULL_READ_BYTES
from frontends.http.writes import SMALL_BYTES, WriteBatch
from frontends.proxy.request import Receiver

_MAX_HEAD_BYTES = 2**16
# A larger body is written in slices, because TLS would encrypt and copy all of it at once.
_SLICE_BYTES = 2**20
# Hundreds of legs may each write a slice of the fields that they share in one turn of the event loop.
_SHARED_SLICE_BYTES = 2**16
_SPECIAL_HEADERS = STRIPPED_REPLY_HEADERS | {b"content-type"}


class Requester(Protocol):
    receiver: Receiver
    offers_upgrade: bool

    def yield_turn(self) -> None:
        """Stops reading until the event loop's next turn."""

    def on_answered(self) -> None:
        """A reply has begun, so the request will not be sent again."""

    def on_released(self) -> None:
        """The reply is whole, and the connection is no longer the requester's."""

    def on_lost(self, problem: str, answered: bool, reset: bool) -> None: ...


class UpstreamConnection(asyncio.Protocol):
    """The parser's callbacks only take notes; the receiver hears once per read, outside the parser."""

    __slots__ = (
        "transport",
        "idle_since",
        "on_body",
        "on_idle",
        "on_closed",
        "source",
        "_writes",
        "_parser",
        "_feed",
        "_requester",
        "_parts",
        "_lines",
        "_special_headers",
        "_head_bytes",
        "_status",
        "_head_sent",
        "_complete",
        "_reusable",
        "_unsent",
        "_is_full",
    )
    transport: asyncio.Transport
    on_idle: Callable[["UpstreamConnection"], None]

    def __init__(self, writes: WriteBatch) -> None:
        self._writes = writes
        self.idle_since = 0.0
        self.on_closed: Callable[[], None] | None = None
        self.source: asyncio.ReadTransport | None = None  # the client whose bytes an upgraded connection carries
        self._requester: Requester | None = None
        self._unsent: list[memoryview] = []  # the slices of a large body, the next one last
        self._is_full = False
        self._parts: list[bytes] = []
        self.on_body = self._parts.append
        self._parser = httptools.HttpResponseParser(self)
        self._feed: Callable[[bytes], None] = self._parser.feed_data

    def request(self, requester: Requester, head: bytes, body: bytes, rest: Pieces | None = None) -> None:
        """`rest` is more of the body."""
        self._requester = requester
        self._lines = b""
        self._special_headers: dict[bytes, bytes] = {}
        self._head_bytes = 0
        self._status = 0
        self._head_sent = False
        self._complete = False
        if rest:
            self._write_in_slices(head + body, rest, _SHARED_SLICE_BYTES)
        elif len(body) < SMALL_BYTES:
            self._writes.write(self.transport, head + body)
        elif len(body) <= _SLICE_BYTES:
            self.transport.writelines((head, body))
        else:
            self._write_in_slices(head, [body], _SLICE_BYTES)

    def abandon(self) -> None:
        """Closing the connection is how every engine is told to stop."""
        self._requester = None
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        requester = self._requester
        if requester is None:
            self.transport.abort()
            return
        problem = None
        try:
            self._feed(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            if self._status == 101 and isinstance(error, httptools.HttpParserUpgrade):
                self._feed = self.on_body
                if rest := data[error.args[0] :]:
                    self._feed(rest)
            else:
                problem = f"its reply is not valid HTTP ({error.__context__ or error})"
            self._reusable = False
        if not self._head_sent:
            self._head_bytes += len(data)
            if self._status:
                requester.on_answered()
                self._send_head(requester.receiver)
            elif self._head_bytes > _MAX_HEAD_BYTES:
                problem = "its reply's headers are too large"
            elif self._parts:
                self._parts.clear()
                problem = "its reply is not valid HTTP (a body came with an interim status)"
        parts = self._parts
        if parts and self._requester is requester:
            body = b"".join(parts)
            parts.clear()
            requester.receiver.on_body(body)
        if self._complete:
            self._finish(requester)
        elif problem and self._requester is requester:
            self.abandon()
            requester.on_lost(problem, True, False)
        elif len(data) > FULL_READ_BYTES:
            requester.yield_turn()

    def pause_writing(self) -> None:
        self._is_full = True
        if self.source and not self.source.is_closing():
            self.source.pause_reading()

    def resume_writing(self) -> None:
        self._is_full = False
        if self._unsent:
            asyncio.get_running_loop().call_soon(self._write_slice)
        if self.source and not self.source.is_closing():
            self.source.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        del self._parser, self._feed  # Breaks the reference cycle with the parser.
        self._unsent = []
        if self.on_closed:
            self.on_closed()
        requester = self._requester
        if requester is None:
            return
        special_headers = self._special_headers
        framed = (
            b"content-length" in special_headers or b"chunked" in special_headers.get(b"transfer-encoding", b"").lower()
        )
        if self._head_sent and not framed and exc is None:
            self._reusable = False
            self._finish(requester)
        else:
            self._requester = None
            requester.on_lost("it closed the connection", self._head_bytes > 0, exc is not None)

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._status:  # a trailer
            return
        name = name.lower()
        if name in _SPECIAL_HEADERS:
            self._special_headers[name] = value
            if name != b"content-type":
                return
        self._lines += b"%b: %b\r\n" % (name, value)

    def on_headers_complete(self) -> None:
        if self._complete:
            raise ValueError("a second reply to one request")
        status = self._parser.get_status_code()
        if not 100 <= status < 600:
            raise ValueError(f"the status {status:03} does not exist")
        if status >= 200 or (status == 101 and self._requester and self._requester.offers_upgrade):
            self._status = status
        else:
            self._lines = b""
            self._special_headers = {}

    def on_message_complete(self) -> None:
        if self._status >= 200:
            self._complete = True
            self._reusable = self._parser.should_keep_alive()

    def _write_in_slices(self, head: bytes, pieces: Pieces, size: int) -> None:
        views = (memoryview(piece) for piece in pieces)
        slices = [view[start : start + size] for view in views for start in range(0, len(view), size)]
        self._unsent = slices[::-1]
        self.transport.write(head)
        asyncio.get_running_loop().call_soon(self._write_slice)

    def _write_slice(self) -> None:
        if self._unsent and not (self._is_full or self.transport.is_closing()):
            self.transport.write(self._unsent.pop())
            if self._unsent and not self._is_full:
                asyncio.get_running_loop().call_soon(self._write_slice)

    def _send_head(self, receiver: Receiver) -> None:
        self._head_sent = True
        special_headers = self._special_headers
        lines = self._lines
        if connection := special_headers.get(b"connection"):
            lines = without_named(lines, connection)
        length = special_headers.get(b"content-length")
        events = special_headers.get(b"content-type", b"")[:17].lower() == b"text/event-stream"
        receiver.on_head(self._status, lines, events, int(length) if length else None)

    def _finish(self, requester: Requester) -> None:
        if self._requester is not requester:
            return
        self._requester = None
        requester.on_released()
        # An engine that answered before reading the whole request would take the rest for a new one.
        if self._reusable and not (self._unsent or self.transport.get_write_buffer_size()):
            self.on_idle(self)
        else:
            self.transport.abort()
        requester.receiver.on_end()
