"""The lifecycle for routes off the hot path: send a request through it, and read the reply with `await`."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from frontends.api.errors import ApiError
from frontends.http.headers import value_in
from frontends.proxy.exchange import Exchange
from frontends.proxy.ports import ProxyRequest

if TYPE_CHECKING:
    from frontends.process.wiring import Services

_HIGH_WATER_BYTES = 2**18


class InProcessReply:
    """A `Sink`. The chunks of an event stream are always whole events."""

    exchange: Exchange

    def __init__(self) -> None:
        self.status = 0
        self.headers = b""
        self.length: int | None = None
        self._chunks: deque[bytes] = deque()
        self._buffered = 0
        self._changed = asyncio.Event()
        self._ended = self._aborted = self._paused = False

    @property
    def worker(self) -> str | None:
        """The id of the worker that answered."""
        return self.exchange.worker_id

    def header(self, name: bytes) -> bytes:
        return value_in(self.headers, name)

    async def read(self) -> bytes:
        return b"".join([chunk async for chunk in self])

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while self._chunks or not self._ended:
            if self._chunks:
                chunk = self._chunks.popleft()
                self._buffered -= len(chunk)
                yield chunk
            elif self._paused:
                self._paused = False
                self.exchange.resume()
            else:
                await self.changed()
        if self._aborted:
            raise ApiError(502, "The worker's reply was cut short.", code="worker_failed")

    async def changed(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def reply(self, status: int, headers: bytes, body: bytes) -> None:
        self.start(status, headers, len(body))
        self._chunks.append(body)
        self.end()

    def start(self, status: int, headers: bytes, length: int | None) -> None:
        self.status, self.headers, self.length = status, headers, length
        self._changed.set()

    def write(self, data: bytes) -> None:
        if data:
            self._chunks.append(data)
            self._buffered += len(data)
            self._changed.set()
            if self._buffered > _HIGH_WATER_BYTES and not self._paused:
                self._paused = True
                self.exchange.pause()

    def end(self) -> None:
        self._ended = True
        self._changed.set()

    def abort(self) -> None:
        self._aborted = True
        self.end()


@asynccontextmanager
async def relay(services: "Services", call: ProxyRequest, route: str) -> AsyncIterator[InProcessReply]:
    """Yields once the reply's status is known; leaving the block cancels whatever still runs.

    `route` labels the request in metrics. A pinned call is sent as it is, and needs its `model` set.
    """
    reply = InProcessReply()
    exchange = reply.exchange = Exchange(services, call, route, reply)
    try:
        exchange.begin()
        while not reply.status:
            await reply.changed()
        yield reply
    finally:
        exchange.cancel()
