"""Builds a response, and the events that stream it, from a chat completion. No I/O.

Text and reasoning items close when something else begins. Function calls stay open to the end, because
engines may interleave the arguments of parallel calls.
"""

import secrets
from dataclasses import dataclass, field

import msgspec

from frontends.api.chunks import ChatMessage, Chunk, Json, ToolCall
from frontends.api.errors import ApiError
from frontends.api.translation import logprobs_of
from frontends.api.usage import Usage, UsageDetails
from frontends.http.sse import named_event
from frontends.responses.items import item_id

_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
# For each kind of content part: the type of its item, and the field that holds its text.
_PARTS = {
    "output_text": ("message", "text"),
    "refusal": ("message", "refusal"),
    "reasoning_text": ("reasoning", "text"),
}


@dataclass(slots=True)
class _OpenItem:
    kind: str  # a kind of content part, or "function_call_arguments": the middle of its events' names
    item: Json
    place: Json  # the fields that locate it in an event
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)


def failed(response: Json, error: ApiError) -> Json:
    code = "rate_limit_exceeded" if error.status == 429 else "invalid_prompt" if error.status < 500 else "server_error"
    return response | {"status": "failed", "completed_at": None, "error": {"code": code, "message": error.message}}


class ResponseBuilder:
    def __init__(self, response: Json, *, streaming: bool) -> None:
        self._response = response
        self._streaming = streaming
        self._events: list[bytes] = []
        self._sequence = 0
        self._output: list[Json] = []
        self._text: _OpenItem | None = None
        self._calls: list[_OpenItem] = []
        self._call_at: dict[int, _OpenItem] = {}
        self._finish_reason: str | None = None
        self._answered = False
        self._usage: Usage | None = None
        if response["background"]:
            self._emit("created", response=response | {"status": "queued"})
            self._emit("queued", response=response | {"status": "queued"})
        else:
            self._emit("created", response=response)
        self._emit("in_progress", response=response)

    @property
    def has_events(self) -> bool:
        return bool(self._events)

    def mute(self) -> None:
        """Nobody reads the events any more."""
        self._streaming = False
        self._events.clear()

    def take_events(self) -> bytes:
        events = b"".join(self._events)
        self._events.clear()
        return events

    def feed(self, completion: Chunk[ChatMessage]) -> None:
        self._usage = completion.usage or self._usage
        for choice in (completion.choices or [])[:1]:
            self._answered = True
            self._finish_reason = choice.finish_reason or self._finish_reason
            if message := choice.delta or choice.message:
                self._add_text("reasoning_text", message.reasoning_content or message.reasoning, [])
                self._add_text("output_text", message.content, [_logprob(entry) for entry in logprobs_of(choice)])
                self._add_text("refusal", message.refusal, [])
                for position, call in enumerate(message.tool_calls or ()):
                    self._add_call(call.index if choice.delta and call.index is not None else position, call)

    def complete(self, now: float) -> Json:
        """The response, once the engine's reply has ended well."""
        if not self._answered:
            raise ApiError(502, "The worker's reply holds no answer.")
        if self._finish_reason in ("abort", "error", "cancelled"):
            raise ApiError(502, f"The worker gave up on the request (finish reason: {self._finish_reason}).")
        if not self._output:
            self._text = self._open_text("output_text")
        if reason := _INCOMPLETE.get(self._finish_reason or ""):
            return self._close_all("incomplete") | {"status": "incomplete", "incomplete_details": {"reason": reason}}
        return self._close_all("completed") | {"status": "completed", "completed_at": int(now)}

    def interrupt(self) -> Json:
        """The response so far. The caller gives it its status."""
        return self._close_all("incomplete")

    def announce(self, response: Json) -> None:
        """The stream's last event. It is apart from `complete`, as it must wait until the response is stored."""
        if response["status"] == "failed":
            self._emit("failed", response=response)
            # Clients raise on `error` alone, and a failure must not pass for a short answer.
            error = {**response["error"], "param": None}
            self._write("error", {**error, "error": {**error, "type": "server_error"}})
        else:  # No event is defined for a cancelled response.
            self._emit("completed" if response["status"] == "completed" else "incomplete", response=response)

    def _add_text(self, kind: str, text: str | None, logprobs: list[Json]) -> None:
        if not text and not (logprobs and self._text and self._text.kind == kind):
            return
        if self._text is None or self._text.kind != kind:
            self._close_text("completed")
            self._text = self._open_text(kind)
        self._text.pieces.append(text or "")
        self._text.logprobs += logprobs
        extra = {"logprobs": logprobs} if kind == "output_text" else {}
        self._emit(f"{kind}.delta", **self._text.place, delta=text or "", **extra)

    def _add_call(self, index: int, call: ToolCall) -> None:
        name = call.function.name if call.function else None
        arguments = call.function.arguments if call.function else None
        current = self._call_at.get(index)
        # Some engines number every call 0, and only a new id and name tell them apart.
        if current is None or (name and call.id and call.id != current.item["call_id"]):
            self._close_text("completed")
            fields = {"call_id": call.id or f"call_{secrets.token_hex(12)}", "name": name or "", "arguments": ""}
            current = self._call_at[index] = self._open("function_call_arguments", "function_call", fields)
            self._calls.append(current)
        elif name and name != current.item["name"]:
            current.item["name"] += name
        piece = msgspec.json.encode(arguments).decode() if isinstance(arguments, dict) else arguments
        if piece:
            current.pieces.append(piece)
            self._emit("function_call_arguments.delta", **current.place, delta=piece)

    def _open(self, kind: str, item_type: str, fields: Json) -> _OpenItem:
        index = len(self._output)
        own_id = item_id(item_type, self._response["id"], str(index))
        item = {"id": own_id, "type": item_type, "status": "in_progress", **fields}
        self._output.append(item)
        self._emit("output_item.added", output_index=index, item=item)
        return _OpenItem(kind, item, {"item_id": own_id, "output_index": index})

    def _open_text(self, kind: str) -> _OpenItem:
        item_type = _PARTS[kind][0]
        fields: Json = {"role": "assistant"} if item_type == "message" else {"summary": []}
        opened = self._open(kind, item_type, fields | {"content": []})
        opened.place["content_index"] = 0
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
            self._close(closing, status)

    def _close_all(self, status: str) -> Json:
        for call in self._calls:
            # Clients parse the arguments, and engines send none for a function without parameters.
            arguments = call.item["arguments"] = "".join(call.pieces) or "{}"
            self._emit("function_call_arguments.done", **call.place, name=call.item["name"], arguments=arguments)
            self._close(call, status)
        self._calls.clear()
        self._close_text(status)
        return self._response | {"output": self._output, "usage": _usage(self._usage) if self._usage else None}

    def _close(self, closing: _OpenItem, status: str) -> None:
        closing.item["status"] = status
        self._emit("output_item.done", output_index=closing.place["output_index"], item=closing.item)

    def _emit(self, event: str, /, **fields: object) -> None:
        self._write(f"response.{event}", fields)

    def _write(self, event: str, fields: Json) -> None:
        if self._streaming:
            data = msgspec.json.encode({"type": event, "sequence_number": self._sequence, **fields})
            self._events.append(named_event(event, data))
            self._sequence += 1


def _part(source: _OpenItem) -> Json:
    part = {"type": source.kind, _PARTS[source.kind][1]: "".join(source.pieces)}
    return part | {"annotations": [], "logprobs": source.logprobs} if source.kind == "output_text" else part


def _logprob(entry: Json) -> Json:
    return entry | {"bytes": entry.get("bytes") or [], "top_logprobs": entry.get("top_logprobs") or []}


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
