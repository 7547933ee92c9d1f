"""Asks an engine for tokens, so that a resumed request keeps its exact prompt, `max_tokens` and usage."""

import asyncio
import json
from typing import NamedTuple

from msgspec.structs import replace

from frontends.api.chunks import Json
from frontends.http.messages import JSON_HEADERS, WholeReply
from frontends.proxy.ports import Transport
from frontends.proxy.request import Failure, ProxyRequest
from ipc.engines import profile_of
from ipc.workers import Worker

_SECONDS = 2.0
_PROMPT_SECONDS = 10.0  # for a whole prompt, which may be far longer than an answer
_MAX_REPLY_BYTES = 16 * 2**20


class Tokens(NamedTuple):
    """As much as the engine told."""

    total: int | None = None
    ids: list[int] | None = None


class Rendered(NamedTuple):
    ids: list[int]
    text: str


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

    def fail(self, reply: WholeReply) -> None:
        self.ended.set()


class EngineTokenizer:
    def __init__(self, transport: Transport, worker: Worker, request: ProxyRequest) -> None:
        self._transport = transport
        self._worker = worker
        self._request = request

    async def tokenize(self, text: str) -> Tokens:
        route = profile_of(self._worker).tokenize
        question: Json = {route.text_field: text}
        if route.takes_options:
            question |= {"model": self._request.model, "add_special_tokens": False}
        answer = await self._ask(route.path, question, _SECONDS)
        if ids := _ids_in(answer):
            return Tokens(len(ids), ids)
        count = answer.get("count", answer.get("ntokens"))
        return Tokens(count if type(count) is int and count > 0 else None)

    async def render(self, chat: Json) -> Rendered | None:
        """The prompt that the engine makes of these chat fields."""
        model = {"model": self._request.model}
        ids = _ids_in(await self._ask(b"/tokenize", model | chat, _PROMPT_SECONDS))
        if not ids:
            return None
        question = model | {"tokens": ids, "skip_special_tokens": False}
        answer = await self._ask(b"/detokenize", question, _PROMPT_SECONDS)
        text = answer.get("prompt", answer.get("text"))
        return Rendered(ids, text) if isinstance(text, str) else None

    async def apply_template(self, chat: Json) -> str:
        """The same as text alone, from an engine with a route for that. Empty if it refuses."""
        prompt = (await self._ask(b"/apply-template", chat, _PROMPT_SECONDS)).get("prompt")
        return prompt if isinstance(prompt, str) else ""

    async def _ask(self, path: bytes, question: Json, seconds: float) -> Json:
        """Empty if the engine gives no usable answer in time."""
        body = json.dumps(question).encode()
        asking = replace(self._request, path=path, query=b"", headers=JSON_HEADERS, body=body, stream=False)
        reply = _Reply()
        attempt = self._transport.send(asking, self._worker, reply)
        try:
            await asyncio.wait_for(reply.ended.wait(), seconds)
            answer = json.loads(reply.body) if reply.status == 200 else None
        except (TimeoutError, ValueError, RecursionError):
            answer = None
        finally:
            attempt.cancel()
        return answer if isinstance(answer, dict) else {}


def _ids_in(answer: Json) -> list[int] | None:
    ids = answer.get("tokens")
    return ids if isinstance(ids, list) and ids and all(type(each) is int for each in ids) else None
