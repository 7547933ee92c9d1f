"""A frontend's life under uvicorn: start, serve, and drain without losing a request."""

import asyncio
import gc
import logging
import socket
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from math import inf

import uvicorn
from starlette.applications import Starlette

from frontends.api.errors import ApiError
from frontends.jobs.routes import routes as job_routes
from frontends.jobs.video_run import VideoRun
from frontends.memory.heap import Heap
from frontends.process.clock import SWEEP_TICKS
from frontends.process.wiring import Wiring
from frontends.responses.routes import routes as response_routes
from frontends.responses.runs import Runs
from frontends.routes.app import create_app
from frontends.server.connection import ClientConnection
from frontends.server.gateway import Gateway
from frontends.server.state import ServerState
from frontends.store.leases import LeasedRuns
from frontends.store.store import open_store
from ipc import cycles, metrics, shortage
from ipc.child import Child, Drain, Ready, Reconfigure, ToChild
from ipc.settings.frontend import FrontendSettings

_BACKLOG = 65535  # The kernel caps it at net.core.somaxconn.
_POLL_SECONDS = 0.05
# When nobody takes over, an idle connection gets only long enough for a request that is already on its way.
_IDLE_GRACE_SECONDS = 0.2
_FLUSH_SECONDS = 1.0

log = logging.getLogger(__name__)


class Frontend(uvicorn.Server):
    def __init__(self, child: Child[FrontendSettings]) -> None:
        settings = child.settings
        self._child = child
        self._wiring = wiring = Wiring(child)
        self._state = ServerState(settings.http, child.boot.slot)
        self._connections: set[ClientConnection] = set()
        self._store = open_store(settings.store, settings.state_dir)
        self._runs = Runs(self._store)
        self._video_runs = LeasedRuns[VideoRun](self._store)
        self._drain_asked = asyncio.Event()
        self._deadline = inf
        self._idle_deadline = inf
        routes = response_routes(wiring.proxy, self._store, self._runs, settings.http.max_body_bytes)
        routes += job_routes(wiring.proxy, self._store, self._video_runs, wiring.ids.next_id)
        if settings.link.forwarded_paths:
            from frontends.routes import forwarding

            routes += forwarding.routes(child.run_dir, settings.link.forwarded_paths)
        app = create_app(wiring.proxy.topology, wiring.proxy.telemetry, routes, self._lifespan)
        self._gateway = Gateway(settings, self._state, wiring.proxy, app, wiring.ids.next_id)
        wiring.on_topology.append(lambda: self._gateway.keys.set_added(wiring.proxy.topology.current.added_keys))
        wiring.clock.every(SWEEP_TICKS, self._tick)
        wiring.clock.every(2 * SWEEP_TICKS, Heap(self._state.budget).tick)
        wiring.clock.every(SWEEP_TICKS, partial(self._runs.keep_alive, interval=settings.timeouts.heartbeat))
        config = uvicorn.Config(
            app,
            http=ClientConnection,
            ws="none",
            lifespan="on",
            log_config=None,
            log_level="warning",
            backlog=_BACKLOG,
            ssl_certfile=settings.http.tls_cert,
            ssl_keyfile=settings.http.tls_key,
        )
        config.load()
        super().__init__(config)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `Child.attach` turns signals into a `Drain`.

    async def main_loop(self) -> None:
        # Collects rarely and little: what start-up made lives for ever, and requests are freed by reference counting.
        gc.freeze()
        gc.set_threshold(50_000, 20, 100)
        cycles.collect_regularly()
        self._child.send(Ready())
        await self._drain_asked.wait()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._state.draining = True
        for server in self.servers:
            server.close()  # Closes only this process's copy of the listener. Its queue stays with the supervisor.
        while self._has_work() and time.monotonic() < self._deadline:
            if time.monotonic() >= self._idle_deadline:
                for connection in tuple(self._connections):
                    connection.close_if_idle()
            await asyncio.sleep(_POLL_SECONDS)
        await self._end_the_rest()
        await self.lifespan.shutdown()

    async def _end_the_rest(self) -> None:
        proxy = self._wiring.proxy
        if proxy.exchanges:
            log.warning("the drain timeout ended %d requests", len(proxy.exchanges))
        proxy.fail_all(ApiError(503, "The server is stopping, and its drain timeout has run out.", code="draining"))
        flushed_by = time.monotonic() + _FLUSH_SECONDS
        while self._has_work() and time.monotonic() < flushed_by:
            for connection in tuple(self._connections):
                connection.close_if_idle()
            await asyncio.sleep(_POLL_SECONDS)

    def _tick(self, now: float) -> None:
        shortage.report(shortage.at_present())  # With no descriptor left, the loop drops new connections silently.
        self._state.refresh_date()
        self._child.counters.set(metrics.HELD_BYTES, self._state.budget.held, str(self._child.boot.slot))
        for connection in tuple(self._connections):
            connection.tick(now)

    def _has_work(self) -> bool:
        return bool(self._connections or self._gateway.cycles or len(self._runs) or len(self._video_runs))

    def _on_message(self, message: ToChild) -> None:
        if isinstance(message, Drain):
            now = time.monotonic()
            self._deadline = min(self._deadline, now + message.timeout)
            if not message.replaced:
                self._idle_deadline = now + _IDLE_GRACE_SECONDS
            self._drain_asked.set()
        elif isinstance(message, Reconfigure):
            self._wiring.set_models(self._child.decode_settings(message.settings))

    @asynccontextmanager
    async def _lifespan(self, _: Starlette) -> AsyncIterator[dict[str, object]]:
        yield {"gateway": self._gateway, "connections": self._connections}
        await asyncio.gather(self._runs.close(), self._video_runs.close())
        await self._store.close()
        self._wiring.close()

    async def run_on(self, listeners: list[socket.socket]) -> None:
        self._child.attach(self._on_message, self._child.settings.drain_timeout)
        # Until it can route, a frontend leaves the listeners' connections to its predecessor, or in their queues.
        starting = asyncio.create_task(self._wiring.start())
        stopping = asyncio.create_task(self._drain_asked.wait())
        await asyncio.wait([starting, stopping], return_when=asyncio.FIRST_COMPLETED)
        if starting.done():
            await starting
            await self.serve(listeners)
        else:
            self._wiring.close()
