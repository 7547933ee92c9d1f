"""One client connection: its requests in order, its deadlines, and a close that loses nothing.

Fleet never closes a connection that the client believes usable, except at its keep-alive timeout: a draining
frontend marks its next reply `connection: close` instead, as the client's next request may be on its way.
"""

import asyncio
import contextlib
import logging
import socket
import struct
import time
from collections.abc import Callable
from math import inf
from typing import Any, cast

from frontends.api.errors import ApiError
from frontends.http.messages import ConnectTunnel
from frontends.server.gateway import Gateway
from frontends.server.reply import Reply
from frontends.server.request import IncomingRequest, RequestParser

_MAX_PIPELINED = 16
_LINGER_SECONDS = 5.0
_TLS_CLOSE_SECONDS = 2.0

log = logging.getLogger(__name__)


class ClientConnection(asyncio.Protocol):
    __slots__ = (
        "server",
        "_gateway",
        "_connections",
        "transport",
        "_timeouts",
        "_parser",
        "_tunnel",
        "_reading",
        "_in_head",
        "_queue",
        "_reply",
        "_deadline",
        "_blocked_at",
        "_backlog",
        "_advancing",
        "_discard_input",
        "_read_paused",
    )
    transport: asyncio.Transport

    def __init__(self, app_state: dict[str, Any], **_: object) -> None:
        """Called by uvicorn at accept, so that a drain also waits for a TLS handshake."""
        self._gateway: Gateway = app_state["gateway"]
        self._connections: set[ClientConnection] = app_state["connections"]
        self.server = self._gateway.state
        self._timeouts = self._gateway.timeouts
        self._reading: IncomingRequest | None = None  # the request whose body is arriving
        self._tunnel: Callable[[bytes], None] | None = None  # takes all input after an upgrade
        self._in_head = False
        self._queue: list[IncomingRequest] = []
        self._reply: Reply | None = None
        self._deadline = time.monotonic() + self._timeouts.headers  # for the client's next bytes
        self._blocked_at = inf  # since when the client has not been reading
        self._advancing = False
        self._discard_input = False
        self._read_paused = False
        self._connections.add(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._parser = RequestParser(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.discard(self)
        self._parser.close()
        self._tunnel = None
        reply = self._reply
        self._reply = None
        for request in (*self._queue, self._reading, reply and reply.request):
            if request:
                self.release_body(request)
        self._queue.clear()
        if reply and (producer := reply.producer):
            reply.producer = None
            producer.cancel()

    def data_received(self, data: bytes) -> None:
        if self._discard_input:
            return
        if self._tunnel:
            self._tunnel(data)
            return
        try:
            self._parser.feed(data)
        except ApiError as error:
            self._refuse_the_rest(error)
        if self._queue:
            self._advance()

    def pause_writing(self) -> None:
        self._blocked_at = time.monotonic()
        self._backlog = self.transport.get_write_buffer_size()
        if self._reply and self._reply.producer:
            self._reply.producer.pause()

    def resume_writing(self) -> None:
        self._blocked_at = inf
        if self._reply is None:
            self._deadline = time.monotonic() + self._timeouts.keep_alive
            self._advance()
        elif self._reply.producer:
            self._reply.producer.resume()

    # As a `RequestListener`.

    def on_request_begin(self) -> None:
        self._in_head = True
        self._deadline = time.monotonic() + self._timeouts.headers

    def on_request_head(self, request: IncomingRequest) -> None:
        self._in_head = False
        self._reading = request
        self._deadline = time.monotonic() + self._timeouts.client
        waits = b"expect" in request.special_headers and not request.is_http_10
        if rejection := self._gateway.check_head(request):
            request.keep_alive &= not waits  # Close afterwards: the client may or may not send its body.
            self._reject(request, rejection)
        elif waits and not (self._reply or self._queue):
            del request.special_headers[b"expect"]
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_request_body(self, data: bytes) -> None:
        request = self._reading
        server = self.server
        if request and not request.rejection:
            request.parts.append(data)
            request.size += len(data)
            server.body_room -= len(data)
            self._deadline = time.monotonic() + self._timeouts.client
            if request.size > server.max_body_bytes or server.body_room < 0:
                self._reject(request, server.body_refusal(request.size))

    def on_request_end(self) -> None:
        request = self._reading
        self._reading = None
        if request and not request.rejection:
            self._queue.append(request)
        elif not self._reply:
            self._deadline = time.monotonic() + self._timeouts.keep_alive

    # For the reply, the gateway and the clock.

    def release_body(self, request: IncomingRequest) -> None:
        self.server.body_room += request.size
        request.size = 0

    def tunnel(self, connect: ConnectTunnel) -> None:
        self._tunnel = connect(self.transport)

    def on_reply_end(self, reply: Reply) -> None:
        reply.producer = None
        if reply is not self._reply:
            return
        self._reply = None
        self.release_body(reply.request)
        if not reply.request.keep_alive:
            self._close_after_reply()
            return
        reading = self._reading
        self._deadline = time.monotonic() + (self._timeouts.client if reading else self._timeouts.keep_alive)
        if self._queue:
            self._advance()
        elif reading and not reading.rejection and reading.special_headers.pop(b"expect", None):
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def reset(self) -> None:
        """Ends with a TCP reset, which even a reply with no framing cannot mistake for its end."""
        with contextlib.suppress(OSError, AttributeError):
            linger = struct.pack("ii", 1, 0)
            self.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        self.transport.abort()

    def tick(self, now: float) -> None:
        if self._blocked_at != inf:
            backlog = self.transport.get_write_buffer_size()
            if backlog < self._backlog:
                self._blocked_at = now
            self._backlog = backlog
            if now - self._blocked_at > self._timeouts.client:
                self.reset()
        elif self._reply is None and now > self._deadline:
            self._time_out()

    def close_if_idle(self) -> None:
        if not hasattr(self, "transport"):
            self._connections.discard(self)
        elif not (self._reply or self._reading or self._in_head or self._queue or self.transport.is_closing()):
            self._close()

    def _time_out(self) -> None:
        if not hasattr(self, "transport"):  # The TLS handshake failed or is too slow.
            self._connections.discard(self)
        elif self.transport.is_closing():
            self.transport.abort()
        elif not self._discard_input and (self._in_head or (self._reading and not self._reading.rejection)):
            self._refuse_the_rest(
                ApiError(408, f"The request's {'headers' if self._in_head else 'body'} came too slowly.")
            )
            self._advance()
        else:
            self._close()

    def _close(self) -> None:
        # Limit the wait for a TLS close_notify, because an idle client sends none.
        grace = self._timeouts.client if self.transport.get_write_buffer_size() else _TLS_CLOSE_SECONDS
        self._deadline = time.monotonic() + grace
        self.transport.close()

    def _reject(self, request: IncomingRequest, error: ApiError) -> None:
        """Answers at once, and discards the body as it comes: closing on it would reset the answer away."""
        request.rejection = error.with_traceback(None)  # Drop the traceback, which holds the body.
        request.parts.clear()
        self.release_body(request)
        self._queue.append(request)

    def _refuse_the_rest(self, error: ApiError) -> None:
        self._discard_input = True
        request = self._reading or IncomingRequest(b"", b"", b"", {})
        request.keep_alive = False
        if not request.rejection:
            self._reject(request, error)
        elif request not in self._queue:
            self._close_after_reply()

    def _advance(self) -> None:
        if self._advancing:
            return
        self._advancing = True
        try:
            while self._queue and self._reply is None and self._blocked_at == inf:
                self._reply = reply = Reply(self, self._queue.pop(0))
                self._gateway.serve(reply)
        except Exception:
            log.exception("a request could not be served")
            self.reset()
        finally:
            self._advancing = False
        if self._read_paused != (len(self._queue) >= _MAX_PIPELINED) and not self.transport.is_closing():
            self._read_paused = not self._read_paused
            (self.transport.pause_reading if self._read_paused else self.transport.resume_reading)()

    def _close_after_reply(self) -> None:
        more_is_coming = bool(self._discard_input or self._reading or self._in_head or self._queue)
        for request in self._queue:
            self.release_body(request)
        self._queue.clear()
        self._discard_input = True
        if self.transport.is_closing():
            return
        if self._tunnel:
            self.transport.resume_reading()
            # The client's frames may be on their way. With TLS, closing already waits for them.
            more_is_coming = self.transport.can_write_eof()
        if more_is_coming:
            self._deadline = time.monotonic() + _LINGER_SECONDS
            if self.transport.can_write_eof():
                self.transport.write_eof()
        else:
            self._close()
