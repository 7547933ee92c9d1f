"""The connections to one engine address."""

import asyncio
import time
from functools import partial

from frontends.http.writes import WriteBatch
from frontends.upstream.connection import UpstreamConnection
from ipc.addresses import Endpoint
from ipc.tls import client_context

# Engines close an idle connection after five seconds.
_IDLE_SECONDS = 3.5


class ConnectionPool:
    def __init__(self, endpoint: Endpoint, ca_file: str | None, writes: WriteBatch) -> None:
        self._new_connection = partial(UpstreamConnection, writes)
        self._endpoint = endpoint
        self._ca_file = ca_file
        self._idle: list[UpstreamConnection] = []  # oldest first
        self._open = 0

    @property
    def unused(self) -> bool:
        return not self._open

    def take(self) -> UpstreamConnection | None:
        while self._idle:
            connection = self._idle.pop()
            if not connection.transport.is_closing():
                return connection
        return None

    async def connect(self) -> UpstreamConnection:
        """Resolves the name anew each time, and tries each of its addresses."""
        endpoint = self._endpoint
        tls = client_context(self._ca_file) if endpoint.tls else None
        self._open += 1
        try:
            loop = asyncio.get_running_loop()
            _, connection = await loop.create_connection(self._new_connection, endpoint.host, endpoint.port, ssl=tls)
        finally:
            self._open -= 1
        if not connection.transport.is_closing():
            self._open += 1
            connection.on_idle = self._put
            connection.on_closed = self._forget
        return connection

    def expire(self, now: float) -> None:
        stale = [connection for connection in self._idle if now - connection.idle_since > _IDLE_SECONDS]
        del self._idle[: len(stale)]
        for connection in stale:
            connection.transport.close()

    def _put(self, connection: UpstreamConnection) -> None:
        connection.idle_since = time.monotonic()
        self._idle.append(connection)

    def _forget(self) -> None:
        self._open -= 1
