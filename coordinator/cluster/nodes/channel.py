"""One TLS connection between two nodes. Both ends send heartbeats, and drop a peer that has stopped doing so."""

import asyncio
import ssl
from collections.abc import Callable

from coordinator.cluster.nodes.messages import Message, NodeHeartbeat, Rejected, Welcome
from coordinator.net.client import describe
from ipc.addresses import Endpoint
from ipc.framed import FramedProtocol

HEARTBEAT_SECONDS = 0.25
# Silence is counted in our own heartbeats and not by the clock, so that a node that was itself stalled drops nobody.
_MAX_MISSED_HEARTBEATS = 8
_DIAL_SECONDS = 1.5
_GREETING_SECONDS = 5


class JoinError(Exception):
    """Another node could not be reached, or rejected this one. `permanent`: asking again will not help."""

    def __init__(self, reason: str, permanent: bool = False, id_taken: bool = False) -> None:
        super().__init__(reason)
        self.permanent = permanent
        self.id_taken = id_taken


class NodeChannel(FramedProtocol[list[Message], Message]):
    """Holds incoming messages back until `attach`, so that a greeting can be answered first."""

    def __init__(self, on_connect: Callable[["NodeChannel"], None] | None = None) -> None:
        super().__init__(list[Message])
        self._on_connect = on_connect
        self._inbox: list[Message] = []
        self._on_message: Callable[[Message], None] | None = None
        self._on_close: Callable[[], None] | None = None
        self._readable = asyncio.Event()
        self._missed_heartbeats = 0
        self.peer_address = ""
        self.close_reason = ""  # empty while it is open

    async def first_message(self) -> Message:
        """Raises `OSError` if none comes in time."""
        async with asyncio.timeout(_GREETING_SECONDS):
            await self._readable.wait()
        if not self._inbox:
            raise ConnectionError(self.close_reason)
        return self._inbox.pop(0)

    def attach(self, on_message: Callable[[Message], None], on_close: Callable[[], None]) -> None:
        self._on_message = on_message
        self._on_close = on_close
        if self.close_reason:
            on_close()
        self._deliver()

    def disconnect(self, reason: str = "it was closed", *, flush: bool = False) -> None:
        """Calls `on_close` at once. Queued messages are dropped unless `flush` is set."""
        if self.close_reason:
            return
        if self.transport:
            self._timer.cancel()
            if flush:
                self.close()
            else:
                self.transport.abort()
        self.close_reason = reason
        self._readable.set()
        if self._on_close:
            self._on_close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._timer = asyncio.get_running_loop().call_later(HEARTBEAT_SECONDS, self._send_heartbeat)
        self.peer_address = (transport.get_extra_info("peername") or ("",))[0]
        if self._on_connect:
            self._on_connect(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.disconnect("its connection was closed")

    def peer_failed(self, reason: str) -> None:
        self.disconnect(reason)

    def data_received(self, data: bytes) -> None:
        self._missed_heartbeats = 0
        super().data_received(data)

    def frame_received(self, content: list[Message]) -> None:
        self._inbox += (message for message in content if type(message) is not NodeHeartbeat)
        if self._inbox:
            self._readable.set()
            self._deliver()

    def _deliver(self) -> None:
        if self._on_message:
            inbox = self._inbox
            self._inbox = []
            for message in inbox:
                if not self.close_reason:
                    self._on_message(message)

    def _send_heartbeat(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(HEARTBEAT_SECONDS, self._send_heartbeat)
        self._missed_heartbeats += 1
        if self._missed_heartbeats > _MAX_MISSED_HEARTBEATS:
            self.disconnect("it has gone silent")
        else:
            self.send(NodeHeartbeat())


async def dial(url: str, tls: ssl.SSLContext, greeting: Message) -> tuple[NodeChannel, Welcome]:
    """Raises `JoinError`."""
    endpoint = Endpoint.of(url)
    channel = NodeChannel()
    try:
        async with asyncio.timeout(_DIAL_SECONDS):
            await asyncio.get_running_loop().create_connection(lambda: channel, endpoint.host, endpoint.port, ssl=tls)
        channel.send(greeting)
        answer = await channel.first_message()
        if isinstance(answer, Welcome):
            return channel, answer
        if isinstance(answer, Rejected):
            raise JoinError(answer.reason, answer.permanent, answer.id_taken)
        raise JoinError("it did not answer as a coordinator does")
    except BaseException as error:
        channel.disconnect()
        if isinstance(error, ssl.SSLCertVerificationError):
            raise JoinError("it has another cluster secret or name", permanent=True) from None
        if isinstance(error, ssl.SSLError) and error.reason == "WRONG_VERSION_NUMBER":
            raise JoinError("that is not its `cluster.port`", permanent=True) from None
        if isinstance(error, OSError):
            raise JoinError(describe(error)) from None
        raise
