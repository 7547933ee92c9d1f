"""A frontend's end of one proxy, on asyncio callbacks. While nothing happens it runs no timer."""

import asyncio
import logging
from collections.abc import Callable
from enum import Enum
from itertools import count
from typing import Protocol

import msgspec
import zmq

from ipc.generation.connection import MALFORMED, ConnectionLost, Context, ProxyConnection, Socket, readable
from ipc.generation.control import MAX_MESSAGE_BYTES, Directory, Gone, Register, Registered
from ipc.generation.messages import WINDOW, Cancel, Credit, Delta, Submit, ToGenerator
from ipc.wire import WIRE_VERSION

# How long a stream waits for its generator after a reconnect. The generator may rejoin a new proxy later than we do.
REJOIN_SECONDS = 3.0
_REFUSED_PAUSE_SECONDS = 0.25
_MESSAGES_PER_POLL = 16
_BYTES_PER_POLL = 2**14  # of deltas. With log-probabilities, they take several milliseconds to turn into events.
_decode = msgspec.msgpack.Decoder(list[Delta]).decode
log = logging.getLogger(__name__)


class Loss(Enum):
    """Why a stream ended with no final delta from its generator."""

    NO_PROXY = "its proxy cannot be reached"
    NO_GENERATOR = "it is not running"
    PROXY_GONE = "the connection to its proxy broke"
    GENERATOR_GONE = "it went away"
    LISTENER_FAILED = "its output could not be handled"


class StreamListener(Protocol):
    """Gets deltas until one has an `end`, or until `on_loss`. Nothing comes after `Stream.cancel`."""

    def on_delta(self, delta: Delta) -> None: ...

    def on_loss(self, loss: Loss) -> None: ...


class Stream:
    """A frontend's handle on one submitted sequence."""

    __slots__ = ("_client", "number", "listener", "address", "used_credit", "paused")

    def __init__(self, client: "GeneratorClient", number: int, listener: StreamListener) -> None:
        self._client = client
        self.number = number
        self.listener = listener
        self.address = b""  # the generator's address, once the stream has been submitted
        self.used_credit = 0  # credit that was used and not yet given back
        self.paused = False

    def pause(self) -> None:
        """Stops returning credit, so at most `WINDOW` more tokens will come."""
        self.paused = True

    def resume(self) -> None:
        self.paused = False
        self._client.return_credit(self)

    def cancel(self) -> None:
        self._client.cancel(self)


class GeneratorClient:
    """Sends streams to the generators behind one proxy, and reconnects when the connection breaks."""

    def __init__(
        self, context: Context, endpoint: str, timeout: float, secure: Callable[[Socket], None] | None = None
    ) -> None:
        """New streams wait for a proxy that has been away for less than `timeout` seconds."""
        self._loop = asyncio.get_running_loop()
        self._context = context
        self._endpoint = endpoint
        self._timeout = timeout
        self._secure = secure
        self._numbers = count(1)
        self._streams: dict[int, Stream] = {}
        self._waiting: dict[int, tuple[str, Submit]] = {}
        self._outbox: dict[bytes, list[ToGenerator]] = {}
        self._generators: dict[str, bytes] = {}
        self._connection: ProxyConnection | None = None
        self.connected = False
        self._wait_until = self._loop.time() + timeout
        self._poll_scheduled = False
        self._expiry: asyncio.TimerHandle | None = None
        self._redial: asyncio.TimerHandle | None = None
        self._connect()

    @property
    def idle(self) -> bool:
        return not self._streams

    def open(self, generator: str, submit: Submit, listener: StreamListener) -> Stream:
        """Starts a stream, and fills in `submit.stream`. The listener is never called before this returns."""
        number = submit.stream = next(self._numbers)
        stream = self._streams[number] = Stream(self, number, listener)
        self._waiting[number] = generator, submit
        self._schedule_poll()
        return stream

    def return_credit(self, stream: Stream) -> None:
        if stream.used_credit and stream.number in self._streams:
            self._enqueue(stream.address, Credit(stream.number, stream.used_credit))
            stream.used_credit = 0

    def cancel(self, stream: Stream) -> None:
        if self._streams.pop(stream.number, None) and not self._waiting.pop(stream.number, None):
            self._enqueue(stream.address, Cancel(stream.number))

    def close(self) -> None:
        """Closes the connection, which makes the generators drop our streams."""
        for timer in (self._expiry, self._redial):
            if timer:
                timer.cancel()
        self._streams.clear()
        self._waiting.clear()
        self._disconnect()

    def _connect(self) -> None:
        connection = self._connection = ProxyConnection(
            self._context, self._endpoint, Register(WIRE_VERSION), self._secure
        )
        for socket in (connection.socket, connection.monitor):
            self._loop.add_reader(socket.getsockopt(zmq.FD), self._poll)  # type: ignore[arg-type]
        self._schedule_poll()

    def _disconnect(self) -> None:
        if connection := self._connection:
            for socket in (connection.socket, connection.monitor):
                self._loop.remove_reader(socket.getsockopt(zmq.FD))  # type: ignore[arg-type]
            connection.close()
        self._connection = None
        self.connected = False
        self._generators = {}
        self._outbox.clear()

    def _enqueue(self, address: bytes, message: ToGenerator) -> None:
        self._outbox.setdefault(address, []).append(message)
        self._schedule_poll()

    def _schedule_poll(self) -> None:
        if not self._poll_scheduled:
            self._poll_scheduled = True
            self._loop.call_soon(self._scheduled_poll)

    def _scheduled_poll(self) -> None:
        self._poll_scheduled = False
        self._poll()

    def _poll(self) -> None:
        # Read before sending, so that nothing is sent down a connection that is known to be broken.
        try:
            if self._connection:
                self._read(self._connection)
        except ConnectionLost as cause:
            self._reconnect(cause)
        if self._waiting:
            self._submit_waiting()
        if self._outbox and self._connection:
            outbox = self._outbox
            self._outbox = {}
            for address, messages in outbox.items():
                for batch in _batches(messages):
                    self._connection.send(address, batch)
            if readable(self._connection.socket):  # The descriptor is edge-triggered, and a send can consume the edge.
                self._schedule_poll()

    def _read(self, connection: ProxyConnection) -> None:
        delivered = 0
        for _ in range(_MESSAGES_PER_POLL):
            message = connection.receive()
            if message is None:
                connection.check()
                return
            if isinstance(message, tuple):
                self._deliver(message[1])
                delivered += len(message[1])
                if delivered > _BYTES_PER_POLL:
                    break
            elif isinstance(message, Directory):
                self._generators = message.generators
            elif isinstance(message, Gone):
                self._fail_streams(
                    [s for s in self._streams.values() if s.address == message.address], Loss.GENERATOR_GONE
                )
            elif isinstance(message, Registered):
                self.connected = True
                self._wait_until = self._loop.time() + REJOIN_SECONDS
        self._schedule_poll()

    def _deliver(self, payload: bytes) -> None:
        try:
            deltas: list[Delta] = _decode(payload)
        except MALFORMED as error:
            raise ConnectionLost(f"a generator sent a malformed message: {error}") from None
        streams = self._streams
        for delta in deltas:
            stream = streams.get(delta.stream)
            if stream is None:
                continue  # cancelled
            if delta.end is not None:
                del streams[delta.stream]
            else:
                stream.used_credit += len(delta.tokens) or bool(delta.data)
                if stream.used_credit >= WINDOW // 2 and not stream.paused:
                    self.return_credit(stream)
            try:
                stream.listener.on_delta(delta)
            except Exception:
                # Fail only this stream. The rest of the message holds other streams' tokens.
                log.exception("a stream's listener failed")
                self.cancel(stream)
                stream.listener.on_loss(Loss.LISTENER_FAILED)

    def _submit_waiting(self) -> None:
        for number, (generator, submit) in list(self._waiting.items()):
            if address := self._generators.get(generator):
                del self._waiting[number]
                self._streams[number].address = address
                self._outbox.setdefault(address, []).append(submit)
        if self._expiry:
            self._expiry.cancel()
            self._expiry = None
        if not self._waiting:
            return
        left = self._wait_until - self._loop.time()
        if left > 0:
            self._expiry = self._loop.call_later(left + 0.002, self._poll)
        else:
            loss = Loss.NO_GENERATOR if self.connected else Loss.NO_PROXY
            self._fail_streams([self._streams[number] for number in self._waiting], loss)

    def _fail_streams(self, streams: list[Stream], loss: Loss) -> None:
        for stream in streams:
            # Skip a stream that an earlier listener in this loop has cancelled.
            if self._streams.pop(stream.number, None):
                self._waiting.pop(stream.number, None)
                stream.listener.on_loss(loss)

    def _reconnect(self, cause: ConnectionLost) -> None:
        was_connected = self.connected
        self._disconnect()
        if was_connected:
            log.warning("lost the proxy at %s: %s", self._endpoint, cause)
            self._wait_until = self._loop.time() + self._timeout
            self._connect()
        else:
            log.log(logging.WARNING if self._waiting else logging.DEBUG, "%s refused us: %s", self._endpoint, cause)
            self._redial = self._loop.call_later(_REFUSED_PAUSE_SECONDS, self._connect)
        self._fail_streams([stream for stream in self._streams.values() if stream.address], Loss.PROXY_GONE)


def _batches(messages: list[ToGenerator]) -> list[list[ToGenerator]]:
    """Splits messages into batches that stay far below the size limit."""
    batches: list[list[ToGenerator]] = [[]]
    size = 0
    for message in messages:
        if size > MAX_MESSAGE_BYTES // 8:
            batches.append([])
            size = 0
        batches[-1].append(message)
        size += 32
        if isinstance(message, Submit):
            sampling = message.sampling
            numbers = len(message.prompt) + len(message.output) + len(sampling.stop_token_ids)
            size += 5 * numbers + 14 * len(sampling.logit_bias) + len(message.cache_salt) + len(message.payload) + 256
    return batches
