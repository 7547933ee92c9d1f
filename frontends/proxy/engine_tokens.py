"""Asks an engine to count a text's tokens, so that a resumed request keeps its exact `max_tokens` and usage."""

import asyncio
import json
from dataclasses import replace

from frontends.proxy.ports import JSON_HEADERS, Failure, ProxyRequest, Transport
from ipc.workers import Worker

_SECONDS = 2.0
_MAX_REPLY_BYTES = 16 * 2**20


class _Reply:
    def __init__(self) -> None:
        self.body = bytearray()
        self.status = 0
        self.ended = asyncio.Event()

    def on_head(self, status: int, headers: bytes, events: bool, length: int | None) -> None:
        self.status = status

    def on_body(self, data: bytes) -> None:
        if len(self.body) < _MAX_REPLY_BYTES:
            self.body += data

    def on_end(self) -> None:
        self.ended.set()

    def on_failure(self, failure: Failure) -> None:
        self.ended.set()


async def tokenize(
    backend: Transport, worker: Worker, call: ProxyRequest, text: str
) -> tuple[int | None, list[int] | None]:
    """The count and the ids, as far as the engine gives them."""
    path, question = {
        "llamacpp": (b"/tokenize", {"content": text}),
        "trtllm": (b"/_internal/tokenize", {"prompt": text}),
        "lightllm": (b"/tokens", {"text": text}),
    }.get(worker.facts.name, (b"/tokenize", {"model": call.model, "prompt": text, "add_special_tokens": False}))
    asking = replace(call, path=path, query=b"", headers=JSON_HEADERS, body=json.dumps(question).encode(), stream=False)
    reply = _Reply()
    leg = backend.send(asking, worker, reply)
    try:
        await asyncio.wait_for(reply.ended.wait(), _SECONDS)
        answer = json.loads(reply.body) if reply.status == 200 else None
    except (TimeoutError, ValueError):
        answer = None
    finally:
        leg.cancel()
    if not isinstance(answer, dict):
        return None, None
    ids = answer.get("tokens")
    if isinstance(ids, list) and ids and all(type(each) is int for each in ids):
        return len(ids), ids
    count = answer.get("count", answer.get("ntokens"))
    return (count if type(count) is int and count > 0 else None), None
