"""Checks a reply's events on their way to the client, across every leg that contributes to it. No I/O.

An ordinary event costs a few substring searches. Only one that may hold usage, an error or the end is parsed.
"""

import json
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct

from frontends.lifecycle.sse import EventCutter, data_of, split_events
from frontends.lifecycle.transcript import Transcript
from frontends.lifecycle.usage import UNREPORTED, Counts, Usage

MAX_EVENT_BYTES = 64 * 2**20
_RAW_BYTES = 32 * 2**10
_EVENT_ENDS = (b"\n\n", b"\r\n\r\n")
_COMMENT = ord(":")


class _Message(Struct, gc=False):
    usage: Usage | None = None


class _Notable(Struct, gc=False):
    choices: list[msgspec.Raw] | None = None
    usage: Usage | None = None
    meta_info: Usage | None = None
    message: _Message | str | None = None
    error: Any = None


_decode_notable = msgspec.json.Decoder(_Notable).decode


class EventStream:
    __slots__ = (
        "transcript",
        "counts",
        "done",
        "heard",
        "error",
        "error_status",
        "_hide_usage",
        "_cutter",
        "_rewrite",
        "_careful",
    )

    def __init__(self, hide_usage: bool) -> None:
        self.transcript = Transcript()
        self.counts: Counts = UNREPORTED
        self.done = False  # `[DONE]` has passed
        self._hide_usage = hide_usage
        self.next_leg(None)

    def next_leg(self, rewrite: Callable[[bytes], bytes] | None) -> None:
        """Drops any half event. `rewrite` fits each of the new leg's events to those already sent."""
        self._cutter = EventCutter()
        self._rewrite = rewrite
        self._careful = rewrite is not None
        self.heard = False  # the last `feed` held an event with data
        self.error: bytes | None = None  # the engine's error event and what followed it, not yet passed on
        self.error_status = 0

    def feed(self, data: bytes) -> bytes:
        """Returns what the client gets now."""
        if (
            self._careful
            or not data.endswith(_EVENT_ENDS)
            or data[0] == _COMMENT
            or b'_tokens"' in data
            or b'"error"' in data
            or b"[DONE]" in data
        ):
            data = self._inspect(data)
        else:
            self.heard = True
        raw = self.transcript.raw
        raw += data
        if len(raw) > _RAW_BYTES:
            self.transcript.digest()
        return data

    @property
    def overflowed(self) -> bool:
        return len(self._cutter.pending) > MAX_EVENT_BYTES

    def last_event(self) -> bytes:
        """At a tidy end, a final event that lacks only its blank line."""
        data = data_of(bytes(self._cutter.pending))
        try:
            if not data or (data.strip() != b"[DONE]" and not isinstance(json.loads(data), dict)):
                return b""
        except (ValueError, RecursionError):
            return b""
        return self.feed(b"\n" if self._cutter.pending.endswith(b"\n") else b"\n\n")

    def _inspect(self, data: bytes) -> bytes:
        cutter = self._cutter
        events = split_events(cutter.feed(data))
        self._careful = bool(self._rewrite or cutter.pending or cutter.after_cr)
        self.heard = False
        passed = []
        for position, event in enumerate(events):
            if self._rewrite:
                event = self._rewrite(event)
            payload = data_of(event)
            if payload is None:
                passed.append(event)
            elif self._passes(payload):
                self.heard = True
                passed.append(event)
            elif self.error_status:
                self.error = b"".join(events[position:])
                break
        return b"".join(passed)

    def _passes(self, payload: bytes) -> bool:
        if payload.strip() == b"[DONE]":
            self.done = True
        if b'_tokens"' not in payload and b'"error"' not in payload:
            return True
        try:
            event = _decode_notable(payload)
        except (ValueError, RecursionError):
            return True
        if event.error:
            code = event.error.get("code") if isinstance(event.error, dict) else None
            self.error_status = code if type(code) is int and 400 <= code < 600 else 500
            return False
        usage = event.usage or event.meta_info or (event.message.usage if isinstance(event.message, _Message) else None)
        if usage:
            new, old = usage.counts(), self.counts
            self.counts = max(new[0], old[0]), max(new[1], old[1]), max(new[2], old[2])
        return not (self._hide_usage and event.usage and not event.choices)
