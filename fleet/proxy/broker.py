"""The proxy's decisions: who is connected, where a message goes, and who must hear that a peer has gone.

It keeps nothing per request. A message is either delivered, or its sender learns that the recipient is `Gone`.
"""

import logging
from collections.abc import Callable
from enum import Enum

import msgspec

from ipc.generation.control import PROXY, Directory, FromProxy, Gone, Ping, Register, Registered, Reset
from ipc.wire import WIRE_VERSION, is_compatible

_decode_register = msgspec.msgpack.Decoder(Register).decode
_encode = msgspec.msgpack.Encoder().encode
log = logging.getLogger(__name__)


class SendResult(Enum):
    """What came of a send. The value completes a log line."""

    OK = "ok"
    CLOSED = "its connection closed"
    FULL = "it stopped reading"


class Broker:
    """Routes messages between registered peers, through a `send` function that does the I/O."""

    def __init__(self, send: Callable[[bytes, bytes, bytes], SendResult]) -> None:
        """`send(recipient, sender, payload)` never blocks."""
        self._send = send
        self._peers: dict[bytes, Register] = {}
        # Peers to which a send has failed. They are sent nothing more, so that no stream can have a gap.
        self._failed: dict[bytes, SendResult] = {}
        # Peers that were dropped because their queue was full. They get a `Reset` once it has room.
        self._pending_resets: set[bytes] = set()

    @property
    def has_failed_peers(self) -> bool:
        return bool(self._failed or self._pending_resets)

    def route(self, sender: bytes, recipient: bytes, payload: bytes) -> None:
        if sender not in self._peers:
            self._register(sender, recipient, payload)
        elif recipient in self._peers:
            self._deliver(recipient, sender, payload)
        else:
            self._send_control(sender, Gone(recipient))

    def ping_all(self) -> None:
        """Finds the closed connections by sending to every peer. ZMQ reports a disconnection, but not whose."""
        for address in self._peers:
            self._send_control(address, Ping())

    def drop_failed_peers(self) -> None:
        """Drops the peers that could not be sent to. Call it after reading, so that their last messages arrive."""
        for address in list(self._pending_resets):
            if self._send(address, PROXY, _encode(Reset("its queue overflowed"))) is not SendResult.FULL:
                self._pending_resets.remove(address)
        while self._failed:
            address, cause = self._failed.popitem()
            name = self._peers.pop(address).generator
            log.log(
                logging.WARNING if cause is SendResult.FULL else logging.DEBUG,
                "dropped %s: %s",
                name or "a frontend",
                cause.value,
            )
            if cause is SendResult.FULL:
                self._pending_resets.add(address)
            if name is not None:
                self._broadcast(self._directory(), generators=False)
            self._broadcast(Gone(address), generators=name is None)

    def _register(self, sender: bytes, recipient: bytes, payload: bytes) -> None:
        try:
            registration = _decode_register(payload) if recipient == PROXY else None
        except msgspec.DecodeError:
            registration = None
        if registration is None or sender in self._pending_resets:
            self._send(sender, PROXY, _encode(Reset("the proxy does not know this connection")))
        elif not is_compatible(registration.version):
            reason = f"the proxy speaks wire version {WIRE_VERSION}, not {registration.version}"
            self._send(sender, PROXY, _encode(Reset(reason)))
        else:
            self._peers[sender] = registration
            if registration.generator is None:
                self._send_control(sender, self._directory())
            else:
                self._broadcast(self._directory(), generators=False)
            self._send_control(sender, Registered())

    def _directory(self) -> Directory:
        oldest_first = sorted(self._peers.items(), key=lambda peer: peer[1].spawn_serial)
        return Directory(
            {
                registration.generator: address
                for address, registration in oldest_first
                if registration.generator is not None
            }
        )

    def _broadcast(self, message: FromProxy, *, generators: bool) -> None:
        for address, registration in self._peers.items():
            if (registration.generator is not None) == generators:
                self._send_control(address, message)

    def _send_control(self, address: bytes, message: FromProxy) -> None:
        self._deliver(address, PROXY, _encode(message))

    def _deliver(self, recipient: bytes, sender: bytes, payload: bytes) -> None:
        if recipient not in self._failed and (result := self._send(recipient, sender, payload)) is not SendResult.OK:
            self._failed[recipient] = result
