"""One end of a connection that carries frames (`ipc.wire`) between two of Fleet's processes."""

import asyncio
from abc import ABC, abstractmethod
from typing import Any, Generic, TypeVar, cast

from ipc.wire import FrameReader, WireError, frame

# A peer that leaves this much unread is stuck.
MAX_UNSENT_BYTES = 64 * 2**20

Incoming = TypeVar("Incoming")
Outgoing = TypeVar("Outgoing")


class FramedProtocol(asyncio.Protocol, ABC, Generic[Incoming, Outgoing]):
    """Decodes incoming frames, and sends the messages of one event-loop turn as one frame, a list.

    `Incoming` is the type of a whole frame, and `Outgoing` the type of one message in the outbox.
    """

    def __init__(self, frame_type: Any) -> None:
        self.transport: asyncio.Transport | None = None
        # A subclass may append to the outbox directly, if it calls `flush` in the same turn.
        self.outbox: list[Outgoing] = []
        self._reader = FrameReader[Incoming](frame_type)
        self._call_soon = asyncio.get_running_loop().call_soon

    @abstractmethod
    def frame_received(self, content: Incoming) -> None: ...

    @abstractmethod
    def peer_failed(self, reason: str) -> None:
        """The peer sent a bad frame or has stopped reading. The connection is already being aborted."""

    def send(self, message: Outgoing) -> None:
        """Queues a message for the end of this turn. The message is dropped if the connection is not open by then."""
        if not self.outbox:
            self._call_soon(self.flush)
        self.outbox.append(message)

    def flush(self) -> None:
        if self.outbox:
            if self.transport and not self.transport.is_closing():
                self.transport.write(frame(self.outbox))
            self.outbox.clear()

    def write(self, data: bytes) -> None:
        """Sends bytes that are already encoded, after all queued messages."""
        self.flush()
        if self.transport and not self.transport.is_closing():
            self.transport.write(data)

    def close(self) -> None:
        """Closes the connection once all queued messages are sent."""
        self.flush()
        if self.transport:
            self.transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(MAX_UNSENT_BYTES)

    def data_received(self, data: bytes) -> None:
        try:
            frames = self._reader.feed(data)
        except WireError as error:
            self.abort(f"it sent a bad frame: {error}")
            return
        for content in frames:
            self.frame_received(content)

    def pause_writing(self) -> None:
        # Deferred, because a transport calls this from inside `write`, in the middle of the sender's work.
        self._call_soon(self.abort, "it does not read what it is sent")

    def abort(self, reason: str) -> None:
        """Drops the connection, with all unsent data, because of a fault of the peer."""
        if self.transport:
            self.transport.abort()
        self.peer_failed(reason)
