"""Asks an engine to count a text's tokens, so that a resumed request keeps its exact `max_tokens` and usage."""

import asyncio
import json
from typing import NamedTuple

from msgspec.structs import replace

from frontends.http.messages import JSON_HEADERS
from frontends.proxy.ports import Transport
from frontends.proxy.request import Failure, ProxyRequest
from ipc.engines import profile_of
from ipc.workers import Worker

_SECONDS = 2.0
_MAX_REPLY_BYTES = 16 * 2**20


class Tokens(NamedTuple):
    """As much as the engine told."""

    total: int | None = None
    ids: list[int] | None = None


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


async def tokenize(transport: Transport, worker: Worker, request: ProxyRequest, text: str) -> Tokens:
    if not text:
        return Tokens()
    route = profile_of(worker).tokenize
    question: dict[str, object] = {route.text_field: text}
    if route.takes_options:
        question |= {"model": request.model, "add_special_tokens": False}
    body = json.dumps(question).encode()
    reply = _Reply()
    asking = replace(request, path=route.path, query=b"", headers=JSON_HEADERS, body=body, stream=False)
    attempt = transport.send(asking, worker, reply)
    try:
        await asyncio.wait_for(reply.ended.wait(), _SECONDS)
        answer = json.loads(reply.body) if reply.status == 200 else None
    except (TimeoutError, ValueError):
        answer = None
    finally:
        attempt.cancel()
    if not isinstance(answer, dict):
        return Tokens()
    ids = answer.get("tokens")
    if isinstance(ids, list) and ids and all(type(each) is int for each in ids):
        return Tokens(len(ids), ids)
    count = answer.get("count", answer.get("ntokens"))
    return Tokens(count if type(count) is int and count > 0 else None)
