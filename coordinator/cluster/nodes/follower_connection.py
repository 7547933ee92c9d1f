"""The deciding coordinator's end of a node link: one other node, with its frontends and its generators."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from starlette.types import Message as AsgiMessage

from coordinator.cache_events.events import Event
from coordinator.cluster.nodes import messages
from coordinator.cluster.nodes.channel import NodeChannel
from coordinator.server.link import FrontendLink

if TYPE_CHECKING:
    from coordinator.cluster.nodes.coordinator import NodeCoordinator

log = logging.getLogger(__name__)


class _Tunnel(asyncio.Transport):
    """Stands for the connection of a frontend on the other node."""

    def __init__(self, channel: NodeChannel, number: int, on_close: Callable[[int], None]) -> None:
        super().__init__()
        self._channel, self._number, self._on_close = channel, number, on_close

    def write(self, data: Any) -> None:
        self._channel.send(messages.LinkData(self._number, data))

    def is_closing(self) -> bool:
        return bool(self._channel.closed)

    def close(self) -> None:
        self._channel.send(messages.LinkClosed(self._number))
        self._on_close(self._number)

    abort = close


class RemoteLink(FrontendLink):
    def __init__(self, coordinator: "NodeCoordinator", frontend: tuple[int, int], tunnel: _Tunnel) -> None:
        super().__init__(coordinator)
        self.frontend, self._transport = frontend, tunnel  # the node and the pid

    def write(self, data: bytes) -> None:
        """Its own node tells it the topology."""
        self._flush()


class FollowerConnection:
    def __init__(self, coordinator: "NodeCoordinator", node: int, channel: NodeChannel) -> None:
        self.node, self.channel = node, channel
        self._coordinator = coordinator
        self._links: dict[int, RemoteLink] = {}
        self._asks: dict[int, tuple[asyncio.Task[None], asyncio.Event]] = {}
        self._feeds: dict[int, Callable[[messages.KvEventBatch], None]] = {}
        self._serials = itertools.count()
        self._told: dict[type, messages.Message] = {}

    def start(self) -> None:
        self.channel.attach(self._on_message, self._on_close)

    def tell(self, news: messages.TopologyUpdate | messages.ClusterState | messages.Drained) -> None:
        """Sends it unless it is what was last sent."""
        if self._told.get(type(news)) != news:
            self._told[type(news)] = news
            for link in self._links.values():
                link.write(b"")  # Answers go first, as they name workers of the topology they were made under.
            self.channel.send(news)

    async def follow_cache(self, name: str, apply: Callable[[list[Event]], None], warn: Callable[[str], None]) -> None:
        serial = next(self._serials)
        self._feeds[serial] = lambda news: warn(news.fault) if news.fault else apply(news.events)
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
                tunnel = _Tunnel(self.channel, message.link, self._drop)
                link = self._links[message.link] = RemoteLink(self._coordinator, (self.node, message.pid), tunnel)
                self._coordinator.link_opened(link)
            case messages.LinkClosed():
                self._drop(message.link)
            case messages.NodeState() if message.node == self.node:
                self._coordinator.node_reported(message)
            case messages.StepDown():
                self._coordinator.election.hear(message.order)
            case messages.ForwardedRequest():
                hung_up = asyncio.Event()
                self._asks[message.serial] = asyncio.create_task(self._answer(message, hung_up)), hung_up
            case messages.Cancel() if message.serial in self._asks:
                self._asks[message.serial][1].set()

    def _on_close(self) -> None:
        for _, hung_up in self._asks.values():
            hung_up.set()
        # First, so that the room which its requests leave is not given to its own generators.
        self._coordinator.follower_left(self)
        for number in list(self._links):
            self._drop(number)

    def _drop(self, number: int) -> None:
        if link := self._links.pop(number, None):
            link.connection_lost(None)

    async def _answer(self, ask: messages.ForwardedRequest, hung_up: asyncio.Event) -> None:
        incoming: list[AsgiMessage] = [{"type": "http.request", "body": ask.body}]
        outgoing: list[AsgiMessage] = []

        async def receive() -> AsgiMessage:
            if not incoming:
                await hung_up.wait()
            return incoming.pop() if incoming else {"type": "http.disconnect"}

        async def send(message: AsgiMessage) -> None:
            outgoing.append(message)

        scope = {"type": "http", "method": ask.method, "path": ask.path, "query_string": ask.query, "headers": []}
        try:
            await self._coordinator.app(scope, receive, send)
        except Exception:  # Starlette has sent its 500.
            log.exception("%s %s from another node failed", ask.method, ask.path)
        finally:
            del self._asks[ask.serial]
        head, *parts = outgoing
        body = b"".join(part.get("body", b"") for part in parts)
        self.channel.send(messages.ForwardedResponse(ask.serial, head["status"], head["headers"], body))
