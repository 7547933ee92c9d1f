"""The coordinator's end of a frontend's link: a frame of calls comes in, and a frame of answers goes out."""

import asyncio
import logging
import socket
import struct
from collections.abc import Callable
from typing import NamedTuple, Protocol

from coordinator.net.keepalive import keep_alive
from ipc.framed import FramedProtocol
from ipc.link import Pong, Refused, Selected, ToCoordinator

log = logging.getLogger(__name__)


class FrontendId(NamedTuple):
    pid: int
    node: int | None = None  # None: this node


class LinkHandler(Protocol):
    """Answers the calls of frontends, or relays them to a coordinator that does."""

    def link_opened(self, link: "FrontendLink") -> None: ...

    def calls_received(self, link: "FrontendLink", calls: list[ToCoordinator]) -> None: ...

    def link_closed(self, link: "FrontendLink") -> None: ...


class FrontendLink(FramedProtocol[list[ToCoordinator], Selected | Refused | Pong]):
    """One frontend's connection. If it is dropped, the frontend reconnects and declares its load again."""

    def __init__(self, handler: LinkHandler, frontend: FrontendId | None) -> None:
        super().__init__(list[ToCoordinator])
        self._handler = handler
        self.frontend = frontend  # None: it came over TCP, so its process is unknown
        self.on_close: Callable[[FrontendLink], None] = lambda link: None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._handler.link_opened(self)

    def frame_received(self, content: list[ToCoordinator]) -> None:
        self._handler.calls_received(self, content)

    def connection_lost(self, exc: Exception | None) -> None:
        self._handler.link_closed(self)
        self.on_close(self)

    def peer_failed(self, reason: str) -> None:
        log.error("closing a frontend's link: %s", reason)


def open_link(handler: LinkHandler, transport: asyncio.Transport) -> FrontendLink:
    """Takes over a connection whose HTTP upgrade has been answered."""
    connection = transport.get_extra_info("socket")
    frontend = None
    if connection.family == socket.AF_UNIX:
        pid, _uid, _gid = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        frontend = FrontendId(pid)
    else:
        # A machine that vanishes closes nothing. Keep-alive ends its link, which releases its reservations.
        keep_alive(connection, idle=2, interval=1, timeout=5)
    link = FrontendLink(handler, frontend)
    transport.set_protocol(link)
    link.connection_made(transport)
    return link
