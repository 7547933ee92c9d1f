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

from tests.support.standins.model import CHAT, MESSAGES, MODEL

OPENAI_ROUTES = ("/v1/completions", CHAT)
SERIALS = itertools.count(1)
_TOKENS_BEFORE_FAULT = 3
_DONE = b"data: [DONE]\n\n"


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
    is_aborted: bool = False  # by one of the engine's admin routes
    outcome: str | None = None  # "answered", "rejected", "failed" or "aborted"; None while it runs
    ended_at: float = 0
    stream: web.StreamResponse | None = field(default=None, repr=False)


class StandIn:
    """`faults` holds what happens to the next requests, one each:

    a status, "drop" (close the connection after the head), "no reply" (before it), "page" (200 and HTML), "hang",
    "error event" (200, then an error, as in a stream), "cut" (close a stream after three tokens), or "abort" (end
    the reply after three tokens, as the engine's own abort does).
    """

    inference_routes = OPENAI_ROUTES
    model = MODEL
    model_card = ()

    def __init__(self, role="any"):
        self.role = role
        self.requests = []
        self.faults = []
        self.adapters = {}  # the loaded LoRA adapters: name -> path
        self.frozen = False  # True: it accepts connections and answers nothing
        self.is_hung = False  # True: its HTTP server answers, and its model makes no progress
        self.is_paused = False
        self.token_seconds = 0
        self.port = 0
        self._runners = []

    def __enter__(self):
        _run(self._start())
        return self

    def __exit__(self, *_):
        _run(self._stop())

    start, stop = __enter__, __exit__

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @contextlib.contextmanager
    def hung(self):
        """A block in which the model makes no progress, while the HTTP server still answers."""
        self.is_hung = True
        try:
            yield
        finally:
            self.is_hung = False

    def routes(self):
        """Paths to the JSON that a GET of each returns, or to a handler."""
        return {}

    def actions(self):
        """The POST routes that run no model, and so are not in `requests`: path -> async function of the body."""
        return {}

    def error_body(self, message, status):
        raise NotImplementedError

    def error_event(self, message, status):
        return self.error_body(message, status)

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
        posts = [web.post(path, self._post) for path in self.inference_routes]
        actions = [web.post(path, self._act) for path in self.actions()]
        self.port = await self.listen([*posts, *actions, web.get("/{path:.*}", self._get)], self.port)

    async def _get(self, request):
        if self.frozen:
            await asyncio.Event().wait()
        known = {"/health": None, "/v1/models": {"object": "list", "data": self._model_cards()}, **self.routes()}
        if request.path not in known:
            return web.json_response({"detail": "Not Found"}, status=404)
        page = known[request.path]
        return _response(await page(request) if callable(page) else page)

    def _model_cards(self):
        base = {"id": self.model, "object": "model", "created": 1, **dict(self.model_card)}
        adapter = {**base, "parent": self.model, "max_model_len": None}
        return [base, *({**adapter, "id": name, "root": path} for name, path in self.adapters.items())]

    async def _act(self, request):
        if self.frozen:
            await asyncio.Event().wait()
        body = await request.json() if request.can_read_body else {}
        return _response(await self.actions()[request.path](body))

    async def abort_running(self, body):
        for seen in self.requests:
            seen.is_aborted = seen.is_aborted or seen.outcome is None

    async def pause(self, body):
        await self.abort_running(body)
        self.is_paused = True

    async def resume(self, body):
        self.is_paused = False

    async def load_adapter(self, body):
        self.adapters[body["lora_name"]] = body["lora_path"]

    async def unload_adapter(self, body):
        del self.adapters[body["lora_name"]]

    async def scheduled(self, seen=None):
        """Returns when the model can run a step, or that request has been aborted."""
        while self.is_hung or (self.is_paused and not (seen and seen.is_aborted)):  # noqa: ASYNC110 (other threads)
            await asyncio.sleep(0.01)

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
        body = self.error_body(message, status) if seen.stream is None else self.error_event(message, status)
        if seen.path == MESSAGES:
            kind = {400: "invalid_request_error", 404: "not_found_error", 503: "overloaded_error"}.get(status)
            body = {"type": "error", "error": {"type": kind or "api_error", "message": message}}
        if seen.stream is None:
            return web.json_response(body, status=status)
        await self._write(seen, [body if "error" in body else {"error": body}], is_named=seen.path == MESSAGES)
        await seen.stream.write_eof(b"" if seen.path == MESSAGES else _DONE)
        return seen.stream

    async def open_stream(self, seen):
        if seen.stream is None:
            seen.stream = web.StreamResponse(headers={"content-type": "text/event-stream; charset=utf-8"})
            await seen.stream.prepare(seen.request)

    async def send(self, seen, reply, **extra):
        """Generates the reply, a step each `token_seconds`. `extra` goes into a reply that does not stream."""
        streams = seen.body.get("stream")
        if streams:
            await self.open_stream(seen)
        position = 0
        while position < reply.steps:
            await asyncio.sleep(self.token_seconds)
            await self.scheduled(seen)
            fault = seen.fault if position == _TOKENS_BEFORE_FAULT else None
            if fault == "cut" and streams:
                seen.request.transport.close()
                return seen.stream
            if fault == "abort" or seen.is_aborted:
                reply.abort(position)
            if streams:
                opening = reply.opening() if position == 0 else ()
                await self._write(seen, [*opening, *reply.step(position)], reply.is_named)
            position += 1
        if not streams:
            return web.json_response(reply.whole() | extra if extra else reply.whole())
        await self._write(seen, reply.closing(), reply.is_named)
        await seen.stream.write_eof(b"" if reply.is_named else _DONE)
        return seen.stream

    async def _write(self, seen, events, is_named):
        for event in events:
            name = f"event: {event['type']}\n" if is_named else ""
            await seen.stream.write(f"{name}data: {json.dumps(event)}\n\n".encode())


def _response(page):
    if isinstance(page, web.StreamResponse):
        return page
    return web.Response() if page is None else web.json_response(page)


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
