"""Checks a reply's events on their way to the client, across every attempt that contributes to it. No I/O.

An ordinary event costs a few substring searches. Only one that may hold usage, an error or the end is parsed.

Two kinds of event are held back, so that a failure finds the client in the middle of reasoning or text, or with
nothing: framing, until the next output; and all events from the first tool call on, until the stream's end.
"""

from collections.abc import Callable
from typing import NamedTuple

from frontends.api.chunks import Chunk, Json, read_chunk
from frontends.api.completions import CHAT
from frontends.api.endpoint import Endpoint
from frontends.api.engine_errors import ABORTED, EngineError
from frontends.api.errors import ApiError
from frontends.api.transcript import TextTranscript
from frontends.api.usage import UNREPORTED, Counts, UsageHolder
from frontends.http import json_body
from frontends.http.sse import DONE, SseFramer, data_of, event_of, split_events

_MAX_EVENT_BYTES = 64 * 2**20
_MAX_HELD_BYTES = 32 * 2**20
# These leave out `[DONE]`, which ends in a bracket.
_JSON_EVENT_ENDS = (b"}\n\n", b"}\r\n\r\n")


class ErrorEvent(NamedTuple):
    error: EngineError
    events: bytes  # the error in a form that clients raise, and all that followed it


class EventStream:
    __slots__ = (
        "endpoint",
        "transcript",
        "counts",
        "done",
        "had_output",
        "error",
        "held",
        "_holds_tool_calls",
        "_holds_preamble",
        "_in_tool_calls",
        "_hide_usage",
        "_event_start",
        "_markers",
        "_framer",
        "_rewrite",
        "_has_first_token",
        "_can_pass_through",
    )

    def __init__(
        self, endpoint: Endpoint, hide_usage: bool, holds_tool_calls: bool = False, holds_preamble: bool = False
    ) -> None:
        """`holds_preamble`: the client gets nothing before the first output, so that another model can take over."""
        self._holds_preamble = holds_preamble
        self.endpoint = endpoint
        self.transcript = endpoint.new_transcript()
        self.counts: Counts = UNREPORTED
        self.done = False  # The API's last event has passed.
        self._hide_usage = hide_usage
        self._event_start = endpoint.event_start
        self.hold_tool_calls(holds_tool_calls)
        self.next_attempt()

    def hold_tool_calls(self, holds: bool) -> None:
        """Call it before an attempt's first event."""
        self._holds_tool_calls = holds
        self._markers = self.endpoint.event_markers
        if holds:
            self._markers += self.endpoint.tool_call_markers

    def next_attempt(self, rewrite: Callable[[bytes], bytes] | None = None) -> None:
        """Drops what the client does not have. `rewrite` fits each of the new attempt's events to those it has."""
        self.held = bytearray()
        self._in_tool_calls = False
        self.had_output = False  # The last `feed` held output.
        self.error: ErrorEvent | None = None  # not yet passed on
        self._framer = SseFramer()
        self._rewrite = rewrite
        self._has_first_token = False
        self._can_pass_through = False  # The next bytes begin an event that needs no rewriting.

    @property
    def unsent_bytes(self) -> int:
        return len(self.held) + len(self._framer.pending)

    def as_chat(self, transcript: TextTranscript) -> "EventStream":
        """The chat stream that goes on from this stream, whose transcript that is."""
        stream = EventStream(CHAT, False, self._holds_tool_calls)
        stream.counts = self.counts
        if transcript.events:
            stream.transcript = transcript.as_chat()
        return stream

    def try_passthrough(self, data: bytes) -> bytes | None:
        """Takes whole events that hold only output, and returns what the client gets now. After None, call `feed`."""
        if not (self._can_pass_through and data.endswith(_JSON_EVENT_ENDS) and data[0] == self._event_start):
            return None
        for marker in self._markers:
            # `in` would first try the marker as an integer, and raise and drop an exception.
            if data.find(marker) >= 0:
                return None
        if self._in_tool_calls:
            return self._hold(data)
        self.transcript.add(data)
        return data

    def feed(self, data: bytes) -> bytes:
        """Returns what the client gets now. Raises `ApiError`."""
        framer = self._framer
        events = split_events(framer.feed(data))
        if len(framer.pending) > _MAX_EVENT_BYTES:
            raise ApiError(502, "The worker sent an event that is too large to relay.", code="worker_failed")
        self.had_output = False
        passed = []
        for position, event in enumerate(events):
            payload = data_of(event)
            if error := self._error_in(event, payload):
                shown = event if error.is_standard else event_of(bytes(json_body.raw({"error": error.details})))
                self.error = ErrorEvent(error, b"".join((shown, *events[position + 1 :])))
                break
            passed.append(event if payload is None else self._take(event, payload))
        is_between_events = not (framer.pending or framer.after_cr) and (self._in_tool_calls or not self.held)
        self._can_pass_through = self._has_first_token and is_between_events and not (self.done or self._rewrite)
        return b"".join(passed)

    def release(self) -> bytes:
        """Returns the events that were held back."""
        held = bytes(self.held)
        self.held.clear()
        if self.done:
            self.transcript.add_last(held)
        else:
            self.transcript.add(held)
        return held

    def stop_holding(self) -> bytes:
        """Releases a tool call that is not whole, after which the stream cannot be resumed."""
        self._holds_tool_calls = self._in_tool_calls = False
        return self.release()

    def is_finished(self, choices: int, clean_eof: bool) -> bool:
        """Whether the stream has reached its true end, counting the events that are held back."""
        if self.done:
            return True
        if not self.held:
            return self.transcript.is_finished(choices, clean_eof)
        ending = self.endpoint.new_transcript()
        ending.add(bytes(self.held))
        return ending.is_finished(choices, clean_eof=False)

    def last_event(self) -> bytes:
        """After a clean EOF, a final event that lacks only its blank line."""
        pending = self._framer.pending
        data = data_of(bytes(pending))
        if not data or (data.strip() != DONE and json_body.fields_or_none(data) is None):
            return b""
        return self.feed(b"\n" if pending.endswith(b"\n") else b"\n\n")

    def _take(self, event: bytes, payload: bytes) -> bytes:
        """Returns what the client gets now."""
        endpoint = self.endpoint
        if self._rewrite:
            event = self._rewrite(event)
            if not event:
                self.had_output |= not endpoint.is_preamble(payload)
                return b""
            payload = data_of(event) or b""
        if not self._note(payload):
            return b""
        if self._holds_tool_calls and not self._in_tool_calls:
            self._in_tool_calls = endpoint.starts_tool_call(payload)
        if not self.done:
            is_preamble = self._holds_preamble and not self._has_first_token
            if self._in_tool_calls or is_preamble or endpoint.is_framing(payload):
                return self._hold(event)
        elif self._in_tool_calls and endpoint.hides_abort(self.held):
            self.done = False
            self.error = ErrorEvent(ABORTED, b"")
            return b""
        self.held += event
        return self.release()

    def _hold(self, events: bytes) -> bytes:
        self.held += events
        return self.stop_holding() if len(self.held) > _MAX_HELD_BYTES else b""

    def _note(self, payload: bytes) -> bool:
        """Takes note of usage, output and the end. Returns whether the client gets the event."""
        final_events = self.endpoint.final_events
        if payload.strip() == DONE:
            self.done = True
        elif final_events or payload.find(b'_tokens"') >= 0:
            chunk = read_chunk(payload)
            self._note_usage(chunk)
            if self._hide_usage and chunk.usage and not chunk.choices:
                return False
            if isinstance(chunk.type, str) and chunk.type in final_events:
                self.done = True
        if self._has_first_token or not self.endpoint.is_preamble(payload):
            self._has_first_token = self.had_output = True
        return True

    def _note_usage(self, chunk: Chunk[Json]) -> None:
        usage = chunk.usage or chunk.meta_info
        if not usage and isinstance(chunk.message, UsageHolder):
            usage = chunk.message.usage
        if usage:
            new = usage.counts()
            old = self.counts
            self.counts = max(new[0], old[0]), max(new[1], old[1]), max(new[2], old[2])

    def _error_in(self, event: bytes, payload: bytes | None) -> EngineError | None:
        if payload is not None:
            return self.endpoint.error_in(payload)
        if not event.startswith(b"error:"):
            return None
        # Some servers give the error an `error:` line, which is no field of server-sent events.
        text = event.removeprefix(b"error:").strip()
        error = self.endpoint.error_in(b'{"error":%b}' % text)
        return (error or EngineError(500, {"message": text.decode(errors="replace")}))._replace(is_standard=False)
