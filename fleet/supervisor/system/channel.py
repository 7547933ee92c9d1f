"""The supervisor's end of a framed socket. It never blocks, whatever the peer does."""

import asyncio
import logging
import socket
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from msgspec import Struct

from ipc.wire import FrameReader, WireError, frame

T = TypeVar("T")
_MAX_UNSENT_BYTES = 32 * 2**20

log = logging.getLogger(__name__)


class ChannelState(Struct):
    descriptor: int
    received: bytes  # the start of a frame
    unsent: bytes


class Channel(Generic[T]):
    """One frame per message. Unlike an asyncio transport, it opens at once and can be read to its end on demand."""

    def __init__(self, connection: socket.socket, incoming: Any, on_message: Callable[[T], None]) -> None:
        self.closed = False
        self._socket = connection
        self._on_message = on_message
        self._reader = FrameReader[T](incoming, _MAX_UNSENT_BYTES)
        self._unsent = bytearray()
        self._loop = asyncio.get_running_loop()
        connection.setblocking(False)
        self._loop.add_reader(connection, self._read)

    @classmethod
    def restore(cls, state: ChannelState, incoming: Any, on_message: Callable[[T], None]) -> "Channel[T]":
        channel = cls(socket.socket(fileno=state.descriptor), incoming, on_message)
        channel._reader.feed(state.received)
        channel._unsent += state.unsent
        if state.unsent:
            channel._loop.add_writer(channel._socket, channel._write)
        return channel

    def snapshot(self) -> ChannelState:
        return ChannelState(self._socket.fileno(), self._reader.partial, bytes(self._unsent))

    def send(self, message: object) -> None:
        if not self.closed:
            self._unsent += frame(message)
            self._write()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._loop.remove_reader(self._socket)
            self._loop.remove_writer(self._socket)
            self._socket.close()

    def finish(self) -> None:
        """Delivers what a peer that has exited sent last, and closes."""
        while not self.closed and self._read():
            pass
        self.close()

    def _read(self) -> bool:
        try:
            data = self._socket.recv(2**18)
            messages = self._reader.feed(data)
        except BlockingIOError:
            return False
        except ConnectionError:
            data = b""
        except WireError as error:
            log.error("closing a channel that carried an unknown message: %s", error)
            data = b""
        if not data:
            self.close()
            return False
        for message in messages:
            self._on_message(message)
        return True

    def _write(self) -> None:
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self._unsent.clear()
        if len(self._unsent) > _MAX_UNSENT_BYTES:
            self.close()
        elif self._unsent:
            self._loop.add_writer(self._socket, self._write)
        else:
            self._loop.remove_writer(self._socket)
