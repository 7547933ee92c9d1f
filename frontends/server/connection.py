"""One client connection: its requests in order, its deadlines, and a close that loses nothing.

Fleet never closes a connection that the client believes usable, except at its keep-alive timeout: a draining
frontend marks its next reply `connection: close` instead, as the client's next request may be on its way.
"""

import asyncio
import contextlib
import io
import logging
import socket
import struct
import time
from collections.abc import Callable
from math import inf
from typing import Any, cast

from frontends.api.errors import ApiError
from frontends.http.messages import FULL_READ_BYTES, ConnectTunnel
from frontends.memory.budget import Claim
from frontends.server.gateway import Gateway
from frontends.server.parser import RequestParser
from frontends.server.reply import Reply
from frontends.server.request import IncomingRequest, RequestHead

# Reading never pauses for pipelined requests, because a hang-up behind them would go unseen.
_MAX_PIPELINED = 1024
_BYTES_ACKED = struct.Struct("120xQ")  # in Linux's `struct tcp_info`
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
        "_body",
        "_head_claim",
        "_unsent_claim",
        "_queue",
        "_reply",
        "_deadline",
        "_blocked_at",
        "_bytes_acked",
        "_advancing",
        "_discard_input",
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
        self._body: io.BytesIO | None = None  # of that request, unless it comes in one read
        self._head_claim: Claim | None = None  # set while a head is arriving in several reads
        self._unsent_claim: Claim | None = None  # set while the client is not reading
        self._bytes_acked = 0
        self._queue: list[IncomingRequest] = []
        self._reply: Reply | None = None
        self._deadline = time.monotonic() + self._timeouts.headers  # for the client's next bytes
        self._blocked_at = inf  # since when the client has not been reading
        self._advancing = False
        self._discard_input = False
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
                request.claim.release()
        for claim in (self._head_claim, self._unsent_claim):
            if claim:
                claim.release()
        self._queue.clear()
        self._body = None
        if reply and (producer := reply.producer):
            reply.producer = None
            producer.cancel()

    def data_received(self, data: bytes) -> None:
        if self._tunnel and not self._discard_input:
            self._tunnel(data)
            return
        if len(data) > FULL_READ_BYTES:
            self._yield_turn()
        if self._discard_input:
            return
        try:
            self._parser.feed(data)
            if self._parser.in_head:
                self._wait_for_head(len(data))
            elif self._reading and not self._reading.rejection:
                self._deadline = time.monotonic() + self._timeouts.client
        except ApiError as error:
            self._refuse_the_rest(error)
        if self._queue:
            self._advance()

    def pause_writing(self) -> None:
        self._blocked_at = time.monotonic()
        self._unsent_claim = self._unsent_claim or Claim(self.server.budget)
        self._count_unsent()
        asyncio.get_running_loop().call_soon(self._count_unsent)  # More may be written in this turn.
        if self._reply and self._reply.producer:
            self._reply.producer.pause()

    def resume_writing(self) -> None:
        self._blocked_at = inf
        if self._unsent_claim:
            self._unsent_claim.resize(0)
        if self._reply is None:
            self._deadline = time.monotonic() + self._timeouts.keep_alive
            self._advance()
        elif self._reply.producer:
            self._reply.producer.resume()

    # As a `RequestListener`.

    def on_request_head(self, head: RequestHead, length: int) -> None:
        if self._head_claim:
            self._head_claim.release()
            self._head_claim = None
        budget = self.server.budget
        self._reading = request = IncomingRequest(head, Claim(budget), head.keep_alive, head.expects_continue)
        if self._queue and (len(self._queue) >= _MAX_PIPELINED or budget.room < 0):
            raise ApiError(503, "Too many requests are pipelined.", code="overloaded", retry_after=1)
        try:
            self._gateway.admit(request, length)
        except ApiError as error:
            request.keep_alive &= not head.expects_continue  # The client may or may not send its body.
            self._reject(request, error)
            return
        if head.expects_continue and not (self._reply or self._queue):
            self._ask_for_body(request)

    def on_request_body(self, data: bytes) -> None:
        request = self._reading
        if request and not request.rejection:
            if self._body is None:
                self._body = io.BytesIO()
                self.server.budget.arriving.add(self._body)
            body = self._body
            if self._admit(request, body.tell() + len(data), len(data)):
                body.write(data)

    def on_request_end(self, data: bytes) -> None:
        request = self._reading
        assert request
        if self._body and not request.rejection:
            self.on_request_body(data)
            data = self._body.getvalue() if self._body else b""  # This hands the buffer over, and copies nothing.
            self._body = None
        elif data and not request.rejection:
            self._admit(request, len(data), len(data))
        self._reading = None
        if not request.rejection:
            request.body = data
            self._queue.append(request)
        elif not self._reply:
            self._deadline = time.monotonic() + self._timeouts.keep_alive

    # For the reply, the gateway and the clock.

    def tunnel(self, connect: ConnectTunnel) -> None:
        self._tunnel = connect(self.transport)

    def on_reply_end(self, reply: Reply) -> None:
        reply.producer = None
        if reply is not self._reply:
            return
        self._reply = None
        reply.request.claim.release()
        if not reply.request.keep_alive:
            self._close_after_reply()
            return
        reading = self._reading
        self._deadline = time.monotonic() + (self._timeouts.client if reading else self._timeouts.keep_alive)
        if self._queue:
            self._advance()
        elif reading and reading.awaits_continue and not reading.rejection:
            self._ask_for_body(reading)

    def reset(self) -> None:
        """Ends with a TCP reset, which even a reply with no framing cannot mistake for its end."""
        self.server.writes.flush()
        with contextlib.suppress(OSError, AttributeError):
            linger = struct.pack("ii", 1, 0)
            self.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        self.transport.abort()

    def tick(self, now: float) -> None:
        if self._blocked_at != inf:
            self._watch_reader(now)
        elif self._reply is None and now > self._deadline:
            self._time_out()

    def close_if_idle(self) -> None:
        if not hasattr(self, "transport"):
            self._connections.discard(self)
        elif not (self._reply or self._reading or self._parser.in_head or self._queue or self.transport.is_closing()):
            self._close()

    def _admit(self, request: IncomingRequest, body_bytes: int, more: int) -> bool:
        """Claims more memory for a request whose body has come to that size, or else rejects the request."""
        try:
            if body_bytes > self.server.max_body_bytes:
                raise self.server.body_refusal(body_bytes)
            request.claim.require(more)
        except ApiError as error:
            self._reject(request, error)
            return False
        return True

    def _ask_for_body(self, request: IncomingRequest) -> None:
        request.awaits_continue = False
        self.server.writes.write(self.transport, b"HTTP/1.1 100 Continue\r\n\r\n")

    def _wait_for_head(self, read_bytes: int) -> None:
        if self._head_claim is None:
            self._head_claim = Claim(self.server.budget)
            self._deadline = time.monotonic() + self._timeouts.headers
        self._head_claim.require(read_bytes)

    def _count_unsent(self) -> None:
        if self._unsent_claim and self._blocked_at != inf and not self.transport.is_closing():
            self._unsent_claim.resize(self.transport.get_write_buffer_size())

    def _yield_turn(self) -> None:
        if not self.transport.is_closing():
            self.transport.pause_reading()
            asyncio.get_running_loop().call_soon(self._read_on)

    def _read_on(self) -> None:
        if not self.transport.is_closing():
            self.transport.resume_reading()

    def _watch_reader(self, now: float) -> None:
        """Resets a client that has stopped reading: after its timeout, or at once if its reply cannot be afforded."""
        assert self._unsent_claim
        self._unsent_claim.resize(max(self._unsent_claim.size, self.transport.get_write_buffer_size()))
        budget = self.server.budget
        if self._has_read_on():
            self._blocked_at = now
        elif now - self._blocked_at > self._timeouts.client or budget.held > budget.ceiling:
            self._unsent_claim.resize(0)
            self.reset()

    def _has_read_on(self) -> bool:
        """Asks the kernel, since the transport's own buffer does not move until megabytes of the kernel's have."""
        before = self._bytes_acked
        with contextlib.suppress(OSError, AttributeError):
            client = self.transport.get_extra_info("socket")
            info = client.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED.size)
            (self._bytes_acked,) = _BYTES_ACKED.unpack(info)
        return self._bytes_acked > before

    def _time_out(self) -> None:
        if not hasattr(self, "transport"):  # The TLS handshake failed or is too slow.
            self._connections.discard(self)
        elif self.transport.is_closing():
            if self.transport.get_write_buffer_size() and self._has_read_on():
                self._deadline = time.monotonic() + self._timeouts.client
            else:
                self.transport.abort()
        elif not self._discard_input and (self._parser.in_head or (self._reading and not self._reading.rejection)):
            late_part = "headers" if self._parser.in_head else "body"
            self._refuse_the_rest(ApiError(408, f"The request's {late_part} came too slowly."))
            self._advance()
        else:
            self._close()

    def _close(self) -> None:
        self.server.writes.flush()
        # Limit the wait for a TLS close_notify, because an idle client sends none.
        grace = self._timeouts.client if self.transport.get_write_buffer_size() else _TLS_CLOSE_SECONDS
        self._deadline = time.monotonic() + grace
        self.transport.close()

    def _reject(self, request: IncomingRequest, error: ApiError) -> None:
        """Answers at once, and discards the body as it comes: closing on it would reset the answer away."""
        error.__context__ = None  # Drop the tracebacks, which hold the body and this connection.
        request.rejection = error.with_traceback(None)
        request.claim.drop_arriving(request.claim.size - request.head.size)
        self._body = None
        self._queue.append(request)

    def _refuse_the_rest(self, error: ApiError) -> None:
        self._discard_input = True
        request = self._reading or IncomingRequest(RequestHead(), Claim(self.server.budget), False)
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

    def _close_after_reply(self) -> None:
        more_is_coming = bool(self._discard_input or self._reading or self._parser.in_head or self._queue)
        for request in self._queue:
            request.claim.release()
        self._queue.clear()
        self._discard_input = True
        self.server.writes.flush()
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
