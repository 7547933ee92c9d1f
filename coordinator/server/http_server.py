"""uvicorn on the two inherited listeners, with the access rules and the link's upgrade in front of the routes."""

import asyncio
import contextlib
import functools
import resource
import socket
from collections.abc import Sequence

import httptools
import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from coordinator.core.coordinator import Coordinator
from coordinator.monitoring.page import page
from coordinator.net.server import json_reply
from coordinator.server.access import Denial, check_access
from ipc.addresses import is_loopback
from ipc.link import LINK_PATH, LINK_PROTOCOL, is_link_protocol

_KEEP_ALIVE_SECONDS = 20
_HEAD_SECONDS = 10
_MAX_HEAD_BYTES = 2**16
# TCP connections are limited to this many, and to this share of the descriptors, which links and probes need too.
_MAX_TCP_CONNECTIONS = 512
_TCP_SHARE = 0.25
_SWITCHING = f"HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: {LINK_PROTOCOL}\r\n\r\n".encode()


class _Listener:
    """One listening socket and its rules. It is the ASGI application of that socket."""

    def __init__(self, coordinator: Coordinator, routes: ASGIApp, sock: socket.socket) -> None:
        self.coordinator = coordinator
        self._routes = routes
        self.private = sock.family == socket.AF_UNIX
        self._loopback_only = not self.private and is_loopback(sock.getsockname()[0])
        self.state = ServerState()
        self.config = uvicorn.Config(
            self,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )

    def denial(self, scope: Scope) -> Denial | None:
        return None if self.private else check_access(scope, self.coordinator.settings.admin_token, self._loopback_only)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._routes
        if denial := self.denial(scope):
            challenge = {"www-authenticate": denial.challenge} if denial.challenge else None
            app = json_reply({"error": denial.message}, denial.status, challenge)
            if scope["path"] == "/":
                app = page(denial.status, challenge)
        elif scope["path"] == LINK_PATH:
            app = json_reply({"error": f"this coordinator speaks {LINK_PROTOCOL}"}, 426, {"upgrade": LINK_PROTOCOL})
        await app(scope, receive, send)


class _Protocol(HttpToolsProtocol):
    """Adds the link's upgrade, and the bounds on a request's head that uvicorn lacks."""

    def __init__(self, listener: _Listener) -> None:
        super().__init__(listener.config, listener.state, {})
        self._listener = listener
        self._head_timer: asyncio.TimerHandle | None = None
        self._head_bytes = 0
        self._last_used_at = self.loop.time()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_head()
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if not self._listener.private and len(self.connections) > min(_MAX_TCP_CONNECTIONS, descriptors * _TCP_SHARE):
            self._drop_longest_idle()

    def connection_lost(self, exc: Exception | None) -> None:
        self._head_arrived()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self._await_head()
        self._unset_keepalive_if_required()
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            if self._should_upgrade():
                self._become_link(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            self.send_400_response("Invalid HTTP request received.")
        if self._head_timer:
            self._head_bytes += len(data)
            if self._head_bytes > _MAX_HEAD_BYTES:
                self.transport.abort()

    def on_headers_complete(self) -> None:
        self._head_arrived()
        self._last_used_at = self.loop.time()
        super().on_headers_complete()

    def _drop_longest_idle(self) -> None:
        """Idle connections must not lock a health check out. If all the others are busy, this new one goes."""
        ours = (one for one in self.connections if isinstance(one, _Protocol))
        idle = (one for one in ours if one.cycle is None or one.cycle.response_complete)
        dropped = min(idle, key=lambda one: one._last_used_at)
        self.connections.discard(dropped)
        dropped.transport.abort()

    def _await_head(self) -> None:
        self._head_timer = self._head_timer or self.loop.call_later(_HEAD_SECONDS, self.transport.abort)

    def _head_arrived(self) -> None:
        if self._head_timer:
            self._head_timer.cancel()
        self._head_timer = None
        self._head_bytes = 0

    def _should_upgrade(self) -> bool:
        if self.url != LINK_PATH.encode() or not is_link_protocol(self._get_upgrade() or b""):
            return False
        return self._listener.denial({**self.scope, "path": LINK_PATH}) is None

    def _become_link(self, first_frames: bytes) -> None:
        self.connections.discard(self)
        self.transport.write(_SWITCHING)
        self._listener.coordinator.accept_link(self.transport).data_received(first_frames)


class HttpServer:
    """Stands in for `uvicorn.Server`, which would take over the signals and wake ten times a second."""

    def __init__(self) -> None:
        self._servers: list[asyncio.Server] = []
        self._listeners: list[_Listener] = []

    async def start(self, coordinator: Coordinator, routes: ASGIApp, sockets: Sequence[socket.socket]) -> None:
        loop = asyncio.get_running_loop()
        for sock in sockets:
            listener = _Listener(coordinator, routes, sock)
            listener.config.load()
            self._listeners.append(listener)
            # Not `create_unix_server`: on close it would remove the socket's file, which the supervisor owns.
            self._servers.append(
                await loop.create_server(functools.partial(_Protocol, listener), sock=sock, backlog=2048)
            )

    def stop_accepting(self) -> None:
        for server in self._servers:
            server.close()

    async def finish(self, timeout: float) -> None:
        """Answers the requests that have arrived, and those of connections that were only just accepted."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await asyncio.sleep(0.05)
                while tasks := [task for listener in self._listeners for task in listener.state.tasks]:
                    await asyncio.wait(tasks)
        # A later request on a kept connection would be cancelled halfway, and get a 500. Its client now reconnects.
        for listener in self._listeners:
            for connection in list(listener.state.connections):
                connection.shutdown()
