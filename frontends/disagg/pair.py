"""The two legs of one KV transfer, run as their dialect says.

While the prefill leg is open, the decode worker's head is held back until its first output. Until then the
client has nothing, so a failed prefill can be repeated, or reported with its own status.

Engines report KV that did not arrive as a plain 500 from the decode worker. So the head is also held back while
the owner could still repeat the transfer, and a 500 in place of the first output goes to the owner.
"""

import asyncio
from typing import NamedTuple, Protocol

from frontends.api.engine_errors import error_in
from frontends.api.errors import ApiError
from frontends.disagg.dialects.base import BadPrefillReply, Dialect, Finished
from frontends.disagg.prefill import PrefillError, PrefillListener
from frontends.disagg.replies import PARSE_ERRORS, JsonReader
from frontends.http import json_body
from frontends.http.messages import JSON_HEADERS, SSE_HEADERS, WholeReply
from frontends.http.sse import DONE, event_of
from frontends.proxy.ports import Transport
from frontends.proxy.request import Attempt, Failure, Fault, ProxyRequest, Receiver
from ipc.workers import DECODE, PREFILL, Role

# How long a prefill reply may trail the end of the decode reply. Closing its connection would be an abort.
_LINGER_SECONDS = 5.0
_MAX_HELD_BYTES = 2**20
_LEG_BYTES = 4096  # for its objects and its connection


class PairOwner(Protocol):
    def on_prefilled(self, pair: "Pair") -> None: ...

    def on_prefill_error(self, pair: "Pair", error: PrefillError) -> None: ...

    def on_transfer_lost(self, failure: Failure) -> None:
        """The transfer failed through no known fault of either worker."""

    def on_decode_error(self, pair: "Pair") -> None:
        """The decode worker gave a 500 before any output. The owner must cancel the pair."""


class _Head(NamedTuple):
    status: int
    headers: bytes
    events: bool
    length: int | None


class Pair(Attempt):
    """An `Attempt` towards its receiver, and the `Receiver` of its decode leg."""

    def __init__(
        self, transport: Transport, dialect: Dialect, owner: PairOwner, receiver: Receiver, *, may_repeat: bool
    ) -> None:
        """Unless `may_repeat`, the decode worker's 500 goes to the receiver like any other reply. Raises `ApiError`."""
        self.dialect = dialect
        self.prefilled: list[bytes] | None = None  # the prefill worker's reply, once it is whole
        self.transferred = True  # False: the prefill worker kept no KV, so decode computes it again
        self.answering = False  # The receiver has the decode worker's head.
        self._transport = transport
        self._claim = dialect.request.claim
        self._claimed_bytes = 0  # of the decode worker's reply, which the receiver does not have yet
        self._owner = owner
        self._receiver = receiver
        self._awaits_proof = may_repeat and dialect.reports_loss_as_500  # that the KV has arrived
        self._decode_ended = False
        self._stream_done = False  # noted only while the prefill leg is open
        self._head: _Head | None = None
        self._held: list[bytes] = []
        self._held_bytes = 0
        self._merges_logprobs = dialect.merges_logprobs
        self._paused = False
        self._cancelled = False
        prefill_request = dialect.prefill_request()
        decode_request = dialect.decode_request()
        self._at_once = decode_request is not None
        if prefill_request.body is not dialect.request.body:
            self._claim.grow(2 * (_LEG_BYTES + len(prefill_request.body)))
        self._listener = PrefillListener(dialect.request.endpoint, self, self._claim)
        self._prefill_leg: Attempt | None = transport.send(prefill_request, dialect.prefill, self._listener)
        self._decode_leg = self._send_decode(decode_request) if decode_request else None

    @property
    def late_role(self) -> Role | None:
        """Who keeps the request waiting. None when each leg may be waiting for the other."""
        if self.prefilled is not None:
            return DECODE
        if not self._at_once or (self._merges_logprobs and self._held):
            return PREFILL
        if bool(self._listener.status) == bool(self._head):
            return None
        return PREFILL if self._head else DECODE

    @property
    def trailing(self) -> bool:
        """The decode worker has answered in full, and only the prefill worker's reply is still to come."""
        ended = self._prefill_leg is not None and self._decode_ended and self.answering
        return ended and (self._stream_done or not self._reply.events)

    def cancel(self) -> None:
        self._cancelled = True
        self._listener.owner = None
        if self._decode_leg:
            self._decode_leg.cancel()
            self._decode_leg = None
        if self._prefill_leg and self.trailing:
            asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._prefill_leg.cancel)
            self._prefill_leg = None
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
        if status == 500 and self._awaits_proof:
            self._owner.on_decode_error(self)
            return
        if status != 200 or not events:
            self._awaits_proof = False
        if status != 200:
            self._merges_logprobs = False
            self._close_prefill()
        self._head = _Head(status, headers, events, None if self._merges_logprobs else length)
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
        self._decode_leg = None
        self._decode_ended = True
        self._awaits_proof = False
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

    def fail(self, reply: WholeReply) -> None:
        self._receiver.fail(reply)

    def _read(self, data: bytes) -> None:
        try:
            self._claim.grow(len(data))
            self._claimed_bytes += len(data)
            documents = self._reply.feed(data)
        except ApiError as error:
            self.fail(error.reply())
            return
        except ValueError as error:
            self.cancel()
            self._receiver.on_failure(Failure(Fault.BROKEN, str(error)))
            return
        if self._awaits_proof and self._begins_with_500(documents):
            self._owner.on_decode_error(self)
            return
        if self._merges_logprobs:
            self._hold(documents)
            has_output = False
        else:
            self._held.append(data)
            self._held_bytes += len(data)
            is_preamble = self._reply.events and all(map(self.dialect.request.endpoint.is_preamble, documents))
            has_output = not is_preamble or self._held_bytes > _MAX_HELD_BYTES
        if has_output or self._prefill_leg is None:
            self._answer()

    def _begins_with_500(self, documents: list[bytes]) -> bool:
        """Judges the stream by its first event that is not a preamble, and then stops awaiting proof."""
        endpoint = self.dialect.request.endpoint
        first = next((document for document in documents if not endpoint.is_preamble(document)), None)
        self._awaits_proof = first is None and self._held_bytes <= _MAX_HELD_BYTES
        error = endpoint.error_in(first) if first else None
        return error is not None and error.status == 500

    def _hold(self, documents: list[bytes]) -> None:
        """Keeps documents until the prefill worker's reply, which never comes if one of them is an error."""
        self._held += documents
        self._held_bytes += sum(map(len, documents))
        if self._prefill_leg and any(map(error_in, documents)):
            self._close_prefill()
        elif self._prefill_leg and self._decode_leg and self._held_bytes > _MAX_HELD_BYTES:
            self._decode_leg.pause()

    def _answer(self) -> None:
        """Passes on all that is held. The receiver may cancel from inside any call."""
        if self._head is None or self._awaits_proof:
            return
        held = self._held
        self._held = []
        if held:
            self._claim.shrink(self._claimed_bytes)
            self._claimed_bytes = 0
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

    def _send_decode(self, request: ProxyRequest) -> Attempt:
        leg = self._transport.send(request, self.dialect.decode, self)
        if self._paused:
            leg.pause()
        return leg

    # The prefill leg.

    def on_prefill_done(self, documents: list[bytes]) -> None:
        self._prefill_leg = None
        step: ProxyRequest | Finished | None = None
        if not self._at_once:
            try:
                step = self.dialect.after_prefill(json_body.fields_of(documents[0]))
            except PARSE_ERRORS as error:
                problem = str(error) if isinstance(error, BadPrefillReply) else "its reply is not a completion"
                self._owner.on_prefill_error(self, Failure(Fault.BROKEN, problem))
                return
            self.transferred = step is not None
            self._awaits_proof &= isinstance(step, ProxyRequest)
        self.prefilled = documents
        self._owner.on_prefilled(self)
        if isinstance(step, Finished):
            self._answer_from_prefill(step.body)
        elif not self._at_once:
            self._decode_leg = self._send_decode(step or self.dialect.shaped({}))
        elif not self.answering:
            if self._decode_leg and not self._paused:
                self._decode_leg.resume()
            self._answer()

    def on_prefill_error(self, error: PrefillError) -> None:
        self._close_prefill()
        self._owner.on_prefill_error(self, error)

    def _answer_from_prefill(self, body: bytes) -> None:
        if self.dialect.request.stream:
            self._head = _Head(200, SSE_HEADERS, True, None)
        else:
            self._head = _Head(200, JSON_HEADERS, False, len(body))
        self._held = [body]
        self._decode_ended = True
        self._answer()

    def _close_prefill(self) -> None:
        if self._prefill_leg:
            self._prefill_leg.cancel()
            self._prefill_leg = None
