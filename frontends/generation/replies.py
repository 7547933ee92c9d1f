"""OpenAI's two reply formats, whole and as events."""

import time
from abc import ABC, abstractmethod
from typing import Any

import msgspec
from msgspec import Raw

from frontends.generation.text.detokenizer import Pieces
from frontends.generation.text.parser import CallPart, ReplyParts
from ipc.generation.messages import Logprobs

_encode = msgspec.json.Encoder().encode
_IMPOSSIBLE = -9999.0  # JSON has no infinity, and this is what OpenAI writes.


# A token's log-probabilities, as its format keeps them. The bulk is JSON already, since encoding a long reply's all
# at once would stall other streams.
Scored = tuple[Any, ...]


class Format(ABC):
    _ID_PREFIX: str
    _WHOLE: str
    _CHUNK: str
    # What surrounds the text in a plain event's choice.
    _BEFORE_TEXT: bytes
    _AFTER_TEXT: bytes

    def __init__(self, request_id: int, model: str, pieces: Pieces) -> None:
        self._pieces = pieces
        self._head = {
            "id": f"{self._ID_PREFIX}-{request_id}",
            "object": self._CHUNK,
            "created": int(time.time()),
            "model": model,
        }
        self._event_start = b"data: " + _encode(self._head)[:-1] + b',"choices":['

    def plain_event(self, index: int) -> tuple[bytes, bytes]:
        """Nearly every event is these bytes around a JSON string."""
        return (
            b'%b{"index":%d,%b' % (self._event_start, index, self._BEFORE_TEXT),
            self._AFTER_TEXT + b',"logprobs":null,"finish_reason":null}]}\n\n',
        )

    def opening_event(self, index: int) -> bytes:
        return b""

    def event(self, choice: dict[str, Any]) -> bytes:
        return self._event_start + _encode(choice) + b"]}\n\n"

    def closing_events(self, usage: dict[str, Any]) -> bytes:
        return self._event_start + b'],"usage":' + _encode(usage) + b"}\n\ndata: [DONE]\n\n"

    def whole(self, choices: list[dict[str, Any]], usage: dict[str, Any]) -> bytes:
        return _encode({**self._head, "object": self._WHOLE, "choices": choices, "usage": usage})

    def choice(
        self, index: int, parts: ReplyParts, scored: list[Scored] | None, finish_reason: str | None, *, whole: bool
    ) -> dict[str, Any]:
        logprobs = None if scored is None else self._logprobs(scored)
        return {"index": index, **self._content(parts, whole), "logprobs": logprobs, "finish_reason": finish_reason}

    @abstractmethod
    def score(self, token: int, logprobs: Logprobs, offset: int) -> Scored:
        """`offset` is that of the token's text, in characters."""

    @abstractmethod
    def _content(self, parts: ReplyParts, whole: bool) -> dict[str, Any]: ...

    @abstractmethod
    def _logprobs(self, scored: list[Scored]) -> dict[str, Any]: ...


class ChatFormat(Format):
    _ID_PREFIX = "chatcmpl"
    _WHOLE = "chat.completion"
    _CHUNK = "chat.completion.chunk"
    _BEFORE_TEXT = b'"delta":{"content":'
    _AFTER_TEXT = b"}"

    def opening_event(self, index: int) -> bytes:
        before, after = self.plain_event(index)
        return before + b'"","role":"assistant"' + after

    def score(self, token: int, logprobs: Logprobs, offset: int) -> Scored:
        others = list(map(self._entry, logprobs.top_tokens, logprobs.top_logprobs))
        return (Raw(_encode({**self._entry(token, logprobs.logprob), "top_logprobs": others})),)

    def _content(self, parts: ReplyParts, whole: bool) -> dict[str, Any]:
        text = "".join(parts.content)
        fields: dict[str, Any] = {}
        if parts.reasoning:  # Clients know it by either name.
            fields = dict.fromkeys(("reasoning", "reasoning_content"), "".join(parts.reasoning))
        if parts.calls:
            fields["tool_calls"] = [_call(call, whole) for call in parts.calls]
        if whole:
            content = text or (None if parts.calls else "")
            return {"message": {"role": "assistant", "content": content, "refusal": None, **fields}}
        return {"delta": {"content": text, **fields} if text or not fields else fields}

    def _logprobs(self, scored: list[Scored]) -> dict[str, Any]:
        return {"content": [entry for (entry,) in scored]}

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        piece = self._pieces[token]
        return {"token": piece.label, "logprob": max(_IMPOSSIBLE, logprob), "bytes": list(piece.data)}


def _call(part: CallPart, whole: bool) -> dict[str, Any]:
    arguments = "".join(part.arguments)
    if not part.id:
        return {"index": part.index, "function": {"arguments": arguments}}
    call = {"id": part.id, "type": "function", "function": {"name": part.name, "arguments": arguments}}
    return call if whole else {"index": part.index, **call}


class CompletionFormat(Format):
    _ID_PREFIX = "cmpl"
    _WHOLE = "text_completion"
    _CHUNK = "text_completion"
    _BEFORE_TEXT = b'"text":'
    _AFTER_TEXT = b""
    _COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")

    def score(self, token: int, logprobs: Logprobs, offset: int) -> Scored:
        # The sampled token is always among the alternatives.
        pairs = [*zip(logprobs.top_tokens, logprobs.top_logprobs, strict=True), (token, logprobs.logprob)]
        others = {self._pieces[other].label: max(_IMPOSSIBLE, logprob) for other, logprob in pairs}
        return self._pieces[token].label, max(_IMPOSSIBLE, logprobs.logprob), Raw(_encode(others)), offset

    def _content(self, parts: ReplyParts, whole: bool) -> dict[str, Any]:
        return {"text": "".join(parts.content)}

    def _logprobs(self, scored: list[Scored]) -> dict[str, Any]:
        return {name: [entry[column] for entry in scored] for column, name in enumerate(self._COLUMNS)}
