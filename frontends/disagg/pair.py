"""The two legs of one KV transfer, run as their dialect says.

While the prefill leg is open, the decode worker's head is held back until its first output. Up to then the
client has nothing, so a failed prefill can be repeated, or reported with its own status.
"""

import asyncio
from typing import TYPE_CHECKING, Protocol

from frontends.api.transcript import is_preamble
from frontends.disagg.dialects.base import BadPrefillReply, Dialect, Finished
from frontends.disagg.prefill import PrefillError, PrefillListener
from frontends.disagg.replies import DONE, PARSE_ERRORS, JsonReader, error_status
from frontends.http import json_body
from frontends.http.sse import event_of
from frontends.proxy.ports import JSON_HEADERS, SSE_HEADERS, Failure, Fault, ProxyRequest, Receiver, UpstreamRequest

if TYPE_CHECKING:
    from frontends.process.wiring import Services

# How long a prefill reply may trail the end of the decode reply. Closing its connection would be an abort.
_LINGER_SECONDS = 5.0
_HELD_BYTES = 2**20


class PairOwner(Protocol):
    def on_prefilled(self, pair: "Pair") -> None: ...

    def on_prefill_setback(self, pair: "Pair", setback: PrefillError) -> None: ...

    def on_transfer_lost(self, failure: Failure) -> None:
        """Through no known fault of either worker."""


class Pair:
    """A `UpstreamRequest` towards its receiver, and the `Receiver` of its decode leg."""

    def __init__(self, services: "Services", dialect: Dialect, owner: PairOwner, receiver: Receiver) -> None:
        self.dialect = dialect
        self.prefilled: list[bytes] | None = None  # the prefill worker's reply, once it is whole
        self.transferred = True  # False: the prefill worker kept no KV, so decode computes it again
        self.answering = False  # the receiver has the decode worker's head
        self._decode_ended = False
        self._stream_done = False  # noted only while the prefill leg is open
        self._services, self._owner, self._receiver = services, owner, receiver
        self._head: tuple[int, bytes, bool, int | None] | None = None
        self._held: list[bytes] = []
        self._held_bytes = 0
        self._merges_logprobs = dialect.merges_logprobs
        self._paused = self._cancelled = False
        self._listener = PrefillListener(self._on_prefill_done, self._on_prefill_setback)
        prefill_call, decode_call = dialect.prefill_call(), dialect.decode_call()
        self._at_once = decode_call is not None
        self._prefill_leg: UpstreamRequest | None = self._send_prefill(prefill_call)
        self._decode_leg = self._send_decode(decode_call) if decode_call else None

    @property
    def late_role(self) -> str | None:
        """Who keeps the request waiting. None when each leg may be waiting for the other."""
        if self.prefilled is not None:
            return "generation"
        if not self._at_once or (self._merges_logprobs and self._held):
            return "context"
        if bool(self._listener.status) == bool(self._head):
            return None
        return "context" if self._head else "generation"

    @property
    def trailing(self) -> bool:
        """The decode worker has answered in full, and only the prefill worker's reply is still to come."""
        ended = self._prefill_leg is not None and self._decode_ended and self.answering
        return ended and (self._stream_done or not self._reply.events)

    def cancel(self) -> None:
        self._cancelled = True
        if self._decode_leg:
            self._decode_leg.cancel()
            self._decode_leg = None
        if self.trailing:
            asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._close_prefill)
        else:
            self._close_prefill()

    def pause(self) -> None:
        self._paused = True
        if self._decode_leg:
            self._decode_leg.pause()

    def resume(self) -> None:
        self._paused = False
        if self._decode_leg:
            self._decode_leg.resume()

    # The decode leg.

    def on_head(self, status: int, headers: bytes, events: bool, length: int | None) -> None:
        if status != 200:
            self._merges_logprobs = False
            self._close_prefill()
        self._head = status, headers, events, None if self._merges_logprobs else length
        self._reply = JsonReader(events)
        if self._prefill_leg is None:
            self._answer()

    def on_body(self, data: bytes) -> None:
        if self._prefill_leg:
            self._stream_done = self._stream_done or DONE in data[-16:]
        if self.answering and not self._merges_logprobs:
            self._receiver.on_body(data)
        else:
            self._read(data)

    def on_end(self) -> None:
        self._decode_leg, self._decode_ended = None, True
        if self._merges_logprobs:
            self._hold(self._reply.end())
        if self._prefill_leg is None or not self._merges_logprobs:
            self._answer()

    def on_failure(self, failure: Failure) -> None:
        self._decode_leg = None
        self._close_prefill()
        if failure.fault is Fault.PATH_LOST and not self.answering:
            self._owner.on_transfer_lost(failure)
        else:
            self._receiver.on_failure(failure)

    def _read(self, data: bytes) -> None:
        try:
            documents = self._reply.feed(data)
        except ValueError as error:
            self.cancel()
            self._receiver.on_failure(Failure(Fault.BROKEN, str(error)))
            return
        if self._merges_logprobs:
            self._hold(documents)
            has_output = False
        else:
            self._held.append(data)
            self._held_bytes += len(data)
            waiting = self._reply.events and all(map(is_preamble, documents)) and self._held_bytes <= _HELD_BYTES
            has_output = not waiting
        if has_output or self._prefill_leg is None:
            self._answer()

    def _hold(self, documents: list[bytes]) -> None:
        """They wait for the prefill worker's reply, which will never come if one of them is an error."""
        self._held += documents
        self._held_bytes += sum(map(len, documents))
        if self._prefill_leg and any(map(error_status, documents)):
            self._close_prefill()
        elif self._prefill_leg and self._decode_leg and self._held_bytes > _HELD_BYTES:
            self._decode_leg.pause()

    def _answer(self) -> None:
        """Passes on all that is held. The receiver may cancel from inside any call."""
        if self._head is None:
            return
        held, self._held = self._held, []
        if self._merges_logprobs:
            try:
                held = [self._with_prompt_logprobs(document) for document in held]
            except PARSE_ERRORS:
                self.cancel()
                self._receiver.on_failure(Failure(Fault.BROKEN, "its reply and the prefill worker's do not match"))
                return
        if not self.answering:
            self.answering = True
            self._receiver.on_head(*self._head)
        if held and not self._cancelled:
            self._receiver.on_body(b"".join(held))
        if self._decode_ended and not self._cancelled:
            self._receiver.on_end()

    def _with_prompt_logprobs(self, document: bytes) -> bytes:
        if document != DONE and self.prefilled:
            document = self.dialect.merge_logprobs(self.prefilled, document)
        return event_of(document) if self._reply.events else document

    # The prefill leg.

    def _on_prefill_done(self, documents: list[bytes]) -> None:
        self._prefill_leg = None
        if self._cancelled:
            return
        step: ProxyRequest | Finished | None = None
        if not self._at_once:
            try:
                step = self.dialect.after_prefill(json_body.fields_of(documents[0]))
            except PARSE_ERRORS as error:
                problem = str(error) if isinstance(error, BadPrefillReply) else "its reply is not a completion"
                self._owner.on_prefill_setback(self, Failure(Fault.BROKEN, problem))
                return
            self.transferred = step is not None
        self.prefilled = documents
        self._owner.on_prefilled(self)
        if isinstance(step, Finished):
            stream = self.dialect.call.stream
            self._head = 200, SSE_HEADERS if stream else JSON_HEADERS, stream, None if stream else len(step.body)
            self._held, self._decode_ended = [step.body], True
            self._answer()
        elif not self._at_once:
            self._decode_leg = self._send_decode(step or self.dialect.shaped({}))
        elif not self.answering:
            if self._decode_leg and not self._paused:
                self._decode_leg.resume()
            self._answer()

    def _on_prefill_setback(self, setback: PrefillError) -> None:
        self._close_prefill()
        if not self._cancelled:
            self._owner.on_prefill_setback(self, setback)

    def _close_prefill(self) -> None:
        if self._prefill_leg:
            self._prefill_leg.cancel()
            self._prefill_leg = None

    def _send_prefill(self, call: ProxyRequest) -> UpstreamRequest:
        dialect, generators = self.dialect, self._services.generators
        if dialect.prefill.spec.kind == "generator" and generators:
            return generators.send_prefill(call, dialect.prefill, dialect.decode, dialect.transfer_id, self._listener)
        return self._services.backend.send(call, dialect.prefill, self._listener)

    def _send_decode(self, call: ProxyRequest) -> UpstreamRequest:
        dialect, generators = self.dialect, self._services.generators
        if dialect.decode.spec.kind == "generator" and generators:
            leg = generators.send_decode(call, dialect.decode, dialect.prefill, dialect.transfer_id, self)
        else:
            leg = self._services.backend.send(call, dialect.decode, self)
        if self._paused:
            leg.pause()
        return leg
