"""Upstreams that answer from memory, so that a gateway's own cost is all there is to measure."""

import asyncio
import json
from typing import NamedTuple, cast

import httptools

from tests.benchmarks.gateway import MODEL

WORD = b" token"
REPLY_WORDS = 60


def _json(status: int, value: object) -> bytes:
    body = json.dumps(value).encode()
    return b"HTTP/1.1 %d OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (
        status,
        len(body),
        body,
    )


def _chunk(data: bytes, name_line: bytes = b"") -> bytes:
    event = b"%bdata: %b\n\n" % (name_line, data)
    return b"%x\r\n%b\r\n" % (len(event), event)


def _message_event(kind: str, **fields: object) -> bytes:
    return _chunk(json.dumps({"type": kind, **fields}).encode(), b"event: %b\n" % kind.encode())


def _call_event(function: dict[str, str], **fields: str) -> bytes:
    return _event({"tool_calls": [{"index": 0, **fields, "function": function}]}, None)


def _shaped(kind: str, choice: dict[str, object], **more: object) -> dict[str, object]:
    envelope = {"id": "chatcmpl-8f14e45fceea167a", "object": kind, "created": 1790000000, "model": MODEL}
    return {**envelope, "choices": [{"index": 0, "logprobs": None, **choice}], **more}


def _event(delta: dict[str, object], finish_reason: str | None) -> bytes:
    return _chunk(
        json.dumps(_shaped("chat.completion.chunk", {"delta": delta, "finish_reason": finish_reason})).encode()
    )


_ANSWER = {"message": {"role": "assistant", "content": WORD.decode() * REPLY_WORDS}, "finish_reason": "stop"}
_USAGE = {"prompt_tokens": 256, "completion_tokens": REPLY_WORDS, "total_tokens": 256 + REPLY_WORDS}
_WHOLE = _json(200, _shaped("chat.completion", {**_ANSWER}, usage=_USAGE))
_MODELS = _json(200, {"object": "list", "data": [{"id": MODEL, "object": "model", "owned_by": "vllm"}]})
_STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_DONE = _chunk(b"[DONE]")
_LAST_CHUNK = b"0\r\n\r\n"


class _Stream(NamedTuple):
    start: bytes
    token: bytes
    end: bytes


_TEXT = _Stream(b"", _event({"content": WORD.decode()}, None), _event({}, "stop") + _DONE)
_TOOL_CALL = _Stream(
    _call_event({"name": "write", "arguments": '{"text": "'}, id="call_1", type="function"),
    _call_event({"arguments": WORD.decode()}),
    _call_event({"arguments": '"}'}) + _event({}, "tool_calls") + _DONE,
)
_MESSAGE = _Stream(
    _message_event("message_start", message={"id": "msg_1", "model": MODEL, "usage": {"input_tokens": 256}})
    + _message_event("content_block_start", index=0, content_block={"type": "text", "text": ""}),
    _message_event("content_block_delta", index=0, delta={"type": "text_delta", "text": WORD.decode()}),
    _message_event("content_block_stop", index=0)
    + _message_event("message_delta", delta={"stop_reason": "end_turn"}, usage={"output_tokens": REPLY_WORDS})
    + _message_event("message_stop"),
)


class Pace:
    """How every stream goes from now on."""

    events = 100
    gap_seconds = 0.02
    has_messages = True
    sent = 0


class CannedUpstream(asyncio.Protocol):
    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        self._parser = httptools.HttpRequestParser(self)
        self._path = b""
        self._body: list[bytes] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_message_begin(self) -> None:
        self._path = b""
        self._body = []

    def on_url(self, part: bytes) -> None:
        self._path += part

    def on_body(self, data: bytes) -> None:
        self._body.append(data)

    def on_message_complete(self) -> None:
        path = self._path.partition(b"?")[0]
        body = b"".join(self._body)
        if path == b"/v1/messages" and self._pace.has_messages:
            self._start(_MESSAGE)
        elif not path.endswith(b"/completions"):
            other = _json(200 if path.startswith(b"/health") else 404, {})
            self._transport.write(_MODELS if path == b"/v1/models" else other)
        elif b'"stream":true' in body.replace(b'"stream": ', b'"stream":'):
            self._start(_TOOL_CALL if b'"tools"' in body else _TEXT)
        else:
            self._transport.write(_WHOLE)

    def _start(self, stream: _Stream) -> None:
        self._transport.write(_STREAM_HEAD + stream.start)
        self._stream(stream, self._pace.events)

    def _stream(self, stream: _Stream, left: int) -> None:
        if self._transport.is_closing():
            return
        self._transport.write(stream.token if left else stream.end + _LAST_CHUNK)
        if left:
            self._pace.sent += 1
            asyncio.get_running_loop().call_later(self._pace.gap_seconds, self._stream, stream, left - 1)
