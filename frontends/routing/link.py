"""The frontend's end of the coordinator link. It dials again whenever the connection is lost."""

import asyncio
import logging
from collections.abc import Callable
from typing import Protocol

from ipc.framed import FramedProtocol
from ipc.link import ToCoordinator, ToFrontend, upgrade_request
from ipc.rundir import COORDINATOR_SOCKET, RunDir

_RECONNECT_SECONDS = 0.1
_MAX_HEAD_BYTES = 8192

log = logging.getLogger(__name__)


class LinkListener(Protocol):
    def on_link_up(self, send: Callable[[ToCoordinator], None]) -> None: ...

    def on_link_down(self) -> None: ...

    def on_messages(self, messages: list[ToFrontend]) -> None: ...


class CoordinatorLink:
    def __init__(self, listener: LinkListener, run_dir: RunDir) -> None:
        self._listener = listener
        self._connection: _Connection | None = None
        self._task = asyncio.get_running_loop().create_task(self._stay_connected(run_dir))

    def close(self) -> None:
        self._task.cancel()
        if self._connection:
            self._connection.close()

    async def _stay_connected(self, run_dir: RunDir) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                socket_path = run_dir.socket_path(COORDINATOR_SOCKET)  # anew, as the directory may be a new one
                _, connection = await loop.create_unix_connection(lambda: _Connection(self._listener), socket_path)
            except OSError as error:
                log.debug("the coordinator cannot be reached: %s", error)
            else:
                self._connection = connection
                await connection.closed.wait()
                self._listener.on_link_down()
            await asyncio.sleep(_RECONNECT_SECONDS)


class _Connection(FramedProtocol[list[ToFrontend], ToCoordinator]):
    def __init__(self, listener: LinkListener) -> None:
        super().__init__(list[ToFrontend])
        self.closed = asyncio.Event()
        self._listener = listener
        self._head: bytes | None = b""  # the reply to the upgrade, until it is whole

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.write(upgrade_request())

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()

    def data_received(self, data: bytes) -> None:
        super().data_received(data if self._head is None else self._read_head(self._head + data))

    def frame_received(self, content: list[ToFrontend]) -> None:
        self._listener.on_messages(content)

    def peer_failed(self, reason: str) -> None:
        log.error("the coordinator link failed: %s", reason)

    def _read_head(self, received: bytes) -> bytes:
        """Returns the bytes that follow the head."""
        head, found, rest = received.partition(b"\r\n\r\n")
        if not found and len(received) < _MAX_HEAD_BYTES:
            self._head = received
            return b""
        if not head.startswith(b"HTTP/1.1 101"):
            self.abort(f"it answered {head.splitlines()[0][:100]!r}")
            return b""
        self._head = None
        self._listener.on_link_up(self.send)
        return rest
