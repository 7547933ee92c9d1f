"""Runs an ASGI app on a request that has been read, through the same `Reply` as the hot path."""

import asyncio
import logging
from urllib.parse import unquote

from starlette.types import ASGIApp, Message

from frontends.api.errors import ApiError
from frontends.http.headers import FLEET_HEADERS, pairs
from frontends.proxy.ports import ProxyRequest
from frontends.server.reply import Reply

log = logging.getLogger(__name__)


class AsgiCycle:
    """A hang-up cancels the app's task, so that a handler's `finally` releases what it holds at once."""

    def __init__(self, app: ASGIApp, call: ProxyRequest, reply: Reply, running: set["AsgiCycle"]) -> None:
        self._call = call
        self._reply = reply
        self._body_read = self._started = self._ended = False
        self._head: tuple[int, bytes, int | None] = (500, b"", None)
        self._writable = asyncio.Event()
        self._writable.set()
        self._over = asyncio.Event()
        self._task = asyncio.get_running_loop().create_task(self._run(app))
        running.add(self)
        self._task.add_done_callback(lambda _: running.discard(self))

    def cancel(self) -> None:
        self._ended = True
        self._over.set()
        self._task.cancel()

    def pause(self) -> None:
        self._writable.clear()

    def resume(self) -> None:
        self._writable.set()

    async def _run(self, app: ASGIApp) -> None:
        call, request = self._call, self._reply.request
        scope = {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.4"},
            "http_version": "1.0" if request.is_http_10 else "1.1",
            "scheme": "http",
            "method": call.method.decode(),
            "path": unquote(call.path.decode("latin-1")),
            "raw_path": call.path,
            "query_string": call.query[1:],
            "headers": [*pairs(call.headers), (b"host", request.special_headers.get(b"host", b"localhost"))],
            "tenant": call.tenant,
            "call": call,
        }
        try:
            await app(scope, self._receive, self._send)
        except Exception:
            log.exception("request %d failed", call.id)
        if self._ended:
            return
        if self._started:
            self._reply.abort()
        else:
            error = ApiError(500, "The frontend failed; its log has the cause.")
            self._reply.reply(error.status, error.headers(), error.body())

    async def _receive(self) -> Message:
        if self._body_read:
            await self._over.wait()
            return {"type": "http.disconnect"}
        self._body_read = True
        return {"type": "http.request", "body": self._call.body}

    async def _send(self, message: Message) -> None:
        if self._ended:
            return
        if message["type"] == "http.response.start":
            headers = [(name.lower(), value) for name, value in message.get("headers", ())]
            length = next((int(value) for name, value in headers if name == b"content-length"), None)
            own = (FLEET_HEADERS - {b"x-fleet-worker"}) | {b"content-length"}
            lines = [b"%b: %b" % pair for pair in headers if pair[0] not in own]
            if any(b"\r" in line or b"\n" in line for line in lines):
                raise ValueError("a header holds a line break")
            self._head = (message["status"], b"".join(line + b"\r\n" for line in lines), length)
            return
        body, more = bytes(message.get("body", b"")), message.get("more_body", False)
        self._ended = not more
        if not (more or self._started):
            self._reply.reply(*self._head[:2], body)
        else:
            if not self._started:
                self._started = True
                self._reply.start(*self._head)
            self._reply.write(body)
            if more:
                await self._writable.wait()
                return
            self._reply.end()
        self._over.set()
