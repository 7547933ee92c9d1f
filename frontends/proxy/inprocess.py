"""The proxy for routes off the hot path: send a request through it, and read the reply with `await`."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from frontends.api.errors import ApiError
from frontends.http.headers import value_in
from frontends.http.messages import Producer
from frontends.memory.budget import Claim, unlimited_claim
from frontends.proxy.proxy import Proxy
from frontends.proxy.request import ProxyRequest

_HIGH_WATER_BYTES = 2**18


class InProcessReply:
    """A `Sink`. The chunks of an event stream are always whole events."""

    def __init__(self, claim: Claim | None = None) -> None:
        """`claim` covers the chunks that have not been read."""
        self._claim = claim or unlimited_claim()
        self.status = 0
        self.headers = b""
        self.length: int | None = None
        self.worker: str | None = None  # the id of the worker that answered
        self.producer: Producer | None = None
        self._chunks: deque[bytes] = deque()
        self._changed = asyncio.Event()
        self._ended = False
        self._aborted = False
        self._paused = False

    def header(self, name: bytes) -> bytes:
        return value_in(self.headers, name)

    async def read(self) -> bytes:
        return b"".join([chunk async for chunk in self])

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while self._chunks or not self._ended:
            if self._chunks:
                chunk = self._chunks.popleft()
                self._claim.shrink(len(chunk))
                yield chunk
            elif self._paused and self.producer:
                self._paused = False
                self.producer.resume()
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
        self._claim.resize(len(body))
        self.end()

    def start(self, status: int, headers: bytes, length: int | None) -> None:
        self.status = status
        self.headers = headers
        self.length = length
        self._changed.set()

    def write(self, data: bytes) -> None:
        if data:
            self._chunks.append(data)
            self._claim.resize(self._claim.size + len(data))
            self._changed.set()
            if self._claim.size > _HIGH_WATER_BYTES and not self._paused and self.producer:
                self._paused = True
                self.producer.pause()

    def end(self) -> None:
        self._ended = True
        self._changed.set()

    def abort(self) -> None:
        self._aborted = True
        self.end()


@asynccontextmanager
async def relay(proxy: Proxy, request: ProxyRequest) -> AsyncIterator[InProcessReply]:
    """Yields once the reply's status is known. Leaving the block cancels whatever still runs.

    A pinned request is sent as it is, and needs its `model` set.
    """
    claim = Claim(request.claim.budget)
    reply = InProcessReply(claim)
    reply.producer = exchange = proxy.open(request, reply)
    try:
        exchange.begin()
        while not reply.status:
            await reply.changed()
        reply.worker = exchange.worker.spec.id if exchange.worker else None
        yield reply
    finally:
        reply.producer = None  # Breaks the reference cycle, so that the request is freed at once.
        exchange.cancel()
        claim.release()
