"""The text of a conversation, without what agents change in it from one request to the next.

An agent moves its `cache_control` marks to the newest turn, and wraps a marked string in a list of one part. Claude
Code also opens its system text with a billing block that differs between requests. None of that reaches the model.
"""

import msgspec
from msgspec import Raw, Struct

from frontends.http import json_body

# Claude Code starts its system text with a block that changes on every request, and would defeat the prefix cache.
BILLING_BLOCK = "x-anthropic-billing-header"
# Reading runs on the event loop, for a time that goes by the number of objects.
_MAX_OBJECTS = 2**16
_ABSENT = Raw()


class _Block(Struct, gc=False):
    """A message, or a part of one, of chat completions or of Messages."""

    role: str = ""
    content: "str | list[_Block] | None" = None
    text: str | None = None
    thinking: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    name: str | None = None
    # Tool calls and media, which no agent rewrites.
    tool_calls: Raw = _ABSENT
    input: Raw = _ABSENT
    source: Raw = _ABSENT
    image_url: Raw = _ABSENT
    video_url: Raw = _ABSENT
    audio_url: Raw = _ABSENT
    input_audio: Raw = _ABSENT
    file: Raw = _ABSENT


_decoder: "msgspec.json.Decoder[str | list[_Block]]" = msgspec.json.Decoder(str | list[_Block])
_raw_turns_decoder = msgspec.json.Decoder(list[Raw])
_message_decoder = msgspec.json.Decoder(_Block)


def stable_text(turns: bytes) -> bytes:
    """`turns` is the JSON of `messages` or `system`. It comes back as it is if it cannot be read."""
    if len(turns) > _MAX_OBJECTS and turns.count(b"{") > _MAX_OBJECTS:
        return turns
    pieces: list[bytes | Raw] = []
    try:
        _add(json_body.decode(_decoder, turns), pieces)
    except (ValueError, RecursionError):
        return turns
    return b"\n".join(pieces)


def opening(turns: bytes) -> tuple[bytes, bool]:
    """The user's messages before the first answer, which a conversation always repeats, and whether more follow."""
    pieces: list[bytes | Raw] = []
    try:
        for turn in json_body.decode(_raw_turns_decoder, turns):
            message = json_body.decode(_message_decoder, bytes(turn))
            if message.role == "user":
                _add(message.content or "", pieces)
            elif pieces and message.role not in ("system", "developer"):
                return b"\n".join(pieces), True
    except (ValueError, RecursionError):
        return turns, False
    return b"\n".join(pieces), False


def _add(content: str | list[_Block], pieces: list[bytes | Raw]) -> None:
    if isinstance(content, str):
        pieces.append(content.encode())
        return
    for block in content:
        if label := block.role or block.name:
            pieces.append(label.encode())
        if thoughts := block.thinking or block.reasoning or block.reasoning_content:
            pieces.append(thoughts.encode())
        if block.text and not block.text.startswith(BILLING_BLOCK):
            pieces.append(block.text.encode())
        if block.content:
            _add(block.content, pieces)
        if call := block.tool_calls or block.input:
            pieces.append(call)
        elif media := (
            block.source or block.image_url or block.video_url or block.audio_url or block.input_audio or block.file
        ):
            pieces.append(media)
