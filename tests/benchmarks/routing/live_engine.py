"""The simulator's engine behind OpenAI's and Anthropic's APIs, with its clock running faster than ours."""

import asyncio
import contextlib
import itertools
import json
import socket
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from functools import partial
from math import inf
from typing import Any

import msgspec
from aiohttp import web

from fleet.bench.simulate.engine import EngineModel, Job, SimulatedEngine
from fleet.bench.trace import BLOCK_TOKENS
from ipc.routing_key import BYTES_PER_TOKEN
from tests.benchmarks.gateway import MODEL


class _Request(msgspec.Struct):
    max_tokens: int
    stream: bool = False
    prompt: str = ""
    tools: msgspec.Raw = msgspec.Raw()
    system: Any = None
    messages: list[dict[str, Any]] = []


def _rendered(content: Any) -> Iterator[str]:
    """The text that a template would show. As on vLLM, it has no cache marks and no billing block."""
    if isinstance(content, str):
        if not content.startswith("x-anthropic-billing-header"):
            yield content
    elif isinstance(content, list):
        for item in content:
            yield from _rendered(item)
    elif content:
        for name, value in content.items():
            if name not in ("type", "cache_control"):
                yield from _rendered(value)


class _LiveEngine:
    """It publishes no cache events. A stream has two writes, the first token and all the rest."""

    def __init__(self, model: EngineModel, speed: float, block_tokens: int, jobs: list[Job] | None) -> None:
        self._engine = SimulatedEngine(model, block_tokens)
        self._speed = speed
        self._block_bytes = block_tokens * BYTES_PER_TOKEN
        self._jobs = jobs
        self._numbers = itertools.count()
        self._progress: dict[Job, asyncio.Queue[None]] = {}
        self._timer: asyncio.TimerHandle | None = None

    async def complete(self, request: web.Request) -> web.StreamResponse:
        ask = msgspec.json.decode(await request.read(), type=_Request)
        prompt = ask.prompt or "\n".join((bytes(ask.tools).decode(), *_rendered([ask.system, ask.messages])))
        pieces = (prompt[start : start + self._block_bytes] for start in range(0, len(prompt), self._block_bytes))
        blocks = list(itertools.accumulate(map(hash, pieces), lambda chain, piece: hash((chain, piece))))
        now = self._catch_up()
        job = Job(next(self._numbers), now, len(prompt) // BYTES_PER_TOKEN + 1, ask.max_tokens, blocks)
        if self._jobs is not None:
            self._jobs.append(job)
        progress = self._progress[job] = asyncio.Queue()
        self._engine.submit(job, now)
        self._catch_up()
        if not ask.stream:
            await progress.get()
            await progress.get()
            return web.Response(body=_chunk(job, True, {"text": " word"}), content_type="application/json")
        reply = web.StreamResponse(headers={"content-type": "text/event-stream"})
        events = _EVENTS[request.path]
        with contextlib.suppress(ConnectionError):
            await reply.prepare(request)
            await progress.get()
            await reply.write(events(job, False))
            await progress.get()
            await reply.write_eof(events(job, True))
        return reply

    async def metrics(self, _: web.Request) -> web.Response:
        self._catch_up()
        gauges = zip(("running", "waiting"), self._engine.load(), strict=True)
        lines = (f'vllm:num_requests_{name}{{engine="0",model_name="{MODEL}"}} {count}.0\n' for name, count in gauges)
        return web.Response(text="".join(lines))

    def _catch_up(self) -> float:
        now = time.monotonic() * self._speed
        while (due := self._engine.next_event_at()) <= now:
            job = self._engine.advance(due)
            self._progress[job].put_nowait(None)
            if job.finished_at < inf:
                del self._progress[job]
        if self._timer:
            self._timer.cancel()
        if due < inf:
            self._timer = asyncio.get_running_loop().call_later((due - now) / self._speed, self._catch_up)
        return now


def _chunk(job: Job, last: bool, output: dict[str, Any]) -> bytes:
    usage = {
        "prompt_tokens": job.input_tokens,
        "completion_tokens": job.output_tokens,
        "total_tokens": job.input_tokens + job.output_tokens,
        "prompt_tokens_details": {"cached_tokens": job.cached_tokens},
    }
    choice = {"index": 0, **output, "finish_reason": "length" if last else None}
    envelope = {"id": f"cmpl-{job.number}", "object": "text_completion", "created": 1, "model": MODEL}
    return json.dumps({**envelope, "choices": [choice], "usage": usage if last else None}).encode()


def _openai_events(output: dict[str, Any], job: Job, last: bool) -> bytes:
    return b"data: %b\n\n%b" % (_chunk(job, last, output), b"data: [DONE]\n\n" if last else b"")


def _messages_events(job: Job, last: bool) -> bytes:
    usage = {"input_tokens": job.input_tokens - job.cached_tokens, "cache_read_input_tokens": job.cached_tokens}
    events: dict[str, dict[str, Any]] = {
        "message_start": {"message": {"id": f"msg_{job.number}", "role": "assistant", "content": [], "usage": usage}},
        "content_block_start": {"index": 0, "content_block": {"type": "text", "text": ""}},
        "content_block_delta": {"index": 0, "delta": {"type": "text_delta", "text": " word"}},
    }
    if last:
        events = {
            "content_block_stop": {"index": 0},
            "message_delta": {
                "delta": {"stop_reason": "max_tokens"},
                "usage": usage | {"output_tokens": job.output_tokens},
            },
            "message_stop": {},
        }
    return "".join(
        f"event: {name}\ndata: {json.dumps({'type': name, **data})}\n\n" for name, data in events.items()
    ).encode()


_EVENTS: dict[str, Callable[[Job, bool], bytes]] = {
    "/v1/completions": partial(_openai_events, {"text": " word"}),
    "/v1/chat/completions": partial(_openai_events, {"delta": {"content": " word"}}),
    "/v1/messages": _messages_events,
}


async def _models(names: Sequence[str], _: web.Request) -> web.Response:
    cards = [{"id": name, "object": "model", "owned_by": "vllm"} for name in names]
    return web.json_response({"object": "list", "data": cards})


async def _health(_: web.Request) -> web.Response:
    return web.json_response({})


@contextlib.asynccontextmanager
async def live_engines(
    count: int,
    model: EngineModel,
    speed: float,
    block_tokens: int = BLOCK_TOKENS,
    jobs: list[Job] | None = None,
    *,
    models: Sequence[str] = (MODEL,),
    reports_load: bool = True,
) -> AsyncIterator[list[str]]:
    """Yields their URLs. `jobs` gets every request, in the order of arrival."""
    async with contextlib.AsyncExitStack() as stack:
        urls = []
        for _ in range(count):
            app = web.Application(client_max_size=2**27)
            engine = _LiveEngine(model, speed, block_tokens, jobs)
            for path in _EVENTS:
                app.router.add_post(path, engine.complete)
            app.router.add_get("/v1/models", partial(_models, models))
            if reports_load:
                app.router.add_get("/metrics", engine.metrics)
            app.router.add_get("/health", _health)
            runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            listener = socket.create_server(("127.0.0.1", 0))
            await web.SockSite(runner, listener).start()
            urls.append(f"http://127.0.0.1:{listener.getsockname()[1]}")
        yield urls
