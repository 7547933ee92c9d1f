"""One attempt on one generator, shown to the proxy as one HTTP reply."""

import asyncio
import itertools
from abc import abstractmethod
from collections.abc import Iterator

from msgspec.structs import replace

from frontends.api.errors import ApiError, internal_error
from frontends.generation.generation import Choice, Generation
from frontends.http.messages import JSON_HEADERS, SSE_HEADERS
from frontends.http.sse import event_of
from frontends.memory.budget import Claim
from frontends.proxy.request import Attempt, Failure, Fault, ProxyRequest, Receiver
from ipc.generation.client import Loss, Stream
from ipc.generation.messages import Delta, End, Transfer
from ipc.generation.proxies import Proxies, generator_name
from ipc.workers import Worker, WorkerSpec

_FAULTS = {
    Loss.NO_PROXY: Fault.UNREACHABLE,
    Loss.NO_GENERATOR: Fault.UNREACHABLE,
    Loss.PROXY_GONE: Fault.PATH_LOST,
    Loss.GENERATOR_GONE: Fault.BROKEN,
    Loss.LISTENER_FAILED: Fault.PATH_LOST,
}
_END_FAULTS: dict[End | None, Fault] = {
    End.BUSY: Fault.PATH_LOST,
    End.PEER_FAILED: Fault.PATH_LOST,
    End.STOPPING: Fault.UNREACHABLE,
}
_NORMAL_ENDS = (None, End.STOP, End.LENGTH)
# How much of a large reply one turn of the event loop makes.
TURN_BYTES = 2**17


class GeneratorRequest:
    """The proxy's `TokenizedRequest`."""

    def __init__(self, proxies: Proxies, generation: Generation) -> None:
        self._proxies = proxies
        self._generation = generation

    @property
    def output_tokens(self) -> int:
        return self._generation.output_tokens

    def send(self, request: ProxyRequest, worker: Worker, receiver: Receiver) -> Attempt:
        """Send both legs of a KV transfer in one turn of the loop, so that they cover the same tokens."""
        transfer = None
        if leg := request.kv_leg:
            peer = leg.peer.spec
            # A decode worker on the prefill worker's node gets no endpoint, so that the KV stays off the network.
            endpoint = "" if leg.side == "decode" and peer.url == worker.spec.url else peer.kv_endpoint
            transfer = Transfer(leg=leg.side, id=leg.transfer_id, peer=generator_name(peer), peer_endpoint=endpoint)
        kind = _PrefillAttempt if leg and leg.side == "prefill" else _ReplyAttempt
        return kind(self._proxies, self._generation, request, worker.spec, receiver, transfer)


class _Listener:
    __slots__ = ("_attempt", "_choice")

    def __init__(self, attempt: "_TextAttempt", choice: Choice) -> None:
        self._attempt = attempt
        self._choice = choice

    def on_delta(self, delta: Delta) -> None:
        if delta.end in _NORMAL_ENDS:
            self._attempt.on_progress(self._choice, delta)
        else:
            self._attempt.on_error(delta)

    def on_loss(self, loss: Loss) -> None:
        self._attempt.on_loss(loss)


class GeneratorAttempt(Attempt):
    """Streams to one generator. A failure of any of them is the failure of the attempt."""

    def __init__(self, receiver: Receiver, claim: Claim) -> None:
        self._receiver = receiver
        self._claim = claim
        self._paused = False
        self._unsent: Iterator[bytes] | None = None  # the rest of a reply whose result is whole
        self._next_turn: asyncio.Handle | None = None
        self._head_sent = False
        self._cancelled = False
        self._streams: dict[int, Stream] = {}

    def cancel(self) -> None:
        self._cancelled = True
        self._unsent = None
        self._drop_streams()

    def pause(self) -> None:
        self._paused = True
        for stream in self._streams.values():
            stream.pause()

    def resume(self) -> None:
        self._paused = False
        self._plan_turn()
        for stream in self._streams.values():
            stream.resume()

    def on_error(self, delta: Delta) -> None:
        self._drop_streams()
        cause = delta.error or "it gave up the request"
        if delta.end is End.REJECTED and not self._head_sent:
            self._reply_error(ApiError(400, cause))
        elif delta.end is End.REJECTED:
            self._end(event_of(ApiError(400, cause).reply().body))
        elif delta.end is End.BUSY and not self._head_sent:
            self._reply_error(ApiError(503, cause, code="worker_busy", retry_after=1))
        else:
            self._fail(_END_FAULTS.get(delta.end, Fault.BROKEN), cause)

    def on_loss(self, loss: Loss) -> None:
        self._drop_streams()
        self._fail(_FAULTS[loss], loss.value)

    def _drop_streams(self) -> None:
        while self._streams:
            self._streams.popitem()[1].cancel()

    def _fail(self, fault: Fault, cause: str) -> None:
        self._receiver.on_failure(Failure(fault, cause))

    def _grow(self, size: int) -> bool:
        """Claims memory for more of the result. If there is none, it ends the request and returns False."""
        try:
            self._claim.grow(size)
        except ApiError as error:
            self._drop_streams()
            self._receiver.fail(error.reply())
            return False
        return True

    def _reply_in_pieces(self, pieces: Iterator[bytes]) -> None:
        """Sends a JSON reply. A large one goes out as the client reads, and is never held whole."""
        start = _take_turn(pieces)
        if len(start) < TURN_BYTES:
            self._reply(200, JSON_HEADERS, start)
        else:
            self._receiver.on_head(200, JSON_HEADERS, False, None)
            self._send_rest(itertools.chain([start], pieces))

    def _send_rest(self, pieces: Iterator[bytes]) -> None:
        if not self._cancelled:
            self._unsent = pieces
            self._plan_turn()

    def _plan_turn(self) -> None:
        if self._unsent and not (self._paused or self._next_turn):
            self._next_turn = asyncio.get_running_loop().call_soon(self._send_turn)

    def _send_turn(self) -> None:
        self._next_turn = None
        if self._unsent is None or self._paused:
            return
        data = _take_turn(self._unsent)
        if len(data) < TURN_BYTES:
            self._unsent = None
            self._end(data)
        else:
            self._receiver.on_body(data)
            self._plan_turn()

    def _reply_error(self, error: ApiError) -> None:
        self._reply(*error.reply())

    def _reply(self, status: int, headers: bytes, body: bytes) -> None:
        self._receiver.on_head(status, headers, False, len(body))
        self._end(body)

    def _end(self, last: bytes) -> None:
        # Check for a cancel after each call, because the receiver may cancel from inside one.
        if last and not self._cancelled:
            self._receiver.on_body(last)
        if not self._cancelled:
            self._receiver.on_end()


def _take_turn(pieces: Iterator[bytes]) -> bytes:
    """The next pieces, joined. They come to less than `TURN_BYTES` only at the end."""
    taken = []
    size = 0
    for piece in pieces:
        taken.append(piece)
        size += len(piece)
        if size >= TURN_BYTES:
            break
    return b"".join(taken)


class _TextAttempt(GeneratorAttempt):
    """It has a stream for each unfinished choice."""

    def __init__(
        self,
        proxies: Proxies,
        generation: Generation,
        request: ProxyRequest,
        worker: WorkerSpec,
        receiver: Receiver,
        transfer: Transfer | None,
    ) -> None:
        super().__init__(receiver, request.claim)
        self._generation = generation
        for choice in self._generation.unfinished():
            submit = self._generation.submit(choice, request.priority)
            submit.transfer = replace(transfer, part=choice.index) if transfer else None
            self._streams[choice.index] = proxies.open(worker, submit, _Listener(self, choice))
        # Send the last token and the ending together, so that no failure can fall between them.
        assert self._streams, "the request has been answered"

    @abstractmethod
    def on_progress(self, choice: Choice, delta: Delta) -> None: ...

    def on_loss(self, loss: Loss) -> None:
        if loss is Loss.LISTENER_FAILED:
            self._generation.corrupted = True
        super().on_loss(loss)


class _ReplyAttempt(_TextAttempt):
    """A stream's head waits for its first token, so that a refusal can still have its own status."""

    def on_progress(self, choice: Choice, delta: Delta) -> None:
        generation = self._generation
        if generation.corrupted:
            self._drop_streams()
            self._reply_error(internal_error())
            return
        if not self._head_sent and generation.stream:
            self._head_sent = True
            self._receiver.on_head(200, SSE_HEADERS, True, None)
            if self._cancelled:
                return
        size = len(delta.tokens) * generation.token_bytes
        if generation.stream:
            self._claim.resize(self._claim.size + size)  # It is too little to end a stream for.
        elif not self._grow(size):
            return
        events = choice.take(delta)
        if choice.finish_reason:
            self._streams.pop(choice.index).cancel()  # After a stop string, the generator is still going.
        if self._streams:
            if events:
                self._receiver.on_body(events)
        elif generation.stream:
            self._end(b"".join((events, *generation.ending())))
        else:
            self._reply_in_pieces(generation.ending())


class _PrefillAttempt(_TextAttempt):
    """Its reply is empty, and comes when the KV of every choice has been handed over."""

    def on_progress(self, choice: Choice, delta: Delta) -> None:
        if delta.end is not None:
            del self._streams[choice.index]
            if not self._streams:
                self._reply(200, JSON_HEADERS, b"")
