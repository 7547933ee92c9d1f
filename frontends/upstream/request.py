"""One request to one engine, on a pooled connection or a new one."""

import asyncio
import math
import os
import ssl
import time
from collections.abc import Callable

from frontends.http.json_body import Pieces
from frontends.proxy.request import Attempt, Failure, Fault, Receiver
from frontends.upstream.connection import UpstreamConnection
from frontends.upstream.pool import ConnectionPool
from ipc import shortage

# A pooled connection that closes this soon, with no reply, was already closing when the request was written.
_STALE_SECONDS = 2.0


class HttpRequest(Attempt):
    __slots__ = (
        "receiver",
        "_pool",
        "_head",
        "_body",
        "_rest",
        "_connect_seconds",
        "_non_idempotent",
        "_connection",
        "_connecting",
        "_pooled_at",
        "_paused",
    )
    offers_upgrade = False

    def __init__(
        self,
        pool: ConnectionPool,
        head: bytes,
        body: bytes,
        receiver: Receiver,
        connect_seconds: float,
        non_idempotent: bool = False,
        rest: Pieces | None = None,
    ) -> None:
        """`rest`: further pieces of the body."""
        self.receiver = receiver
        self._pool = pool
        self._head = head
        self._body = body
        self._rest = rest
        self._connect_seconds = connect_seconds
        self._non_idempotent = non_idempotent
        self._connecting: asyncio.Task[None] | None = None
        self._paused = False
        self._connection: UpstreamConnection | None = pool.take()
        if connection := self._connection:
            self._pooled_at = time.monotonic()
            connection.request(self, head, body, rest)
        else:
            self._reconnect(Fault.UNREACHABLE)

    def cancel(self) -> None:
        if self._connecting:
            self._connecting.cancel()
            self._connecting = None
        if self._connection:
            self._connection.abandon()
            self._connection = None

    def pause(self) -> None:
        self._paused = True
        if self._connection and not self._connection.transport.is_closing():
            self._connection.transport.pause_reading()

    def resume(self) -> None:
        self._paused = False
        if self._connection and not self._connection.transport.is_closing():
            self._connection.transport.resume_reading()

    def yield_turn(self) -> None:
        if self._connection and not self._connection.transport.is_closing():
            self._connection.transport.pause_reading()
            asyncio.get_running_loop().call_soon(self._read_on)

    def on_answered(self) -> None:
        self._head = self._body = b""
        self._rest = None

    def on_released(self) -> None:
        if self._paused:
            self.resume()
        self._connection = None

    def on_lost(self, problem: str, answered: bool, reset: bool) -> None:
        self._connection = None
        if not answered and self._pooled_at and (reset or time.monotonic() - self._pooled_at < _STALE_SECONDS):
            # If the engine then refuses the new connection, this very request may be what killed it.
            self._reconnect(Fault.BROKEN)
        else:
            self.receiver.on_failure(Failure(Fault.BROKEN, problem))

    def _read_on(self) -> None:
        if not self._paused:
            self.resume()

    def _reconnect(self, fault: Fault) -> None:
        self._pooled_at = 0.0
        self._connecting = asyncio.get_running_loop().create_task(self._connect(fault))

    async def _connect(self, fault: Fault) -> None:
        try:
            async with asyncio.timeout(self._connect_seconds):
                connection = await self._pool.connect()
        except OSError as error:
            self._connecting = None
            failure = Failure(fault, f"no connection could be made ({self._describe(error)})")
            if lack := shortage.behind_failed_connection(error):
                shortage.report(lack)
                failure = Failure(Fault.SHORTAGE, f"The frontend is out of {lack}")
            self.receiver.on_failure(failure)
            return
        self._connecting = None
        if connection.transport.is_closing():
            self.receiver.on_failure(Failure(fault, "it closed the connection at once"))
            return
        if self._non_idempotent and fault is Fault.BROKEN:
            # The engine lives, and may have read the request. The next attempt gets no other kept connection.
            connection.abandon()
            self._pool.expire(math.inf)
            self.receiver.on_failure(Failure(Fault.PATH_LOST, "a kept connection was closed"))
            return
        self._connection = connection
        connection.request(self, self._head, self._body, self._rest)
        if self._paused:
            self.pause()

    def _describe(self, error: OSError) -> str:
        if isinstance(error, TimeoutError):
            return f"no answer in {self._connect_seconds:g} s"
        if isinstance(error, ssl.SSLError) or (error.errno or 0) <= 0:
            return str(error)
        return os.strerror(error.errno or 0)


class UpgradeRequest(HttpRequest):
    """A request that the engine may answer with the status 101. Whatever it sends after that is the body."""

    __slots__ = ()
    offers_upgrade = True

    def connect_tunnel(self, client: asyncio.ReadTransport) -> Callable[[bytes], None]:
        assert self._connection
        self._connection.source = client
        return self._write

    def _write(self, data: bytes) -> None:
        if self._connection and not self._connection.transport.is_closing():
            self._connection.transport.write(data)
