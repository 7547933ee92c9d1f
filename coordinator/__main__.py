"""The coordinator's process: `python -m coordinator FD`, started by the supervisor."""

import asyncio
import contextlib
import gc
import socket
import time

import uvloop
from starlette.types import ASGIApp

from coordinator.core.coordinator import Coordinator, WorkerNaming
from coordinator.server.app import create_app
from coordinator.server.http_server import HttpServer
from coordinator.workers.client import open_session
from ipc import cycles
from ipc.child import Child, Drain, ProcessTable, Ready, Reconfigure, ToChild
from ipc.settings.coordinator import CoordinatorSettings

_LAST_REPLIES_SECONDS = 1.0
# More than a scrape makes and frees, so that none starts a collection, which would hold up selections.
_YOUNG_OBJECTS = 20_000


class CoordinatorProcess:
    """Starts the coordinator, passes it the supervisor's messages, and stops it in order."""

    def __init__(self, child: Child[CoordinatorSettings]) -> None:
        self._child = child
        self._inbox: asyncio.Queue[ToChild] = asyncio.Queue()

    async def run(self) -> None:
        self._child.attach(self._inbox.put_nowait, _LAST_REPLIES_SECONDS)
        # Wait for the process table. A topology made without it would say that the supervised workers are gone.
        while not isinstance(message := await self._inbox.get(), ProcessTable):
            if isinstance(message, Drain):
                return
            if isinstance(message, Reconfigure):
                self._child.settings = self._child.decode_settings(message.settings)
        async with contextlib.AsyncExitStack() as cleanup:
            coordinator, app = await self._start(message, cleanup)
            server = HttpServer()
            sockets = [socket.socket(fileno=descriptor) for descriptor in self._child.boot.sockets]
            await server.start(coordinator, app, sockets)
            gc.freeze()
            gc.set_threshold(_YOUNG_OBJECTS)
            cycles.collect_regularly()
            self._child.send(Ready())
            await self._serve(coordinator)
            server.stop_accepting()
            coordinator.shutdown()
            await server.finish(_LAST_REPLIES_SECONDS)
            await coordinator.keys.close()

    async def _start(self, table: ProcessTable, cleanup: contextlib.AsyncExitStack) -> tuple[Coordinator, ASGIApp]:
        session = await cleanup.enter_async_context(open_session())
        if self._child.settings.cluster.active:
            from coordinator.cluster.start import start  # Imported late, so that one machine never loads it.

            return await start(self._child, table, session, cleanup)
        coordinator = Coordinator(self._child, table, session, WorkerNaming())
        await coordinator.start()
        return coordinator, create_app(coordinator)

    async def _serve(self, coordinator: Coordinator) -> None:
        """Returns when a successor takes over or, if the fleet stops, when its frontends have gone."""
        while not isinstance(message := await self._inbox.get(), Drain):
            self._handle(coordinator, message)
        if message.replaced:
            return
        coordinator.stop()
        deadline = time.monotonic() + message.timeout
        while any(link.frontend for link in coordinator.publisher.links) and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
            while not self._inbox.empty():
                if isinstance(later := self._inbox.get_nowait(), Drain):
                    deadline = min(deadline, time.monotonic() + later.timeout)
                self._handle(coordinator, later)

    def _handle(self, coordinator: Coordinator, message: ToChild) -> None:
        if isinstance(message, ProcessTable):
            coordinator.set_process_table(message)
        elif isinstance(message, Reconfigure):
            coordinator.configure(self._child.decode_settings(message.settings))


if __name__ == "__main__":
    uvloop.run(CoordinatorProcess(Child(CoordinatorSettings)).run())
