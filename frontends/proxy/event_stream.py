"""Checks a reply's events on their way to the client, across every leg that contributes to it. No I/O.

An ordinary event costs a few substring searches. Only one that may hold usage, an error or the end is parsed.
"""

import json
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct

from frontends.api.transcript import Transcript, is_preamble
from frontends.api.usage import UNREPORTED, Counts, Usage
from frontends.http import json_body
from frontends.http.sse import SseFramer, data_of, event_of, split_events

MAX_EVENT_BYTES = 64 * 2**20
_EVENT_ENDS = (b"\n\n", b"\r\n\r\n")
_DATA = ord("d")


class _Message(Struct, gc=False):
    usage: Usage | None = None


class _Notable(Struct, gc=False):
    choices: list[msgspec.Raw] | None = None
    usage: Usage | None = None
    meta_info: Usage | None = None
    message: _Message | str | None = None
    object: Any = None
    error: Any = None


_notable_decoder = msgspec.json.Decoder(_Notable)


class EventStream:
    __slots__ = (
        "transcript",
        "counts",
        "done",
        "heard",
        "error",
        "error_status",
        "_hide_usage",
        "_framer",
        "_rewrite",
        "_flowing",
        "_can_pass_through",
    )

    def __init__(self, hide_usage: bool) -> None:
        self.transcript = Transcript()
        self.counts: Counts = UNREPORTED
        self.done = False  # `[DONE]` has passed
        self._hide_usage = hide_usage
        self.next_leg(None)

    def next_leg(self, rewrite: Callable[[bytes], bytes] | None) -> None:
        """Drops any half event. `rewrite` fits each of the new leg's events to those already sent."""
        self._framer = SseFramer()
        self._rewrite = rewrite
        self._flowing = False  # this leg has given its first token
        self._can_pass_through = False  # and its next bytes begin an event that needs no rewriting
        self.heard = False  # the last `feed` held output
        self.error: bytes | None = None  # the engine's error event and what followed it, not yet passed on
        self.error_status = 0

    def try_passthrough(self, data: bytes) -> bool:
        """Takes whole events of a flowing stream that hold only output, and so can go on as they are. Else `feed`."""
        if (
            self._can_pass_through
            and data.endswith(_EVENT_ENDS)
            and data[0] == _DATA
            # `in` would first try each needle as an integer, and raise and drop an exception.
            and data.find(b'_tokens"') == data.find(b'"error"') == data.find(b"[DONE]") == -1
        ):
            self.transcript.add(data)
            return True
        return False

    def feed(self, data: bytes) -> bytes:
        """Returns what the client gets now."""
        data = self._inspect(data)
        self.transcript.add(data)
        return data

    @property
    def overflowed(self) -> bool:
        return len(self._framer.pending) > MAX_EVENT_BYTES

    def last_event(self) -> bytes:
        """At a tidy end, a final event that lacks only its blank line."""
        data = data_of(bytes(self._framer.pending))
        try:
            if not data or (data.strip() != b"[DONE]" and not isinstance(json.loads(data), dict)):
                return b""
        except (ValueError, RecursionError):
            return b""
        return self.feed(b"\n" if self._framer.pending.endswith(b"\n") else b"\n\n")

    def _inspect(self, data: bytes) -> bytes:
        framer = self._framer
        events = split_events(framer.feed(data))
        self.heard = False
        passed = []
        for position, event in enumerate(events):
            payload = data_of(event)
            if b"error" in event and (error := _error_in(event, payload)):
                self.error_status, event = error
                self.error = b"".join((event, *events[position + 1 :]))
                break
            if payload is not None:
                if self._rewrite:
                    event = self._rewrite(event)
                    payload = data_of(event) or b""
                if b'_tokens"' in payload and self._is_only_usage(payload) and self._hide_usage:
                    continue
                self.done = self.done or payload.strip() == b"[DONE]"
                self.heard = self._flowing = self._flowing or not is_preamble(payload)
            passed.append(event)
        self._can_pass_through = self._flowing and not (self.done or self._rewrite or framer.pending or framer.after_cr)
        return b"".join(passed)

    def _is_only_usage(self, payload: bytes) -> bool:
        """Also takes note of any usage."""
        event = _notable(payload)
        usage = event.usage or event.meta_info or (event.message.usage if isinstance(event.message, _Message) else None)
        if usage:
            new, old = usage.counts(), self.counts
            self.counts = max(new[0], old[0]), max(new[1], old[1]), max(new[2], old[2])
        return bool(event.usage and not event.choices)


def _notable(payload: bytes) -> _Notable:
    try:
        return json_body.decode(_notable_decoder, payload)
    except (ValueError, RecursionError):
        return _Notable()


def _error_in(event: bytes, payload: bytes | None) -> tuple[int, bytes] | None:
    """An error event's status, and the event in a form that OpenAI clients raise."""
    if payload is None and event.startswith(b"error:"):  # older llama.cpp
        bare = event[6:].strip()
    elif (notable := _notable(payload or b"")).object == "error" and not notable.error:  # older vLLM and SGLang
        bare = b" ".join((payload or b"").splitlines())
    elif notable.error:
        error = notable.error if isinstance(notable.error, dict) else {}
        if type(code := error.get("code")) is int and 400 <= code < 600:
            return code, event
        return 400 if error.get("type") in ("invalid_request_error", "BadRequestError") else 500, event
    else:
        return None
    wrapped = b'{"error":%b}' % bare
    return _error_in(event_of(wrapped), wrapped) or (500, event)
