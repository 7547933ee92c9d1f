"""KV over TCP. Each side proves that it knows the shared secret; the pages themselves are not encrypted."""

import hmac
import secrets
import socket

import numpy as np

from fleet.generator.engine import KvBytes, Page
from fleet.generator.kv.connection import KvConnection
from fleet.generator.kv.messages import PeerFailed
from fleet.generator.kv.transport import SlotReader, SlotWriter

_NONCE_BYTES = 32


class TcpTransport:
    """The `tcp` transport."""

    def __init__(self, host: str, port: int, secret: str) -> None:
        self._address = (host.strip("[]"), port)
        self._secret = secret

    def at_port(self, port: int) -> "TcpTransport":
        return TcpTransport(self._address[0], port, self._secret)

    def listen(self) -> socket.socket:
        family = socket.AF_INET6 if ":" in self._address[0] else socket.AF_INET
        return socket.create_server(self._address, family=family, backlog=socket.SOMAXCONN)

    def dial(self, timeout: float) -> socket.socket:
        return socket.create_connection(self._address, timeout)

    def authenticate(self, connection: KvConnection, dialled: bool) -> None:
        with connection.raising_peer_failed():
            connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        ours = secrets.token_bytes(_NONCE_BYTES)
        connection.send_bytes(ours)
        theirs = connection.receive_bytes(_NONCE_BYTES)
        nonces = ours + theirs if dialled else theirs + ours
        # Each proof names its side, so that neither can be played back as the other.
        key = self._secret.encode()
        decode, prefill = (hmac.digest(key, side + nonces, "sha256") for side in (b"decode", b"prefill"))
        if dialled:
            connection.send_bytes(decode)
        accepted = hmac.compare_digest(connection.receive_bytes(len(decode)), prefill if dialled else decode)
        if not dialled:
            # Send zeros to a peer whose proof was wrong. With the real proof, it could guess the secret offline.
            connection.send_bytes(prefill if accepted else bytes(len(prefill)))
        if not accepted:
            raise PeerFailed("it has a different kv_transfer.secret")

    def open_reader(self, connection: KvConnection, slots: int, slot_bytes: int) -> SlotReader:
        return _StreamSlots(connection)

    def open_writer(self, connection: KvConnection, slots: int, slot_bytes: int) -> SlotWriter:
        return _StreamSlots(connection)


class _StreamSlots:
    """The slots are places in the byte stream: a page follows its announcement."""

    def __init__(self, connection: KvConnection) -> None:
        self._connection = connection

    def write(self, slot: int, data: KvBytes, announcement: bytes) -> None:
        self._connection.send_bytes(announcement)
        self._connection.send_bytes(data.data)

    def read(self, slot: int, size: int) -> Page:
        data = np.empty(size, np.uint8)
        self._connection.receive_into(data.data)
        return Page(data)

    def close(self) -> None:
        pass
