"""What Fleet reads of a worker's output. A whole reply and a stream's event share one shape, the chunk."""

import re
from contextlib import suppress
from typing import Any, Generic, Literal, TypeVar

import msgspec
from msgspec import Struct

from frontends.api.usage import Usage, UsageHolder
from frontends.http import json_body
from frontends.http.sse import DONE, data_of, event_of, split_events

Json = dict[str, Any]
# The relay reads a delta as a map, to see every field that it has. A translation reads it as a `ChatMessage`.
Delta = TypeVar("Delta")


class Function(Struct, gc=False):
    name: str | None = None
    arguments: str | Json | None = None  # Some engines give a whole call's arguments as an object.


class ToolCall(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: Function | None = None


class ChatMessage(Struct, gc=False):
    content: str | None = None
    refusal: str | None = None
    # Engines use either of these two names.
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None


class Choice(Struct, Generic[Delta], gc=False):
    index: int = 0
    text: Any = None
    delta: Delta | None = None
    message: Delta | None = None
    logprobs: msgspec.Raw = msgspec.Raw()
    finish_reason: Any = None
    # The stop string or token that ended the choice, under either name.
    stop_reason: Any = None
    matched_stop: Any = None


class Chunk(Struct, Generic[Delta], gc=False):
    id: Any = None
    created: Any = None
    model: Any = None
    choices: list[Choice[Delta]] | None = None
    usage: Usage | None = None
    error: Any = None
    # Typed events, such as those of /v1/messages.
    type: Any = None
    message: UsageHolder | str | None = None
    delta: Any = None
    content_block: Any = None
    # /generate.
    index: int = 0
    meta_info: Usage | None = None


class TextDelta(Struct, gc=False, forbid_unknown_fields=True):
    role: str | None = None
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    # Some engines put these in every event.
    tool_calls: None = None
    refusal: None = None


class TextChoice(Struct, gc=False):
    delta: TextDelta
    index: Literal[0] = 0
    text: None = None
    finish_reason: str | None = None


class _TextChunk(Struct, gc=False):
    choices: tuple[TextChoice]
    usage: None = None


_decoder = msgspec.json.Decoder(Chunk[Json])
_text_decoder = msgspec.json.Decoder(_TextChunk)
_DONE_EVENT = event_of(DONE)
_EVENT_NAME = re.compile(rb"\nevent:[^\r\n]*")


def read_chunk(data: bytes) -> Chunk[Json]:
    """A chunk that cannot be read comes back empty."""
    try:
        return json_body.decode(_decoder, data)
    except (ValueError, RecursionError):
        return Chunk()


def read_text_choices(events: bytes) -> list[TextChoice] | None:
    """A quicker reading, for a chat's events that hold only one choice's reasoning or text. None for any others."""
    lines = b"\n" + events.removesuffix(_DONE_EVENT)
    try:
        chunks = _text_decoder.decode_lines(lines.replace(b"\ndata:", b"\n"))
    except (ValueError, RecursionError):
        return None
    return [chunk.choices[0] for chunk in chunks] if len(chunks) == lines.count(b"\ndata:") else None


def read_chunks(events: bytes) -> list[Chunk[Json]]:
    """The chunks of any number of whole events."""
    lines = b"\n" + events.removesuffix(_DONE_EVENT)
    if events.startswith(b"event:"):
        lines = _EVENT_NAME.sub(b"", lines)
    # Most streams have one line of JSON for each event, and are read in one call.
    with suppress(ValueError, RecursionError):
        chunks = _decoder.decode_lines(lines.replace(b"\ndata:", b"\n"))
        if len(chunks) == lines.count(b"\ndata:"):
            return chunks
    return [read_chunk(data) for event in split_events(events) if (data := data_of(event)) and data.strip() != DONE]
