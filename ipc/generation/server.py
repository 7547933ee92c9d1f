"""A generator's end of the proxy. It is synchronous, for a loop such as:

while True:
    server.wait(0 if scheduler.has_work else 1, child.fileno())
    for stream in server.receive():
        scheduler.remove(stream) if stream.ended else scheduler.add(stream)
    scheduler.step()  # `emit` on streams that are `writable`; `finish` on those that are done
    server.flush()
"""

import logging
import time

import msgspec
import zmq

from ipc.generation.connection import MALFORMED, ConnectionLost, ProxyConnection
from ipc.generation.control import Gone, Register, Registered
from ipc.generation.messages import GENERATE, GENERATE_CONSTRAINED, Credit, Delta, End, Logprobs, Submit, ToGenerator
from ipc.wire import WIRE_VERSION

_REFUSED_PAUSE_SECONDS = 0.2
_decode = msgspec.msgpack.Decoder(list[ToGenerator]).decode
log = logging.getLogger(__name__)


class ServerStream:
    """One submitted sequence. After its end, from whichever side, nothing more is sent."""

    __slots__ = ("submit", "credit", "cached_tokens", "ended", "_frontend")

    def __init__(self, submit: Submit, frontend: "_Frontend") -> None:
        self.submit = submit
        self.credit = submit.credit
        self.cached_tokens = 0  # Set it before the first `emit`.
        self.ended = False
        self._frontend = frontend

    @property
    def writable(self) -> bool:
        """False while the client is behind. Leave the stream out of the batch until it is true again."""
        return self.credit > 0

    def emit(self, token: int, logprobs: Logprobs | None = None) -> None:
        if self.ended:
            return
        self.credit -= 1
        delta = self._delta()
        delta.tokens.append(token)
        if logprobs is not None:
            delta.logprobs = [*(delta.logprobs or ()), logprobs]

    def emit_data(self, data: bytes) -> None:
        """Sends one piece of a task's result."""
        if not self.ended:
            self.credit -= 1
            self._frontend.pieces.append(Delta(self.submit.stream, data=data))

    def finish(self, end: End, error: str = "") -> None:
        if self.ended:
            return
        self.ended = True
        delta = self._delta()
        delta.end = end
        delta.error = error
        del self._frontend.streams[self.submit.stream]

    def _delta(self) -> Delta:
        unsent = self._frontend.unsent
        number = self.submit.stream
        delta = unsent.get(number)
        if delta is None:
            delta = unsent[number] = Delta(number, [], self.cached_tokens)
        return delta


class _Frontend:
    def __init__(self) -> None:
        self.streams: dict[int, ServerStream] = {}
        self.unsent: dict[int, Delta] = {}
        self.pieces: list[Delta] = []  # unsent too, but never merged, as each has cost a credit


class GeneratorServer:
    """Receives streams from the proxy, and reconnects by itself. Make it only once the engine can serve."""

    def __init__(self, endpoint: str, name: str, spawn_serial: int = 0, task: str = GENERATE) -> None:
        """Streams of any other task are rejected."""
        self.connected = False
        self._task = task
        self._endpoint = endpoint
        self._registration = Register(WIRE_VERSION, name, spawn_serial)
        self._context = zmq.Context()
        self._connection = ProxyConnection(self._context, endpoint, self._registration)
        self._frontends: dict[bytes, _Frontend] = {}
        self._changed: dict[ServerStream, None] = {}

    def wait(self, timeout: float, *descriptors: int) -> None:
        """Sleeps until `receive` may have something, a descriptor is readable or `timeout` seconds pass."""
        if timeout > 0:
            poller = zmq.Poller()
            for source in (self._connection.socket, self._connection.monitor, *descriptors):
                poller.register(source, zmq.POLLIN)
            poller.poll(max(1, round(timeout * 1000)))

    def receive(self) -> list[ServerStream]:
        """The streams that are new, and those known ones that have `ended` from outside. Never blocks.

        A stream ends from outside when it is cancelled, or its frontend or the proxy goes away.
        """
        try:
            while (message := self._connection.receive()) is not None:
                if isinstance(message, tuple):
                    self._handle_batch(*message)
                elif isinstance(message, Gone):
                    self._drop_frontend(message.address)
                elif isinstance(message, Registered):
                    self.connected = True
            self._connection.check()
        except ConnectionLost as cause:
            self._reconnect(cause)
        changed = self._changed
        self._changed = {}
        return list(changed)

    def flush(self) -> None:
        """Sends what was emitted and finished since the last call: one message to each frontend."""
        for address, frontend in self._frontends.items():
            if frontend.unsent or frontend.pieces:
                self._connection.send(address, [*frontend.pieces, *frontend.unsent.values()])
                frontend.pieces.clear()
                frontend.unsent.clear()

    def close(self) -> None:
        """Waits up to a second for the last messages to leave."""
        self.flush()
        self._connection.close(linger_ms=1000 if self.connected else 0)
        self._context.term()

    def _handle_batch(self, address: bytes, payload: bytes) -> None:
        frontend = self._frontends.get(address)
        if frontend is None:
            frontend = self._frontends[address] = _Frontend()
        try:
            messages: list[ToGenerator] = _decode(payload)
        except MALFORMED as error:
            # Reconnect, which fails every stream visibly. There is no telling which streams the message was about.
            raise ConnectionLost(f"a frontend sent a malformed message: {error}") from None
        for message in messages:
            if isinstance(message, Submit):
                self._start(message, frontend)
            elif (stream := frontend.streams.get(message.stream)) is None:
                continue  # The stream ended while the message was in flight.
            elif isinstance(message, Credit):
                stream.credit += message.amount
            else:
                self._cancel(stream)

    def _start(self, submit: Submit, frontend: _Frontend) -> None:
        stream = frontend.streams[submit.stream] = ServerStream(submit, frontend)
        task = GENERATE if submit.task == GENERATE_CONSTRAINED else submit.task
        if task == self._task:
            self._changed[stream] = None
        else:
            stream.finish(End.REJECTED, f"This generator cannot run the task {submit.task!r}.")

    def _cancel(self, stream: ServerStream) -> None:
        stream.finish(End.CANCELLED)
        if stream in self._changed:  # `receive` has not returned it yet, so the caller need never see it.
            del self._changed[stream]
        else:
            self._changed[stream] = None

    def _drop_frontend(self, address: bytes) -> None:
        if frontend := self._frontends.pop(address, None):
            for stream in list(frontend.streams.values()):
                self._cancel(stream)

    def _reconnect(self, cause: ConnectionLost) -> None:
        log.warning("lost the proxy (%s); dropping the running work and reconnecting", cause)
        for address in list(self._frontends):
            self._drop_frontend(address)
        self._connection.close()
        if not self.connected:
            time.sleep(_REFUSED_PAUSE_SECONDS)
        self.connected = False
        self._connection = ProxyConnection(self._context, self._endpoint, self._registration)
