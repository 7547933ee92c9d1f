"""The proxy's decisions: who is connected, where a message goes, and who must hear that a peer has gone.

It keeps nothing per request. A message is either delivered, or its sender learns that the recipient is `Gone`.
"""

import logging
from collections.abc import Callable
from enum import Enum

import msgspec

from ipc.generation.control import PROXY, Directory, FromProxy, Gone, Hello, Probe, Reset, Welcome
from ipc.wire import WIRE_VERSION

_decode_hello = msgspec.msgpack.Decoder(Hello).decode
_encode = msgspec.msgpack.Encoder().encode
log = logging.getLogger(__name__)


class Sent(Enum):
    OK = "ok"
    CLOSED = "its connection closed"
    FULL = "it stopped reading"


class Switchboard:
    def __init__(self, send: Callable[[bytes, bytes, bytes], Sent]) -> None:
        """`send(recipient, sender, payload)` never blocks."""
        self._send = send
        self._peers: dict[bytes, Hello] = {}
        # A send to these failed. They get nothing more, so that no stream can have a hole in it.
        self._failed: dict[bytes, Sent] = {}
        # Dropped while their queue was full: they hear of it once there is room.
        self._owed_reset: set[bytes] = set()

    @property
    def unsettled(self) -> bool:
        return bool(self._failed or self._owed_reset)

    def route(self, sender: bytes, recipient: bytes, payload: bytes) -> None:
        if sender not in self._peers:
            self._greet(sender, recipient, payload)
        elif recipient in self._peers:
            self._deliver(recipient, sender, payload)
        else:
            self._tell(sender, Gone(recipient))

    def probe(self) -> None:
        """ZMQ says that a connection closed, but not whose."""
        for address in self._peers:
            self._tell(address, Probe())

    def settle(self) -> None:
        """Drops the peers that could not be sent to. Call it after reading, so that their last words arrive."""
        for address in list(self._owed_reset):
            if self._send(address, PROXY, _encode(Reset("its queue overflowed"))) is not Sent.FULL:
                self._owed_reset.remove(address)
        while self._failed:
            address, cause = self._failed.popitem()
            name = self._peers.pop(address).generator
            log.log(
                logging.WARNING if cause is Sent.FULL else logging.DEBUG,
                "dropped %s: %s",
                name or "a frontend",
                cause.value,
            )
            if cause is Sent.FULL:
                self._owed_reset.add(address)
            if name is not None:
                self._tell_all(self._directory(), generators=False)
            self._tell_all(Gone(address), generators=name is None)

    def _greet(self, sender: bytes, recipient: bytes, payload: bytes) -> None:
        try:
            hello = _decode_hello(payload) if recipient == PROXY else None
        except msgspec.DecodeError:
            hello = None
        if hello is None or sender in self._owed_reset:
            self._send(sender, PROXY, _encode(Reset("the proxy does not know this connection")))
        elif hello.version != WIRE_VERSION:
            reason = f"the proxy speaks wire version {WIRE_VERSION}, not {hello.version}"
            self._send(sender, PROXY, _encode(Reset(reason)))
        else:
            self._peers[sender] = hello
            if hello.generator is None:
                self._tell(sender, self._directory())
            else:
                self._tell_all(self._directory(), generators=False)
            self._tell(sender, Welcome())

    def _directory(self) -> Directory:
        oldest_first = sorted(self._peers.items(), key=lambda peer: peer[1].spawn_serial)
        return Directory({hello.generator: address for address, hello in oldest_first if hello.generator is not None})

    def _tell_all(self, message: FromProxy, *, generators: bool) -> None:
        for address, hello in self._peers.items():
            if (hello.generator is not None) == generators:
                self._tell(address, message)

    def _tell(self, address: bytes, message: FromProxy) -> None:
        self._deliver(address, PROXY, _encode(message))

    def _deliver(self, recipient: bytes, sender: bytes, payload: bytes) -> None:
        if recipient not in self._failed and (result := self._send(recipient, sender, payload)) is not Sent.OK:
            self._failed[recipient] = result
