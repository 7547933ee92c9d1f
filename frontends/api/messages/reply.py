"""Turns a chat completion, whole or streamed, into a message. No I/O."""

import json
from dataclasses import dataclass, field

import msgspec

from frontends.api.chunks import ChatMessage, Choice, Json, ToolCall
from frontends.api.errors import ApiError
from frontends.api.messages.transcript import MessagesTranscript
from frontends.api.transcript import Transcript
from frontends.api.translation import read_completion, read_completions
from frontends.api.usage import Usage
from frontends.http import json_body
from frontends.http.sse import named_event

_encode = msgspec.json.Encoder().encode
_STOP_REASONS = {"length": "max_tokens", "content_filter": "refusal"}
_DELTA_START = (
    b'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,"delta":{"type":"%b_delta","%b":'
)


@dataclass
class _Call:
    id: str
    name: str = ""
    arguments: list[str] = field(default_factory=list)


class MessageFilter:
    """A `ReplyFilter`. Tool calls come last and whole, since chat may interleave them and a message may not."""

    def __init__(self, request_id: int, model: str, sent: Transcript | None) -> None:
        """`sent`: the client has the start of the message, from an engine that wrote it in this API."""
        self._request_id = request_id
        self._model = model
        self._started = False
        self._ended = False
        self._blocks = 0
        self._open_block = ""
        self._calls: list[_Call] = []
        self._call_by_index: dict[int | None, _Call] = {}
        self._finish_reason: object = None
        self._stop_sequence: str | None = None
        self._usage = Usage()
        if isinstance(sent, MessagesTranscript) and sent.events:
            self._started = True
            self._blocks = sent.blocks
            self._open_block = sent.open_block
        self._delta_start = self._start_of_delta()

    def events(self, events: bytes) -> bytes:
        translated = b""
        for chunk in read_completions(events):
            for choice in chunk.choices or ():
                if delta := choice.delta:
                    if thinking := delta.reasoning_content or delta.reasoning:
                        translated += self._delta("thinking", thinking)
                    if text := delta.content or delta.refusal:
                        translated += self._delta("text", text)
                    if delta.tool_calls:
                        self._gather(delta.tool_calls)
                if choice.finish_reason:
                    self._note_finish(choice)
            if chunk.usage:
                self._usage = chunk.usage
        return translated

    def end(self) -> bytes:
        if self._ended:
            return b""
        self._ended = True
        tool_uses = self._tool_uses()
        events = []
        for block in tool_uses:
            events.append(self._open(block | {"input": {}}))
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
            events.append(_event("content_block_delta", index=self._blocks - 1, delta=delta))
        events += self._start(), self._close()
        events.append(_event("message_delta", delta=self._stop(tool_uses), usage=self._token_counts()))
        return b"".join(events) + _event("message_stop")

    def reply(self, body: bytes) -> bytes:
        completion = read_completion(body)
        if not completion.choices:
            raise ApiError(502, "The worker's reply has no choice.", code="worker_failed")
        choice = completion.choices[0]
        message = choice.message or ChatMessage()
        self._usage = completion.usage or Usage()
        self._note_finish(choice)
        self._gather([msgspec.structs.replace(call, index=at) for at, call in enumerate(message.tool_calls or ())])
        content = []
        if thinking := message.reasoning_content or message.reasoning:
            content.append(_block("thinking", thinking))
        if text := message.content or message.refusal:
            content.append(_block("text", text))
        tool_uses = self._tool_uses()
        whole = self._message(content + tool_uses) | self._stop(tool_uses)
        # Only the slower `json` can write the lone surrogates that a call's input may hold.
        return json.dumps(whole).encode() if tool_uses else _encode(whole)

    # Events.

    def _delta(self, kind: str, text: str) -> bytes:
        opening = b"" if kind == self._open_block else self._open(_block(kind, ""))
        return b"%b%b%b}}\n\n" % (opening, self._delta_start, _encode(text))

    def _start_of_delta(self) -> bytes:
        kind = self._open_block.encode()
        return _DELTA_START % (self._blocks - 1, kind, kind)

    def _start(self) -> bytes:
        """The message starts with its first output, so that an earlier failure leaves the client with nothing."""
        if self._started:
            return b""
        self._started = True
        return _event("message_start", message=self._message([]))

    def _open(self, block: Json) -> bytes:
        events = self._start() + self._close() + _event("content_block_start", index=self._blocks, content_block=block)
        self._blocks += 1
        self._open_block = block["type"]
        self._delta_start = self._start_of_delta()
        return events

    def _close(self) -> bytes:
        if not self._open_block:
            return b""
        self._open_block = ""
        return _event("content_block_stop", index=self._blocks - 1)

    # What events and whole replies share.

    def _message(self, content: list[Json]) -> Json:
        return {
            "id": f"msg_{self._request_id}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._token_counts(),
        }

    def _gather(self, parts: list[ToolCall]) -> None:
        for part in parts:
            call = self._call_by_index.get(part.index)
            function = part.function
            # Some engines give every call the same index, and only a new id and name tell them apart.
            if call is None or (part.id and part.id != call.id and call.name and function and function.name):
                call = self._call_by_index[part.index] = _Call(
                    part.id or f"toolu_{self._request_id}_{len(self._calls)}"
                )
                self._calls.append(call)
            if function:
                call.name = call.name or function.name or ""
                arguments = function.arguments
                call.arguments.append(json.dumps(arguments) if isinstance(arguments, dict) else arguments or "")

    def _note_finish(self, choice: Choice[ChatMessage]) -> None:
        self._finish_reason = choice.finish_reason
        matched = choice.stop_reason or choice.matched_stop
        self._stop_sequence = matched if isinstance(matched, str) else None

    def _tool_uses(self) -> list[Json]:
        """Leaves out a call that a limit cut short, since a client might run it. Raises for any other broken call."""
        was_cut = self._finish_reason == "length" or self._stop_sequence is not None
        blocks = []
        for call in self._calls:
            may_be_cut = was_cut and call is self._calls[-1]
            arguments = "".join(call.arguments).strip() or ("" if may_be_cut else "{}")
            if (tool_input := parse_input(arguments)) is not None:
                blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": tool_input})
            elif not may_be_cut:
                message = f"The model called {call.name[:100]!r} with arguments that are not a JSON object."
                raise ApiError(502, message, code="invalid_tool_call")
        return blocks

    def _stop(self, tool_uses: list[Json]) -> Json:
        reason = _STOP_REASONS.get(str(self._finish_reason))
        if reason is None and self._stop_sequence and not tool_uses:
            return {"stop_reason": "stop_sequence", "stop_sequence": self._stop_sequence}
        return {"stop_reason": reason or ("tool_use" if tool_uses else "end_turn"), "stop_sequence": None}

    def _token_counts(self) -> Json:
        prompt, cached, completion = (max(count, 0) for count in self._usage.counts())
        return {
            "input_tokens": max(prompt - cached, 0),
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": completion,
        }


class TokenCountFilter(MessageFilter):
    """Reads a prompt's length from the usage of a completion."""

    def reply(self, body: bytes) -> bytes:
        usage = read_completion(body).usage
        if usage is None or usage.prompt_tokens is None:
            raise ApiError(501, "The worker reports no usage, so it cannot count tokens.")
        return token_count_reply(usage.prompt_tokens)


def token_count_reply(tokens: int) -> bytes:
    return _encode({"input_tokens": tokens})


def parse_input(arguments: str) -> Json | None:
    """A tool call's arguments; None unless they are a whole JSON object."""
    try:
        parsed = json.loads(arguments)
        json_body.check_depth([parsed])
        json.dumps(parsed, allow_nan=False)  # Clients in other languages read no NaN or Infinity.
    except (ValueError, RecursionError):
        return None
    return parsed if isinstance(parsed, dict) else None


def _block(kind: str, text: str) -> Json:
    return {"type": kind, kind: text} | ({"signature": ""} if kind == "thinking" else {})


def _event(kind: str, **fields: object) -> bytes:
    return named_event(kind, _encode({"type": kind, **fields}))
