"""Writes one reply to a client's connection."""

import asyncio
from http import HTTPStatus
from typing import Protocol

from frontends.http.messages import ConnectTunnel, Producer
from frontends.http.writes import SMALL_BYTES
from frontends.server.request import IncomingRequest
from frontends.server.state import ServerState

_PHRASES = {status.value: status.phrase for status in HTTPStatus}
_STATUS_LINES = {code: f"HTTP/1.1 {code} {_PHRASES.get(code, 'Unknown')}\r\n".encode() for code in range(100, 1000)}
_COPIED_BYTES = 2**20  # A larger chunk, such as a tool call that was held back, is framed without a copy.
_NO_BODY = (204, 304)


class ReplyConnection(Protocol):
    transport: asyncio.Transport
    server: ServerState

    def on_reply_end(self, reply: "Reply") -> None: ...

    def tunnel(self, connect: ConnectTunnel) -> None: ...

    def reset(self) -> None: ...


class Reply:
    """An `UpgradableSink`."""

    __slots__ = (
        "request",
        "own_headers",
        "producer",
        "_connection",
        "_transport",
        "_writes",
        "_head",
        "_chunked",
        "_head_only",
    )

    def __init__(self, connection: ReplyConnection, request: IncomingRequest) -> None:
        self.request = request
        self.own_headers = b""
        self.producer: Producer | None = None  # told of back-pressure and of a hang-up
        self._connection = connection
        self._transport = connection.transport
        self._writes = connection.server.writes
        self._head_only = request.head.method == b"HEAD"

    def reply(self, status: int, headers: bytes, body: bytes) -> None:
        framing = b"" if status in _NO_BODY else b"content-length: %d\r\n" % len(body)
        head = self._make_head(status, headers, framing)
        if len(body) < SMALL_BYTES or self._head_only:
            self._writes.write(self._transport, head if self._head_only else head + body)
        elif not self._transport.is_closing():
            self._writes.flush()
            self._transport.writelines((head, body))
        self._connection.on_reply_end(self)

    def start(self, status: int, headers: bytes, length: int | None) -> None:
        self._chunked = length is None and not (self.request.head.is_http_10 or self._head_only)
        if self._chunked:
            framing = b"transfer-encoding: chunked\r\n"
        else:
            framing = b"" if length is None else b"content-length: %d\r\n" % length
        self._head = self._make_head(status, headers, framing)

    def upgrade(self, headers: bytes, connect: ConnectTunnel) -> None:
        self.request.keep_alive = False
        self._chunked = False
        self._head = _STATUS_LINES[101] + self._connection.server.common_headers + self.own_headers + headers + b"\r\n"
        self._connection.tunnel(connect)
        self.write(b"")

    def write(self, data: bytes) -> None:
        if self._chunked and len(data) > _COPIED_BYTES:
            for piece in (self._head + b"%x\r\n" % len(data), data, b"\r\n"):
                self._writes.write(self._transport, piece)
                self._writes.flush()
            self._head = b""
            return
        if self._chunked and data:
            data = b"%x\r\n%b\r\n" % (len(data), data)
        elif self._head_only:
            data = b""
        if self._head:
            data = self._head + data
            self._head = b""
        self._writes.write(self._transport, data)

    def end(self) -> None:
        self._writes.write(self._transport, self._head + b"0\r\n\r\n" if self._chunked else self._head)
        self._connection.on_reply_end(self)

    def abort(self) -> None:
        self.producer = None
        self._connection.reset()

    def _make_head(self, status: int, headers: bytes, framing: bytes) -> bytes:
        server = self._connection.server
        if server.draining:
            self.request.keep_alive = False
        end = b"\r\n" if self.request.keep_alive else b"connection: close\r\n\r\n"
        return b"".join((_STATUS_LINES[status], server.common_headers, self.own_headers, headers, framing, end))
