"""What a transport provides: a trusted connection, and a way for bytes to reach a slot.

KvIdentity, ordering, back-pressure, deadlines and the wait for a page's write all live above it, in `protocol`.
"""

import socket
from typing import Protocol

from fleet.generator.engine import KvBytes, Page
from fleet.generator.kv.connection import KvConnection
from fleet.generator.kv.messages import PeerFailed

_HANDSHAKE_SECONDS = 10


class SlotWriter(Protocol):
    """Prefill's view of one transfer's slots."""

    def write(self, slot: int, data: KvBytes, announcement: bytes) -> None:
        """Fills the slot and sends `announcement`. A peer that has read the announcement can `read` the slot."""

    def close(self) -> None: ...


class SlotReader(Protocol):
    """Decode's view of one transfer's slots. A `read` goes with the `write` of the same slot and size."""

    def read(self, slot: int, size: int) -> Page:
        """A copy of the slot's page."""

    def close(self) -> None: ...


class KvTransport(Protocol):
    """A way to move pages. Prefill listens and writes; decode dials and reads."""

    def listen(self) -> socket.socket: ...

    def dial(self, timeout: float) -> socket.socket: ...

    def authenticate(self, connection: KvConnection, dialled: bool) -> None: ...

    def open_reader(self, connection: KvConnection, slots: int, slot_bytes: int) -> SlotReader: ...

    def open_writer(self, connection: KvConnection, slots: int, slot_bytes: int) -> SlotWriter: ...


def connect(transport: KvTransport, timeout: float) -> KvConnection:
    """Dials prefill, and authenticates it."""
    try:
        sock = transport.dial(timeout)
    except OSError as error:
        raise PeerFailed(f"it cannot be reached: {error.strerror or error}") from None
    return _authenticated(transport, KvConnection(sock, timeout), dialled=True)


def accept(transport: KvTransport, sock: socket.socket, timeout: float) -> KvConnection:
    """Authenticates whoever has dialled. A stranger gets less time than a peer, as it takes up a connection."""
    connection = KvConnection(sock, timeout)
    sock.settimeout(min(timeout, _HANDSHAKE_SECONDS))
    _authenticated(transport, connection, dialled=False)
    sock.settimeout(timeout)
    return connection


def _authenticated(transport: KvTransport, connection: KvConnection, dialled: bool) -> KvConnection:
    try:
        transport.authenticate(connection, dialled)
    except BaseException:
        connection.close()
        raise
    return connection
