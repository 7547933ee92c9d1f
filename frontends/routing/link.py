"""The frontend's end of the coordinator link: it stays connected, and batches each turn's messages."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Protocol, cast

from ipc.link import ToCoordinator, ToFrontend, upgrade_request
from ipc.wire import FrameReader, WireError, frame

_RECONNECT_SECONDS = 0.1
_MAX_HEAD_BYTES = 8192

Dial = Callable[[Callable[[], asyncio.Protocol]], Awaitable[object]]
log = logging.getLogger(__name__)


class LinkListener(Protocol):
    def on_link_up(self) -> None: ...

    def on_link_down(self) -> None: ...

    def on_messages(self, messages: list[ToFrontend]) -> None: ...


class CoordinatorLink:
    def __init__(self, listener: LinkListener, dial: Dial) -> None:
        self._listener = listener
        self._dial = dial
        self._loop = asyncio.get_running_loop()
        self._connection: _Connection | None = None
        self._outbox: list[ToCoordinator] = []
        self._task = self._loop.create_task(self._stay_connected())

    def send(self, message: ToCoordinator) -> None:
        if not self._outbox:
            self._loop.call_soon(self._flush)
        self._outbox.append(message)

    def close(self) -> None:
        self._task.cancel()
        self._flush()
        if self._connection:
            self._connection.transport.close()

    def _flush(self) -> None:
        if self._outbox and self._connection and not self._connection.transport.is_closing():
            self._connection.transport.write(frame(self._outbox))
        self._outbox.clear()

    async def _stay_connected(self) -> None:
        while True:
            connection = _Connection(self._listener)
            try:
                await self._dial(lambda: connection)  # noqa: B023
            except OSError as error:
                log.debug("the coordinator cannot be reached: %s", error)
            else:
                self._connection = connection
                await connection.closed.wait()
                self._connection = None
                self._outbox.clear()
                self._listener.on_link_down()
            await asyncio.sleep(_RECONNECT_SECONDS)


class _Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, listener: LinkListener) -> None:
        self.closed = asyncio.Event()
        self._listener = listener
        self._head: bytes | None = b""
        self._reader = FrameReader[list[ToFrontend]](list[ToFrontend])

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.write(upgrade_request())

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()

    def data_received(self, data: bytes) -> None:
        try:
            if self._head is not None:
                data = self._after_head(self._head + data)
            for messages in self._reader.feed(data):
                self._listener.on_messages(messages)
        except WireError as error:
            log.error("the coordinator link failed: %s", error)
            self.transport.abort()

    def _after_head(self, received: bytes) -> bytes:
        head, found, rest = received.partition(b"\r\n\r\n")
        if not found and len(received) < _MAX_HEAD_BYTES:
            self._head = received
            return b""
        if not head.startswith(b"HTTP/1.1 101"):
            raise WireError(f"it answered {head.splitlines()[0][:100]!r}")
        self._head = None
        self._listener.on_link_up()
        return rest
