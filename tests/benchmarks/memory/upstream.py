"""An HTTP engine that reads no body: `python -m tests.benchmarks.memory.upstream ROLE:PORT...`.

The request's `x-script` header, which Fleet passes on, says what the reply is like.
"""

import asyncio
import contextlib
import itertools
import sys
from collections.abc import Iterator
from functools import partial
from typing import cast

import httptools
import msgspec
import uvloop
from msgspec import Raw, Struct
from msgspec.json import encode

from ipc.generation.messages import MAX_TOP_LOGPROBS

_PIECE_BYTES = 2**16
_FILL = b"FILL"
_ALTERNATIVE = {"token": " word", "logprob": -1.2345678901234567, "bytes": list(b" word")}
_SCORED = encode(_ALTERNATIVE | {"top_logprobs": [_ALTERNATIVE] * MAX_TOP_LOGPROBS})
_USAGE = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
_job_numbers = itertools.count()


class Script(Struct, frozen=True):
    wait: float = 0  # seconds before the reply
    size: int = 5  # of the reply, roughly
    stream: bool = False
    gap: float = 0  # seconds between events
    event_bytes: int = 1000
    logprobs: bool = False  # The reply is mostly log-probabilities, rather than text.
    tool_call: bool = False


def _filled(document: object, unit: bytes, size: int) -> tuple[int, Iterator[bytes]]:
    """The length and the pieces of a document in which `unit` is repeated in place of FILL."""
    before, _, after = encode(document).partition(_FILL)
    piece = unit * max(1, min(size, _PIECE_BYTES) // len(unit))
    count = max(1, size // len(piece))
    pieces = itertools.chain([before], itertools.repeat(piece, count), [after])
    return len(before) + count * len(piece) + len(after), pieces


def _whole(path: bytes, script: Script) -> tuple[int, Iterator[bytes]]:
    text = _FILL.decode()
    if path.startswith(b"/v1/videos"):
        return _filled({"id": f"video_{next(_job_numbers)}", "status": "queued", "note": text}, b"a", script.size)
    if path.startswith(b"/v1/images"):
        return _filled({"data": [{"b64_json": text}]}, b"A", script.size)
    message = {"role": "assistant", "content": "word" if script.logprobs else text}
    logprobs = {"content": Raw(b"[%b%b]" % (_FILL, _SCORED))} if script.logprobs else None
    choice = {"index": 0, "message": message, "logprobs": logprobs, "finish_reason": "length"}
    reply = {"id": "c", "choices": [choice], "usage": _USAGE, "kv_transfer_params": {"remote_block_ids": [1]}}
    return _filled(reply, _SCORED + b"," if script.logprobs else b"word ", script.size)


def _event(delta: object, finish_reason: str | None = None, logprobs: object = None) -> bytes:
    choice = {"index": 0, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}
    return b"data: %b\n\n" % encode({"id": "c", "choices": [choice]})


def _call_event(**function: str) -> bytes:
    return _event({"tool_calls": [{"index": 0, "id": "call_1", "function": function}]})


def _events(script: Script) -> Iterator[bytes]:
    text = "word " * (script.event_bytes // 5)
    if script.tool_call:
        yield _call_event(name="write", arguments='{"text": "')
        event = _call_event(arguments=text)
    elif script.logprobs:
        event = _event({"content": " word"}, logprobs={"content": [Raw(_SCORED)]})
    else:
        event = _event({"content": text})
    yield from itertools.repeat(event, script.size // len(event) + 1)
    if script.tool_call:
        yield _call_event(arguments='"}')
    yield _event({}, "tool_calls" if script.tool_call else "stop") + b"data: [DONE]\n\n"


class _Connection(asyncio.Protocol):
    def __init__(self, role: str) -> None:
        self._only_prefills = role == "prefill"

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._parser = httptools.HttpRequestParser(self)
        self._writable = asyncio.Event()
        self._writable.set()
        self._task: asyncio.Task[None] | None = None

    def connection_lost(self, error: Exception | None) -> None:
        if self._task:
            self._task.cancel()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, path: bytes) -> None:
        self._path = path
        self._script = Script()

    def on_header(self, name: bytes, value: bytes) -> None:
        if name == b"x-script":
            script = msgspec.json.decode(value, type=Script)
            self._script = Script(wait=script.wait) if self._only_prefills else script

    def on_message_complete(self) -> None:
        self._task = asyncio.create_task(self._answer(self._path, self._script))

    async def _answer(self, path: bytes, script: Script) -> None:
        await asyncio.sleep(script.wait)
        if path == b"/v1/messages":  # so that Fleet translates
            await self._write(b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n")
        elif script.stream:
            await self._write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n")
            await self._write(b"transfer-encoding: chunked\r\n\r\n")
            for event in _events(script):
                await self._write(b"%x\r\n%b\r\n" % (len(event), event), script.gap)
            await self._write(b"0\r\n\r\n")
        else:
            length, pieces = _whole(path, script)
            await self._write(b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\n")
            await self._write(b"content-length: %d\r\n\r\n" % length)
            for piece in pieces:
                await self._write(piece)

    async def _write(self, data: bytes, pause: float = 0) -> None:
        with contextlib.suppress(RuntimeError):  # The connection has closed, and this task is about to be cancelled.
            self._transport.write(data)
        await asyncio.sleep(pause)
        await self._writable.wait()


async def _serve(servers: list[str]) -> None:
    for server in servers:
        role, _, port = server.partition(":")
        await asyncio.get_running_loop().create_server(partial(_Connection, role), "127.0.0.1", int(port), backlog=1024)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(_serve(sys.argv[1:]))
