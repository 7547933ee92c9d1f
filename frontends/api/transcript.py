"""What a stream has told its client so far. Events are kept raw, and parsed only when the answer is needed."""

from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from frontends.api.usage import Usage
from frontends.http import json_body
from frontends.http.sse import data_of, split_events

_RAW_BYTES = 32 * 2**10
# Typed events (/v1/messages, audio, images) whose streams say when they are over.
_TYPED_FAMILIES = ("message_", "content_block_", "transcript.", "speech.", "image_", "response.")
_PREAMBLE_TYPES = ("message_start", "content_block_start", "ping")
_LAST_TYPES = ("message_stop", ".text.done", ".audio.done", ".completed", "response.failed", "response.incomplete")


class _Choice(Struct, gc=False):
    index: int = 0
    text: str | None = None
    delta: dict[str, Any] | None = None
    finish_reason: Any = None


class _Meta(Struct, gc=False):
    finish_reason: Any = None


class _Event(Struct, gc=False):
    id: Any = None
    created: Any = None
    model: Any = None
    type: Any = None
    index: int = 0
    choices: list[_Choice] | None = None
    meta_info: _Meta | None = None
    usage: Usage | None = None


_event_decoder = msgspec.json.Decoder(_Event)


def _read(payload: bytes) -> _Event:
    try:
        return json_body.decode(_event_decoder, payload)
    except (ValueError, RecursionError):
        return _Event()


def is_preamble(payload: bytes) -> bool:
    """True for an event, such as a bare role, that some engines send before they have read the prompt."""
    event = _read(payload)
    if event.choices is None:
        return event.type in _PREAMBLE_TYPES
    return not any(
        choice.text
        or choice.finish_reason
        or any(value for name, value in (choice.delta or {}).items() if name != "role")
        for choice in event.choices
    )


def _parse(raw: bytes) -> list[_Event]:
    """An event that cannot be read comes back empty."""
    lines = b"\n" + raw
    with suppress(ValueError, RecursionError):  # Most streams are one line of JSON an event, and take one call.
        events = _event_decoder.decode_lines(lines.replace(b"\ndata:", b"\n"))
        if len(events) == lines.count(b"\ndata:"):
            return events
    return [_read(data) for event in split_events(raw) if (data := data_of(event)) and data.strip() != b"[DONE]"]


class Transcript:
    __slots__ = (
        "events",
        "identity",
        "text",
        "content_events",
        "reported_tokens",
        "plain",
        "_recording",
        "_raw",
        "_raw_bytes",
        "_open",
        "_finished",
    )

    def __init__(self) -> None:
        self._recording = True
        self._raw: list[bytes] = []
        self._raw_bytes = 0
        self.events = 0
        self.identity: dict[str, Any] = {}  # the first event's id, time and model
        self.text = bytearray()
        self.content_events = 0
        self.reported_tokens: int | None = None  # the engine's own count of `text`, where it gave one
        self.plain = True  # all that was said is in `text`
        self._open: set[int] = set()
        self._finished: set[int] = set()

    @property
    def size(self) -> int:
        return self._raw_bytes + len(self.text)

    def add(self, events: bytes) -> None:
        if self._recording:
            self._raw.append(events)
            self._raw_bytes = size = self._raw_bytes + len(events)
            if size > _RAW_BYTES:
                self.parse_buffered()

    def stop_recording(self) -> None:
        """For a generator's stream, which resumes from its own tokens and always ends in `[DONE]`."""
        self.forget_text()
        self._recording = False

    def parse_buffered(self) -> None:
        events = _parse(b"".join(self._raw))
        self._raw, self._raw_bytes = [], 0
        self.events += len(events)
        for event in events:
            self._note(event)
        if not self.plain:
            self.text.clear()

    def forget_text(self) -> None:
        self.plain = False
        self.parse_buffered()

    def is_finished(self, choices: int, tidy_end: bool) -> bool:
        """Whether every choice has ended. A stream of an unknown kind is judged by its HTTP end."""
        if not self._recording:
            return False
        self.parse_buffered()
        if self._open or self._finished:
            return self._open <= self._finished and len(self._finished) >= choices
        return tidy_end and self.events > 0

    def _note(self, event: _Event) -> None:
        if event.choices is None:
            self.plain = False
            if event.meta_info:
                (self._finished if event.meta_info.finish_reason else self._open).add(event.index)
            elif isinstance(event.type, str) and event.type.startswith(_TYPED_FAMILIES):
                (self._finished if event.type.endswith(_LAST_TYPES) else self._open).add(0)
            return
        if not self.identity:
            names = {"id": event.id, "created": event.created, "model": event.model}
            self.identity = {name: value for name, value in names.items() if value is not None}
        if not event.choices and not self._finished:
            self._open.add(0)
        for choice in event.choices:
            (self._finished if choice.finish_reason else self._open).add(choice.index)
            text = choice.text
            if delta := choice.delta:
                content = delta.pop("content", None)
                text = text or content
                if delta and any(value for name, value in delta.items() if name != "role"):
                    self.plain = False
            if text and isinstance(text, str):
                self.text += text.encode()
                self.content_events += 1
                self.reported_tokens = None
            elif text:
                self.plain = False
        if event.usage:
            self.reported_tokens = event.usage.completion_tokens
