"""A transfer's socket. Every wait on it has a deadline, and another thread can break it off."""

import select
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import msgspec

from fleet.generator.kv.messages import KeepAlive, Message, PeerFailed, PullRefused
from ipc.wire import frame

M = TypeVar("M")
_MAX_MESSAGE_BYTES = 2**16
_decode = msgspec.msgpack.Decoder(Message).decode


class KvConnection:
    """Framed messages and raw bytes on one socket. A failure of the socket raises `PeerFailed`."""

    def __init__(self, sock: socket.socket, timeout: float) -> None:
        self.socket = sock
        self.timeout = timeout
        sock.settimeout(timeout)
        self._lock = threading.Lock()  # Stops `abort` from using a descriptor that was closed and reused.

    @contextmanager
    def raising_peer_failed(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise PeerFailed(f"it was silent for {self.socket.gettimeout():g} s") from None
        except OSError as error:
            raise PeerFailed(f"the connection broke: {error.strerror}") from None

    def send(self, message: Message) -> None:
        self.send_bytes(frame(message))

    def send_bytes(self, data: bytes | memoryview) -> None:
        with self.raising_peer_failed():
            self.socket.sendall(data)

    def receive(self, expected: type[M]) -> M:
        """Reads one message, skipping keep-alives. It never reads ahead, as a page's bytes may follow."""
        while True:
            size = int.from_bytes(self.receive_bytes(4), "big")
            if size > _MAX_MESSAGE_BYTES:
                raise PeerFailed(f"it sent a message of {size} bytes")
            try:
                message = _decode(self.receive_bytes(size))
            except msgspec.DecodeError as error:
                raise PeerFailed(f"it sent a malformed message: {error}") from None
            if isinstance(message, expected):
                return message
            if isinstance(message, PullRefused):
                raise PeerFailed(f"it refused: {message.reason}")
            if not isinstance(message, KeepAlive):
                raise PeerFailed(f"it sent {type(message).__name__} in place of {expected.__name__}")

    def receive_bytes(self, size: int) -> bytes:
        data = bytearray(size)
        self.receive_into(memoryview(data))
        return bytes(data)

    def receive_into(self, buffer: memoryview) -> None:
        with self.raising_peer_failed():
            while buffer:
                if not (count := self.socket.recv_into(buffer)):
                    raise PeerFailed("it closed the connection")
                buffer = buffer[count:]

    def readable(self, wait: bool = False) -> bool:
        return self._poll(select.POLLIN, wait)

    def hung_up(self, wait: bool = False) -> bool:
        """Whether the peer has closed the connection, or this side has aborted it."""
        return self._poll(select.POLLRDHUP, wait)

    def abort(self) -> None:
        with self._lock, suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._lock:
            self.socket.close()

    def _poll(self, event: int, wait: bool) -> bool:
        """Wait only on a socket with TCP keep-alive, which is then the deadline."""
        poller = select.poll()
        poller.register(self.socket, event)
        return bool(poller.poll(None if wait else 0))
