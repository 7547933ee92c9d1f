"""The simulator's engine behind an OpenAI-compatible server, with its clock running faster than ours."""

import asyncio
import contextlib
import itertools
import json
import socket
import time
from collections.abc import AsyncIterator
from math import inf

import msgspec
from aiohttp import web

from fleet.bench.simulate.engine import EngineModel, Job, SimulatedEngine
from fleet.bench.trace import BLOCK_TOKENS
from ipc.routing_key import BYTES_PER_TOKEN
from tests.benchmarks.gateway import MODEL

_BLOCK_BYTES = BLOCK_TOKENS * BYTES_PER_TOKEN


class _Completion(msgspec.Struct):
    prompt: str
    max_tokens: int
    stream: bool = False


class _LiveEngine:
    """It publishes nothing but its replies. A stream has two events, the first token and all the rest."""

    def __init__(self, model: EngineModel, speed: float) -> None:
        self._engine, self._speed = SimulatedEngine(model, BLOCK_TOKENS), speed
        self._numbers = itertools.count()
        self._progress: dict[Job, asyncio.Queue[None]] = {}
        self._timer: asyncio.TimerHandle | None = None

    async def complete(self, request: web.Request) -> web.StreamResponse:
        ask = msgspec.json.decode(await request.read(), type=_Completion)
        pieces = (ask.prompt[start : start + _BLOCK_BYTES] for start in range(0, len(ask.prompt), _BLOCK_BYTES))
        blocks = list(itertools.accumulate(map(hash, pieces), lambda chain, piece: hash((chain, piece))))
        now = self._catch_up()
        job = Job(next(self._numbers), now, len(ask.prompt) // BYTES_PER_TOKEN + 1, ask.max_tokens, blocks)
        progress = self._progress[job] = asyncio.Queue()
        self._engine.submit(job, now)
        self._catch_up()
        if not ask.stream:
            await progress.get()
            await progress.get()
            return web.Response(body=_chunk(job, last=True), content_type="application/json")
        reply = web.StreamResponse(headers={"content-type": "text/event-stream"})
        with contextlib.suppress(ConnectionError):
            await reply.prepare(request)
            await progress.get()
            await reply.write(b"data: %b\n\n" % _chunk(job, last=False))
            await progress.get()
            await reply.write_eof(b"data: %b\n\ndata: [DONE]\n\n" % _chunk(job, last=True))
        return reply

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


def _chunk(job: Job, last: bool) -> bytes:
    usage = {
        "prompt_tokens": job.input_tokens,
        "completion_tokens": job.output_tokens,
        "total_tokens": job.input_tokens + job.output_tokens,
        "prompt_tokens_details": {"cached_tokens": job.cached_tokens},
    }
    choice = {"index": 0, "text": " word", "finish_reason": "length" if last else None}
    envelope = {"id": f"cmpl-{job.number}", "object": "text_completion", "created": 1, "model": MODEL}
    return json.dumps({**envelope, "choices": [choice], "usage": usage if last else None}).encode()


async def _models(_: web.Request) -> web.Response:
    return web.json_response({"object": "list", "data": [{"id": MODEL, "object": "model", "owned_by": "vllm"}]})


async def _health(_: web.Request) -> web.Response:
    return web.json_response({})


@contextlib.asynccontextmanager
async def live_engines(count: int, model: EngineModel, speed: float) -> AsyncIterator[list[str]]:
    """Yields their URLs."""
    async with contextlib.AsyncExitStack() as stack:
        urls = []
        for _ in range(count):
            app = web.Application(client_max_size=2**27)
            app.router.add_post("/v1/completions", _LiveEngine(model, speed).complete)
            app.router.add_get("/v1/models", _models)
            app.router.add_get("/health", _health)
            runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            listener = socket.create_server(("127.0.0.1", 0))
            await web.SockSite(runner, listener).start()
            urls.append(f"http://127.0.0.1:{listener.getsockname()[1]}")
        yield urls
