"""One TLS connection between two nodes. It beats, and gives up on a peer that has stopped doing so."""

import asyncio
import ssl
from collections.abc import Callable
from typing import cast

from coordinator.cluster.http import describe
from coordinator.cluster.nodes.messages import Message, NodeHeartbeat, Rejected, Welcome
from ipc.addresses import Endpoint
from ipc.wire import FrameReader, WireError, frame

BEAT_SECONDS = 0.25
# Counted in our own beats rather than by the clock, so that a node that was itself held up blames nobody.
_MISSED_BEATS = 8
_DIAL_SECONDS = 1.5
_ANSWER_SECONDS = 5
_MAX_UNSENT_BYTES = 64 * 2**20


class JoinError(Exception):
    def __init__(self, reason: str, permanent: bool = False, id_taken: bool = False) -> None:
        super().__init__(reason)
        self.permanent, self.id_taken = permanent, id_taken


class NodeChannel(asyncio.Protocol):
    def __init__(self, on_connect: Callable[["NodeChannel"], None] | None = None) -> None:
        self._on_connect = on_connect
        self._loop = asyncio.get_running_loop()
        self._reader = FrameReader[list[Message]](list[Message])
        self._inbox: list[Message] = []
        self._outbox: list[Message] = []
        self._on_message: Callable[[Message], None] | None = None
        self._on_close: Callable[[], None] | None = None
        self._news = asyncio.Event()
        self._missed = 0
        self._transport: asyncio.Transport | None = None
        self.peer_address = ""  # its IP address
        self.closed = ""  # why

    async def first(self) -> Message:
        """The message that opens a conversation. Later ones wait for `attach`."""
        async with asyncio.timeout(_ANSWER_SECONDS):
            await self._news.wait()
        if not self._inbox:
            raise ConnectionError(self.closed)
        return self._inbox.pop(0)

    def attach(self, on_message: Callable[[Message], None], on_close: Callable[[], None]) -> None:
        self._on_message, self._on_close = on_message, on_close
        if self.closed:
            on_close()
        self._deliver()

    def send(self, message: Message) -> None:
        if not self._outbox:
            self._loop.call_soon(self._flush)
        self._outbox.append(message)

    def close(self, reason: str = "it was closed", *, politely: bool = False) -> None:
        """`on_close` is called at once. Only a polite close still sends what is waiting."""
        if self.closed:
            return
        if self._transport:
            self._timer.cancel()
            if politely:
                self._flush()
                self._transport.close()
            else:
                self._transport.abort()
        self.closed = reason
        self._news.set()
        if self._on_close:
            self._on_close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(_MAX_UNSENT_BYTES)
        self._timer = self._loop.call_later(BEAT_SECONDS, self._beat)
        self.peer_address = (transport.get_extra_info("peername") or ("",))[0]
        if self._on_connect:
            self._on_connect(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.close("its connection was closed")

    def pause_writing(self) -> None:
        self._loop.call_soon(self.close, "it does not read what it is sent")

    def data_received(self, data: bytes) -> None:
        self._missed = 0
        try:
            self._inbox += (m for batch in self._reader.feed(data) for m in batch if type(m) is not NodeHeartbeat)
        except WireError as error:
            self.close(f"it sent a bad frame: {error}")
        if self._inbox:
            self._news.set()
            self._deliver()

    def _deliver(self) -> None:
        if self._on_message:
            inbox, self._inbox = self._inbox, []
            for message in inbox:
                if not self.closed:
                    self._on_message(message)

    def _flush(self) -> None:
        if self._outbox and self._transport and not self._transport.is_closing():
            self._transport.write(frame(self._outbox))
        self._outbox.clear()

    def _beat(self) -> None:
        self._timer = self._loop.call_later(BEAT_SECONDS, self._beat)
        self._missed += 1
        if self._missed > _MISSED_BEATS:
            self.close("it has gone silent")
        else:
            self.send(NodeHeartbeat())


async def call(url: str, tls: ssl.SSLContext, greeting: Message) -> tuple[NodeChannel, Welcome]:
    """Raises `JoinError`."""
    endpoint, channel = Endpoint.of(url), NodeChannel()
    try:
        async with asyncio.timeout(_DIAL_SECONDS):
            await asyncio.get_running_loop().create_connection(lambda: channel, endpoint.host, endpoint.port, ssl=tls)
        channel.send(greeting)
        if isinstance(answer := await channel.first(), Welcome):
            return channel, answer
        turned = answer if isinstance(answer, Rejected) else Rejected("it did not answer as a coordinator does")
        raise JoinError(turned.reason, turned.permanent, turned.id_taken)
    except BaseException as error:
        channel.close()
        if isinstance(error, ssl.SSLCertVerificationError):
            raise JoinError("it has another cluster secret or name", permanent=True) from None
        if isinstance(error, ssl.SSLError) and error.reason == "WRONG_VERSION_NUMBER":
            raise JoinError("that is not its `cluster.port`", permanent=True) from None
        if isinstance(error, OSError):
            raise JoinError(describe(error)) from None
        raise
