"""OpenAI's two reply formats, whole and as events."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec

from frontends.generation.scores import Scored, Scores
from frontends.generation.text.detokenizer import Pieces
from frontends.generation.text.parser import CallPart, ReplyParts

_encode = msgspec.json.Encoder().encode
_IMPOSSIBLE = -9999.0  # JSON has no infinity, and this is what OpenAI writes.

# The lists of a choice's `logprobs`, each with what makes a token's entry.
_Columns = dict[str, Callable[[Scored], object]]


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

    def event(self, choice: dict[str, Any], scores: list[Scored] | None) -> bytes:
        logprobs = None
        if scores is not None:
            logprobs = {name: list(map(entry_of, scores)) for name, entry_of in self._columns().items()}
        return self._event_start + _encode(choice | {"logprobs": logprobs}) + b"]}\n\n"

    def closing_events(self, usage: dict[str, Any]) -> bytes:
        return self._event_start + b'],"usage":' + _encode(usage) + b"}\n\ndata: [DONE]\n\n"

    def whole(self, choices: Iterable[tuple[dict[str, Any], Scores | None]], usage: dict[str, Any]) -> Iterator[bytes]:
        """The reply in pieces, each of which is quick to make, since log-probabilities can come to gigabytes."""
        yield _encode({**self._head, "object": self._WHOLE})[:-1] + b',"choices":['
        for index, (choice, scores) in enumerate(choices):
            yield b'%b%b,"logprobs":' % (b"," if index else b"", _encode(choice)[:-1])
            yield from (b"null",) if scores is None else self._whole_logprobs(scores)
            yield b"}"
        yield b'],"usage":%b}' % _encode(usage)

    def choice(self, index: int, parts: ReplyParts, finish_reason: str | None, *, whole: bool) -> dict[str, Any]:
        """All of it but its `logprobs`."""
        return {"index": index, **self._content(parts, whole), "finish_reason": finish_reason}

    def _whole_logprobs(self, scores: Scores) -> Iterator[bytes]:
        for place, (name, entry_of) in enumerate(self._columns().items()):
            yield b'%b"%b":[' % (b"," if place else b"{", name.encode())
            for number, batch in enumerate(scores.batches()):
                yield (b"," if number else b"") + _encode(list(map(entry_of, batch)))[1:-1]
            yield b"]"
        yield b"}"

    @abstractmethod
    def _content(self, parts: ReplyParts, whole: bool) -> dict[str, Any]: ...

    @abstractmethod
    def _columns(self) -> _Columns: ...


class ChatFormat(Format):
    _ID_PREFIX = "chatcmpl"
    _WHOLE = "chat.completion"
    _CHUNK = "chat.completion.chunk"
    _BEFORE_TEXT = b'"delta":{"content":'
    _AFTER_TEXT = b"}"

    def opening_event(self, index: int) -> bytes:
        before, after = self.plain_event(index)
        return before + b'"","role":"assistant"' + after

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

    def _columns(self) -> _Columns:
        return {"content": self._with_alternatives}

    def _with_alternatives(self, scored: Scored) -> dict[str, Any]:
        token, logprobs, _ = scored
        others = list(map(self._entry, logprobs.top_tokens, logprobs.top_logprobs))
        return {**self._entry(token, logprobs.logprob), "top_logprobs": others}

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

    def _content(self, parts: ReplyParts, whole: bool) -> dict[str, Any]:
        return {"text": "".join(parts.content)}

    def _columns(self) -> _Columns:
        return {
            "tokens": lambda scored: self._pieces[scored.token].label,
            "token_logprobs": lambda scored: max(_IMPOSSIBLE, scored.logprobs.logprob),
            "top_logprobs": self._alternatives,
            "text_offset": lambda scored: scored.offset,
        }

    def _alternatives(self, scored: Scored) -> dict[str, float]:
        """The sampled token is always among them."""
        token, logprobs, _ = scored
        pairs = [*zip(logprobs.top_tokens, logprobs.top_logprobs, strict=True), (token, logprobs.logprob)]
        return {self._pieces[other].label: max(_IMPOSSIBLE, logprob) for other, logprob in pairs}
