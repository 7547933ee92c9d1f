"""The leader's end of a node channel: one follower, with its frontends and its generators."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from typing import Any, Protocol

from starlette.types import ASGIApp
from starlette.types import Message as AsgiMessage

from coordinator.cache_events.events import Apply, Warn
from coordinator.cluster.nodes import messages
from coordinator.cluster.nodes.channel import NodeChannel
from coordinator.cluster.nodes.election_order import Peer
from coordinator.core.link import FrontendId, FrontendLink, LinkHandler

log = logging.getLogger(__name__)


class FollowerListener(Protocol):
    def follower_reported(self, state: messages.NodeState) -> None: ...

    def follower_outvoted_us(self, order: list[Peer]) -> None: ...

    def follower_left(self, follower: "FollowerConnection") -> None: ...


class _Tunnel(asyncio.Transport):
    """The transport of a frontend on the follower's node. Its bytes travel inside the node channel."""

    def __init__(self, channel: NodeChannel, number: int, on_close: Callable[[int], None]) -> None:
        super().__init__()
        self._channel = channel
        self._number = number
        self._on_close = on_close

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        """The channel's own limit applies."""

    def write(self, data: Any) -> None:
        self._channel.send(messages.LinkData(self._number, data))

    def is_closing(self) -> bool:
        return bool(self._channel.close_reason)

    def close(self) -> None:
        self._channel.send(messages.LinkClosed(self._number))
        self._on_close(self._number)

    abort = close


class FollowerConnection:
    """Gives a follower's relayed links to `authority`, and its forwarded HTTP requests to `app`."""

    def __init__(
        self, listener: FollowerListener, authority: LinkHandler, app: ASGIApp, node: int, channel: NodeChannel
    ) -> None:
        self.node = node
        self.channel = channel
        self._listener = listener
        self._authority = authority
        self._app = app
        self._links: dict[int, FrontendLink] = {}
        # By serial: the task that answers a forwarded request, and an event that is set when its client hangs up.
        self._requests: dict[int, tuple[asyncio.Task[None], asyncio.Event]] = {}
        self._feeds: dict[int, Callable[[messages.KvEventBatch], None]] = {}
        self._serials = itertools.count()
        self._last_sent: dict[type, messages.Message] = {}

    def start(self) -> None:
        self.channel.attach(self._on_message, self._on_close)

    def send_if_changed(
        self, message: messages.TopologyUpdate | messages.ClusterState | messages.SupervisorUpdate
    ) -> None:
        if self._last_sent.get(type(message)) != message:
            self._last_sent[type(message)] = message
            for link in self._links.values():
                link.flush()  # Queued answers go first, because they name workers of the previous topology.
            self.channel.send(message)

    async def follow_cache(self, name: str, apply: Apply, warn: Warn) -> None:
        """Passes on the cache events of one of the follower's generators, until it is cancelled."""
        serial = next(self._serials)
        self._feeds[serial] = lambda batch: warn(batch.fault) if batch.fault else apply(batch.events)
        self.channel.send(messages.Subscribe(serial, name))
        try:
            await asyncio.Future()
        finally:
            del self._feeds[serial]
            self.channel.send(messages.Cancel(serial))

    def _on_message(self, message: messages.Message) -> None:
        match message:
            case messages.LinkData() if link := self._links.get(message.link):
                link.data_received(message.data)
            case messages.KvEventBatch() if feed := self._feeds.get(message.serial):
                feed(message)
            case messages.LinkOpened():
                link = self._links[message.link] = FrontendLink(self._authority, FrontendId(message.pid, self.node))
                link.connection_made(_Tunnel(self.channel, message.link, self._drop_link))
            case messages.LinkClosed():
                self._drop_link(message.link)
            case messages.NodeState() if message.node == self.node:
                self._listener.follower_reported(message)
            case messages.StepDown():
                self._listener.follower_outvoted_us(message.order)
            case messages.ForwardedRequest():
                hung_up = asyncio.Event()
                self._requests[message.serial] = asyncio.create_task(self._answer(message, hung_up)), hung_up
            case messages.Cancel() if message.serial in self._requests:
                _, hung_up = self._requests[message.serial]
                hung_up.set()

    def _on_close(self) -> None:
        for _, hung_up in self._requests.values():
            hung_up.set()
        # The follower's workers leave before its links do, or the freed capacity could go to those very workers.
        self._listener.follower_left(self)
        for number in list(self._links):
            self._drop_link(number)

    def _drop_link(self, number: int) -> None:
        if link := self._links.pop(number, None):
            link.connection_lost(None)

    async def _answer(self, request: messages.ForwardedRequest, hung_up: asyncio.Event) -> None:
        incoming: list[AsgiMessage] = [{"type": "http.request", "body": request.body}]
        outgoing: list[AsgiMessage] = []

        async def receive() -> AsgiMessage:
            if not incoming:
                await hung_up.wait()
            return incoming.pop() if incoming else {"type": "http.disconnect"}

        async def send(message: AsgiMessage) -> None:
            outgoing.append(message)

        scope = {"type": "http", "method": request.method, "path": request.path, "query_string": request.query}
        try:
            await self._app({**scope, "headers": []}, receive, send)
        except Exception:  # Starlette has already sent its 500.
            log.exception("%s %s from another node failed", request.method, request.path)
        finally:
            del self._requests[request.serial]
        head, *parts = outgoing
        body = b"".join(part.get("body", b"") for part in parts)
        self.channel.send(messages.ForwardedResponse(request.serial, head["status"], head["headers"], body))
