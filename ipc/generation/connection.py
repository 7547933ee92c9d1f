"""One connection to a proxy, from its `Register` until it breaks. Both ends make a new one to go on."""

from collections.abc import Callable

import msgspec
import zmq

from ipc.generation.control import MAX_MESSAGE_BYTES, PROXY, FromProxy, Register, Reset

_decode_control = msgspec.msgpack.Decoder(FromProxy).decode
_encode = msgspec.msgpack.Encoder().encode
# These are plain integers, since arithmetic on pyzmq's enums costs more than the call that takes them.
_EVENTS = int(zmq.EVENTS)
_POLLIN = int(zmq.POLLIN)
DONTWAIT = int(zmq.DONTWAIT)
MORE = int(zmq.SNDMORE)
MALFORMED = (msgspec.DecodeError, RecursionError)  # what a decoder raises

Socket = zmq.Socket[bytes]
Context = zmq.Context[Socket]


class ConnectionLost(Exception):
    """The connection to the proxy broke, or the proxy reset it."""


def readable(socket: Socket) -> bool:
    """Whether a message is waiting. The check also re-arms the socket's edge-triggered descriptor."""
    return bool(socket.get(_EVENTS) & _POLLIN)  # type: ignore[operator]


class ProxyConnection:
    """A DEALER socket that has registered with the proxy, and the monitor that reports its disconnection."""

    def __init__(
        self, context: Context, endpoint: str, registration: Register, secure: Callable[[Socket], None] | None = None
    ) -> None:
        socket = self.socket = context.socket(zmq.DEALER)
        socket.linger = 0
        # Set no high-water marks, so that a send never fails. The proxy always reads, and credit bounds the replies.
        socket.sndhwm = socket.rcvhwm = 0
        socket.maxmsgsize = MAX_MESSAGE_BYTES
        socket.reconnect_ivl = 20
        socket.reconnect_ivl_max = 250
        if secure:
            secure(socket)
        self.monitor: Socket = socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        socket.connect(endpoint)
        self.send(PROXY, registration)

    def send(self, address: bytes, message: object) -> None:
        payload = _encode(message)
        self.socket.send(address, MORE)
        self.socket.send(payload)

    def receive(self) -> tuple[bytes, bytes] | FromProxy | None:
        """A peer's address and payload, a control message from the proxy, or None when nothing is waiting."""
        if not readable(self.socket):
            return None
        address = self.socket.recv(DONTWAIT)
        payload = self.socket.recv(DONTWAIT)
        if address:
            return address, payload
        try:
            message: FromProxy = _decode_control(payload)
        except MALFORMED as error:
            raise ConnectionLost(f"the proxy sent a malformed message: {error}") from None
        if isinstance(message, Reset):
            raise ConnectionLost(message.reason)
        return message

    def check(self) -> None:
        if readable(self.monitor):
            raise ConnectionLost("the connection closed")

    def close(self, linger_ms: int = 0) -> None:
        self.socket.disable_monitor()
        self.monitor.close(0)
        self.socket.close(linger_ms)
