"""What the stand-ins share: a server on a background loop, a record of requests, and faults on demand."""

import asyncio
import contextlib
import functools
import itertools
import json
import threading
import time
from dataclasses import dataclass, field

from aiohttp import web

from tests.support.standins.model import CHAT, MODEL

OPENAI_ROUTES = ("/v1/completions", CHAT)
SERIALS = itertools.count(1)


@functools.cache
def _loop():
    """One loop for all, so that stand-ins hand KV to each other without locks."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="stand-ins", daemon=True).start()
    return loop


def _run(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, _loop()).result(30)


class Rejected(Exception):
    def __init__(self, message, status=400):
        super().__init__(message)
        self.status = status


def require(condition, message, status=400):
    if not condition:
        raise Rejected(message, status)


@dataclass
class Seen:
    """One inference request, as it arrived."""

    request: web.Request = field(repr=False)
    path: str
    headers: dict
    body: dict
    fault: object
    rank: int | None = None  # the DP rank that the request was pinned to
    transferred: bool = False  # a decode worker got its KV from a prefill worker
    outcome: str | None = None  # "answered", "rejected", "failed" or "aborted"; None while it runs
    ended_at: float = 0
    stream: web.StreamResponse | None = field(default=None, repr=False)


class StandIn:
    """`faults` holds what happens to the next requests, one each:

    a status, "drop" (close the connection after the head), "no reply" (before it), "page" (200 and HTML), "hang",
    "error event" (200, then an error, as in a stream), or "cut" (close a stream after three events).
    """

    inference_routes = OPENAI_ROUTES
    model = MODEL
    model_card = ()

    def __init__(self, role="any"):
        self.role, self.requests, self.faults = role, [], []
        self.frozen = False  # True: it accepts connections and answers nothing
        self.token_seconds, self.port, self._runners = 0, 0, []

    def __enter__(self):
        _run(self._start())
        return self

    def __exit__(self, *_):
        _run(self._stop())

    start, stop = __enter__, __exit__

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def routes(self):
        """Paths to the JSON that a GET of each returns."""
        return {}

    def error_body(self, message, status):
        raise NotImplementedError

    async def infer(self, seen):
        raise NotImplementedError

    async def listen(self, routes, port):
        app = web.Application(client_max_size=2**26)
        app.add_routes(routes)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port).start()
        self._runners.append(runner)
        return runner.addresses[0][1]

    async def _start(self):
        card = {"id": self.model, "object": "model", "created": 1, **dict(self.model_card)}
        pages = {"/health": None, "/v1/models": {"object": "list", "data": [card]}}

        async def get(request):
            if self.frozen:
                await asyncio.Event().wait()
            known = {**pages, **self.routes()}
            if request.path not in known:
                return web.json_response({"detail": "Not Found"}, status=404)
            page = known[request.path]
            if isinstance(page, web.Response):
                return page
            return web.Response() if page is None else web.json_response(page)

        posts = [web.post(path, self._post) for path in self.inference_routes]
        self.port = await self.listen([*posts, web.get("/{path:.*}", get)], self.port)

    async def _stop(self):
        while self._runners:
            await self._runners.pop().cleanup()

    async def _post(self, request):
        headers = {name.lower(): value for name, value in request.headers.items()}
        fault = self.faults.pop(0) if self.faults else None
        seen = Seen(request, request.path, headers, await request.json(), fault)
        self.requests.append(seen)
        outcome, response = "aborted", web.Response()
        try:
            response = await self._answer(seen)
            outcome = "failed" if fault else "answered"
        except Rejected as error:
            outcome = "failed" if fault else "rejected"
            with contextlib.suppress(ConnectionError):
                response = await self._refuse(seen, str(error), error.status)
        except ConnectionError:
            pass
        finally:
            seen.outcome, seen.ended_at = outcome, time.monotonic()
        return response

    async def _answer(self, seen):
        if seen.fault == "hang" or self.frozen:
            await asyncio.Event().wait()
        if seen.fault == "page":
            return web.Response(text="<html>")
        if seen.fault == "no reply":
            seen.request.transport.abort()
            return web.Response()
        if seen.fault == "drop":
            await self.open_stream(seen)
            seen.request.transport.abort()
            return seen.stream
        if seen.fault == "error event":
            await self.open_stream(seen)
            raise Rejected("the engine failed", 500)
        require(not isinstance(seen.fault, int), f"status {seen.fault} on demand", seen.fault)
        return await self.infer(seen)

    async def _refuse(self, seen, message, status):
        body = self.error_body(message, status)
        if seen.stream is None:
            return web.json_response(body, status=status)
        return await self.send_events(seen, [body if "error" in body else {"error": body}])

    async def open_stream(self, seen):
        if seen.stream is None:
            seen.stream = web.StreamResponse(headers={"content-type": "text/event-stream; charset=utf-8"})
            await seen.stream.prepare(seen.request)

    async def send_events(self, seen, events):
        await self.open_stream(seen)
        for count, event in enumerate(events):
            await asyncio.sleep(self.token_seconds)
            if seen.fault == "cut" and count == 3:
                seen.request.transport.close()
                return seen.stream
            await seen.stream.write(f"data: {json.dumps(event)}\n\n".encode())
        await seen.stream.write_eof(b"data: [DONE]\n\n")
        return seen.stream

    async def send(self, seen, completion, **extra):
        if seen.body.get("stream"):
            return await self.send_events(seen, completion.events())
        return web.json_response({**completion.whole(), **extra})


class Meeting:
    """Where two legs that run at once find each other. Each waits for the other, as the engines do."""

    def __init__(self):
        self.asked, self.sent, self.prompt = asyncio.Event(), asyncio.Event(), None

    async def give(self, prompt):
        require(self.prompt is None, "this transfer id was used before", 500)
        self.prompt = prompt
        await self.asked.wait()
        self.sent.set()

    async def take(self, prompt):
        require(not self.asked.is_set(), "this transfer id was used before", 500)
        self.asked.set()
        await self.sent.wait()
        require(self.prompt == prompt, "the KV belongs to another prompt", 500)
