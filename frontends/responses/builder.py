"""Builds a response, and the events that stream it, from a chat completion. No I/O.

Text and reasoning stream as they come. Calls are put out only once the reply has ended, because agents run a call,
and keep it in their history, as soon as it is marked as done, whatever its status.
"""

import secrets
import sys
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
from msgspec import Raw

from frontends.api.chunks import ChatMessage, Chunk, Json, ToolCall
from frontends.api.errors import CONTEXT_OVERFLOW, ApiError
from frontends.api.translation import logprobs_of
from frontends.api.usage import Usage, UsageDetails
from frontends.http.sse import named_event
from frontends.responses.items import item_id
from frontends.responses.tools import Tool, find_tool, is_truncated, parse_arguments

# The events that end a response repeat its output four times. Past this size, that is too slow for the event loop.
LARGE_OUTPUT_BYTES = 2**20
_PIECE_BYTES = 96  # what a small object takes beside its content
_ITEM_BYTES = 1024
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
# For each kind of content part: the type of its item, and the field that holds its text.
_PARTS = {
    "output_text": ("message", "text"),
    "refusal": ("message", "refusal"),
    "reasoning_text": ("reasoning", "text"),
}
# For each type of call whose input is streamed: the middle of its events' names, and the field that holds the input.
_CALL_INPUTS = {
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}


@dataclass(slots=True)
class _OpenText:
    kind: str  # of its content part
    item: Json
    place: Json  # the fields that locate it in an event
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Raw] = field(default_factory=list)


@dataclass(slots=True)
class _Call:
    id: str
    name: str
    pieces: list[str] = field(default_factory=list)


class Ending(NamedTuple):
    """A response in its last state."""

    status: str
    error: Json | None
    body: bytes

    @classmethod
    def of(cls, response: Json) -> "Ending":
        return cls(response["status"], response["error"], msgspec.json.encode(response))


def failed(response: Json, error: ApiError) -> Json:
    """Codex retries `server_error` and `rate_limit_exceeded`, and compacts its history after an overflow."""
    if error.code == CONTEXT_OVERFLOW:
        code = CONTEXT_OVERFLOW
    elif error.status == 429:
        code = "rate_limit_exceeded"
    else:
        code = "invalid_prompt" if error.status < 500 else "server_error"
    return response | {"status": "failed", "completed_at": None, "error": {"code": code, "message": error.message}}


class ResponseBuilder:
    def __init__(self, response: Json, tools: dict[str, Tool], *, streaming: bool) -> None:
        self.response = response  # as it began
        self.streaming = streaming
        self.output_bytes = 0  # the memory that the output takes, roughly
        self.sequence = 0  # the number of the next event
        self._tools = tools
        self._events: list[bytes] = []
        self._output: list[Json] = []
        self._text: _OpenText | None = None
        self._calls: list[_Call] = []
        self._call_at: dict[int, _Call] = {}
        self._finish_reason: str | None = None
        self._answered = False
        self._usage: Usage | None = None
        if response["background"]:
            self._emit("created", response=response | {"status": "queued"})
            self._emit("queued", response=response | {"status": "queued"})
        else:
            self._emit("created", response=response)
        self._emit("in_progress", response=response)

    def mute(self) -> None:
        """Nobody reads the events any more."""
        self.streaming = False
        self._events.clear()

    def take_events(self) -> bytes:
        return b"".join(self.take_pieces())

    def take_pieces(self) -> list[bytes]:
        """Like `take_events`, with no copy."""
        pieces = self._events
        self._events = []
        return pieces

    def add_pieces(self, pieces: list[bytes], sequence: int) -> None:
        """Goes on after the events that a copy of this builder has written."""
        self.sequence = sequence
        if self.streaming:
            self._events += pieces

    def feed(self, completion: Chunk[ChatMessage]) -> None:
        self._usage = completion.usage or self._usage
        if not completion.choices:
            return
        choice = completion.choices[0]
        self._answered = True
        if choice.finish_reason and isinstance(choice.finish_reason, str):
            self._finish_reason = choice.finish_reason
        message = choice.delta or choice.message
        if message is None:
            return
        if reasoning := message.reasoning_content or message.reasoning:
            self._add_text("reasoning_text", reasoning, [])
        logprobs = [_logprob(entry) for entry in entries] if (entries := logprobs_of(choice)) else []
        if message.content or (logprobs and self._text and self._text.kind == "output_text"):
            self._add_text("output_text", message.content or "", logprobs)
        if message.refusal:
            self._add_text("refusal", message.refusal, [])
        if message.tool_calls:
            for position, call in enumerate(message.tool_calls):
                self._add_call(call.index if choice.delta and call.index is not None else position, call)

    def report_progress(self) -> None:
        """An event that changes nothing. Some clients take its response for their own, so it holds the output."""
        self._emit("in_progress", response=self._so_far() if self.output_bytes <= LARGE_OUTPUT_BYTES else self.response)

    def complete(self, now: float) -> Json:
        """The response, once the engine's reply has ended well."""
        if not self._answered:
            raise ApiError(502, "The worker's reply holds no answer.")
        if self._finish_reason in ("abort", "error", "cancelled"):
            raise ApiError(502, f"The worker gave up on the request (finish reason: {self._finish_reason}).")
        if not (self._output or self._calls):
            self._text = self._open_text("output_text")
        reason = _INCOMPLETE.get(self._finish_reason or "")
        if not reason and any(is_truncated("".join(call.pieces)) for call in self._calls):
            raise ApiError(502, "The worker's reply ends inside a tool call.")
        self._close_text("incomplete" if reason and not self._calls else "completed")
        for call in self._calls:
            arguments = "".join(call.pieces)
            if reason and parse_arguments(arguments) is None:
                self._put_call(call, arguments, is_whole=False)
            else:  # Clients parse the arguments, and engines send none for a function without parameters.
                self._put_call(call, arguments or "{}", is_whole=True)
        if reason:
            return self._so_far() | {"status": "incomplete", "incomplete_details": {"reason": reason}}
        return self._so_far() | {"status": "completed", "completed_at": int(now)}

    def interrupt(self) -> Json:
        """The response so far, to which the caller gives its status.

        Open text gets no `done` events, since an agent would keep that text beside the answer to its retry.
        """
        if self._text:
            self._text.item["status"] = "incomplete"
        return self._so_far()

    def announce(self, ending: Ending) -> None:
        """The stream's last event. It is apart from `complete`, as it must wait until the response is stored."""
        if not self.streaming:
            return
        # No event is defined for a cancelled response.
        event = f"response.{ending.status if ending.status in ('completed', 'failed') else 'incomplete'}"
        self._write(event, {"response": None})
        # Put the response in as a piece of its own, so that a large one is not copied.
        before, _, after = self._events.pop().rpartition(b"null")
        self._events += (before, ending.body, after)
        if ending.error:
            # Clients raise on `error` alone, and a failure must not pass for a short answer.
            error = {**ending.error, "param": None}
            self._write("error", {**error, "error": {**error, "type": "server_error"}})

    def _so_far(self) -> Json:
        if self._text:
            self._text.item["content"] = [_part(self._text)]
        return self.response | {"output": self._output, "usage": _usage(self._usage) if self._usage else None}

    def _add_text(self, kind: str, piece: str, logprobs: list[Raw]) -> None:
        text = self._text
        if text is None or text.kind != kind:
            self._close_text("completed")
            text = self._text = self._open_text(kind)
        text.pieces.append(piece)
        self.output_bytes += sys.getsizeof(piece)
        fields = {**text.place, "delta": piece}
        if kind == "output_text":
            if logprobs:
                text.logprobs += logprobs
                self.output_bytes += sum(_PIECE_BYTES + len(entry) for entry in logprobs)
            fields["logprobs"] = logprobs
        self._write(f"response.{kind}.delta", fields)

    def _add_call(self, index: int, call: ToolCall) -> None:
        name = call.function.name if call.function else None
        arguments = call.function.arguments if call.function else None
        current = self._call_at.get(index)
        # Some engines number every call 0, and only a new id and name tell them apart.
        if current is None or (name and call.id and call.id != current.id):
            current = self._call_at[index] = _Call(call.id or f"call_{secrets.token_hex(12)}", name or "")
            self._calls.append(current)
            self.output_bytes += _ITEM_BYTES
        elif name and name != current.name:
            current.name += name
        if arguments:
            current.pieces.append(arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode())
            self.output_bytes += sys.getsizeof(current.pieces[-1])

    def _put_call(self, call: _Call, arguments: str, is_whole: bool) -> None:
        tool = find_tool(self._tools, call.name)
        fields = {"call_id": call.id, **tool.call_fields(arguments)}
        events, input_field = _CALL_INPUTS.get(tool.call_type, ("", ""))
        item, place = self._open(tool.call_type, fields | {input_field: ""} if events else fields)
        item |= fields
        if events:
            self._emit(f"{events}.delta", **place, delta=item[input_field])
        if not is_whole:
            item["status"] = "incomplete"
            return
        if events:
            self._emit(f"{events}.done", **place, name=tool.name, **{input_field: item[input_field]})
        self._close(item, place, "completed")

    def _open(self, item_type: str, fields: Json) -> tuple[Json, Json]:
        """The new item, and the fields that locate it in an event."""
        index = len(self._output)
        own_id = item_id(item_type, self.response["id"], str(index))
        item = {"id": own_id, "type": item_type, "status": "in_progress", **fields}
        self._output.append(item)
        self.output_bytes += _ITEM_BYTES
        self._emit("output_item.added", output_index=index, item=item)
        return item, {"item_id": own_id, "output_index": index}

    def _open_text(self, kind: str) -> _OpenText:
        item_type = _PARTS[kind][0]
        fields: Json = {"role": "assistant"} if item_type == "message" else {"summary": []}
        item, place = self._open(item_type, fields | {"content": []})
        opened = _OpenText(kind, item, place | {"content_index": 0})
        self._emit("content_part.added", **opened.place, part=_part(opened))
        return opened

    def _close_text(self, status: str) -> None:
        closing = self._text
        self._text = None
        if closing is not None:
            part = _part(closing)
            closing.item["content"] = [part]
            done = {name: value for name, value in part.items() if name not in ("type", "annotations")}
            self._emit(f"{closing.kind}.done", **closing.place, **done)
            self._emit("content_part.done", **closing.place, part=part)
            self._close(closing.item, closing.place, status)

    def _close(self, item: Json, place: Json, status: str) -> None:
        item["status"] = status
        self._emit("output_item.done", output_index=place["output_index"], item=item)

    def _emit(self, event: str, /, **fields: object) -> None:
        self._write(f"response.{event}", fields)

    def _write(self, event: str, fields: Json) -> None:
        if self.streaming:
            data = msgspec.json.encode({"type": event, "sequence_number": self.sequence, **fields})
            self._events.append(named_event(event, data))
            self.sequence += 1


def _part(source: _OpenText) -> Json:
    part = {"type": source.kind, _PARTS[source.kind][1]: "".join(source.pieces)}
    return part | {"annotations": [], "logprobs": source.logprobs} if source.kind == "output_text" else part


def _logprob(entry: Json) -> Raw:
    """As JSON, which takes a tenth of the memory of a tree."""
    whole = entry | {"bytes": entry.get("bytes") or [], "top_logprobs": entry.get("top_logprobs") or []}
    return Raw(bytes(memoryview(msgspec.json.encode(whole))))  # The copy has none of the encoder's spare room.


def _usage(usage: Usage) -> Json:
    prompt = usage.prompt_tokens or 0
    completion = usage.completion_tokens or 0
    cache = usage.prompt_tokens_details or UsageDetails()
    output = usage.completion_tokens_details or UsageDetails()
    return {
        "input_tokens": prompt,
        "input_tokens_details": {
            "cached_tokens": cache.cached_tokens or 0,
            "cache_write_tokens": cache.cache_write_tokens or 0,
        },
        "output_tokens": completion,
        "output_tokens_details": {"reasoning_tokens": output.reasoning_tokens or usage.reasoning_tokens or 0},
        "total_tokens": prompt + completion,
    }
