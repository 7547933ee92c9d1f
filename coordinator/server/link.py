"""The coordinator's end of a frontend's link: one frame of calls in, one frame of answers out."""

import asyncio
import logging
import socket
import struct
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from coordinator.keepalive import keep_alive
from ipc.link import Declare, Finish, FirstToken, Outcome, Ping, Pong, Refused, Select, Selected, ToCoordinator
from ipc.wire import FrameReader, WireError, frame
from ipc.workers import Role

if TYPE_CHECKING:
    from coordinator.core import Coordinator

# A frontend that has left this much unread is stuck. It reconnects and declares its load if it recovers.
_MAX_UNSENT_BYTES = 64 * 2**20
_OK, _FAILED = Outcome.OK, Outcome.FAILED

log = logging.getLogger(__name__)


class FrontendLink(asyncio.Protocol):
    def __init__(self, coordinator: "Coordinator") -> None:
        self._coordinator = coordinator
        self._router = coordinator.router
        self._session = self._router.open(self._deliver)
        self._reader = FrameReader[list[ToCoordinator]](list[ToCoordinator])
        self._answers: list[Selected | Refused | Pong] = []
        self._postponed: dict[tuple[int, Role], Select] = {}
        self._call_soon: Callable[[Callable[[], None]], object] = asyncio.get_running_loop().call_soon
        self.pid: int | None = None  # None: it comes from another machine

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(_MAX_UNSENT_BYTES)
        peer = transport.get_extra_info("socket")
        if peer.family == socket.AF_UNIX:
            self.pid = struct.unpack("3i", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
        else:
            # A machine that vanishes closes nothing, and its load must not stay on the books.
            keep_alive(peer, idle=2, interval=1, timeout=5)
        self._coordinator.link_opened(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._postponed.clear()
        self._router.drop(self._session, time.monotonic())
        self._coordinator.link_closed(self)

    def pause_writing(self) -> None:
        log.warning("closing the link of a frontend that does not read it")
        self._transport.abort()

    def data_received(self, data: bytes) -> None:
        try:
            batches = self._reader.feed(data)
        except WireError as error:
            log.error("closing a link that sent a bad frame: %s", error)
            self._transport.abort()
            return
        coordinator, router, session, answers = self._coordinator, self._router, self._session, self._answers
        now, succeeded = time.monotonic(), coordinator.succeeded
        for batch in batches:
            for message in batch:
                if type(message) is Select:
                    if coordinator.admission_paused:
                        self._postponed[message.req_id, message.role] = message
                    elif answer := router.select(session, message, now):
                        answers.append(answer)
                elif type(message) is Finish:
                    if self._postponed:
                        self._postponed.pop((message.req_id, message.role), None)
                    if worker := router.finish(session, message, now):
                        if message.outcome is _OK:
                            succeeded.add(worker)
                        elif message.outcome >= _FAILED:
                            coordinator.failed(worker, message.outcome, now)
                elif type(message) is FirstToken:
                    router.first_token(session, message.req_id, message.role, now)
                elif type(message) is Ping:
                    coordinator.registry.produced(message.active, now)
                    answers.append(Pong(message.serial))
                elif type(message) is Declare:
                    self._postponed.clear()
                    router.declare(session, message.held, now)
                    coordinator.link_declared(self)
        self._flush()

    def resume_admissions(self, now: float) -> None:
        postponed, self._postponed = self._postponed, {}
        for select in postponed.values():
            if answer := self._router.select(self._session, select, now):
                self._deliver(answer)

    def write(self, data: bytes) -> None:
        """Answers go first, as they name workers of the topology that they were made under."""
        self._flush()
        if not self._transport.is_closing():
            self._transport.write(data)

    def close(self) -> None:
        self._transport.close()

    def _deliver(self, answer: Selected | Refused) -> None:
        if not self._answers:
            self._call_soon(self._flush)
        self._answers.append(answer)

    def _flush(self) -> None:
        if self._answers:
            if not self._transport.is_closing():
                self._transport.write(frame(self._answers))
            self._answers.clear()
