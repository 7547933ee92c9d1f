"""Runs an ASGI app on a request that has been read, through the same `Reply` as the hot path."""

import asyncio
import logging
from urllib.parse import unquote

from starlette.types import ASGIApp, Message

from frontends.api.errors import internal_error
from frontends.http.headers import FLEET_HEADERS, pairs
from frontends.http.messages import Producer, Sink
from frontends.proxy.request import ProxyRequest
from frontends.server.reply import Reply

log = logging.getLogger(__name__)


class AsgiCycle:
    """A hang-up cancels the app's task, so that a handler's `finally` releases what it holds at once."""

    def __init__(
        self, app: ASGIApp, scheme: str, request: ProxyRequest, reply: Reply, running: set["AsgiCycle"]
    ) -> None:
        self._reply = reply
        self._body: bytes | None = request.body  # until the app has read it
        self._started = False
        self._ended = False
        self._head: tuple[int, bytes, int | None] = (500, b"", None)
        self._writable = asyncio.Event()
        self._writable.set()
        self._over = asyncio.Event()
        self._task = asyncio.get_running_loop().create_task(self._run(app, scheme, request))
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

    def _take_client(self, producer: Producer) -> Sink:
        """For a handler whose reply goes on by callbacks. Whatever the app sends afterwards is dropped."""
        self._ended = True
        self._reply.producer = producer
        return self._reply

    async def _run(self, app: ASGIApp, scheme: str, request: ProxyRequest) -> None:
        head = self._reply.request.head
        scope = {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.4"},
            "http_version": "1.0" if head.is_http_10 else "1.1",
            "scheme": scheme,
            "method": request.method.decode(),
            "path": unquote(request.path.decode("latin-1")),
            "raw_path": request.path,
            "query_string": request.query[1:],
            "headers": [*pairs(request.headers), (b"host", head.special_headers.get(b"host", b"localhost"))],
            "tenant": request.tenant,
            "proxy_request": request,
            "take_client": self._take_client,
        }
        try:
            await app(scope, self._receive, self._send)
        except asyncio.CancelledError:
            pass  # A cancelled task would keep the error, and with its traceback the handler's variables.
        except Exception:
            log.exception("request %d failed", request.id)
        finally:
            # Starlette leaves reference cycles that reach the scope, so the body is taken out of their reach.
            scope.clear()
            self._body = None
        if self._ended:
            return
        if self._started:
            self._reply.abort()
        else:
            self._reply.reply(*internal_error().reply())

    async def _receive(self) -> Message:
        body = self._body
        if body is None:
            await self._over.wait()
            return {"type": "http.disconnect"}
        self._body = None
        return {"type": "http.request", "body": body}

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
        body = bytes(message.get("body", b""))
        more = message.get("more_body", False)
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
