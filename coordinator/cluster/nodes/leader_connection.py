"""A standby's end of a node link: the coordinator that decides for it."""

import asyncio
import itertools
from typing import TYPE_CHECKING

from coordinator.cache_events.service import follow_generator
from coordinator.cluster.nodes import messages
from coordinator.cluster.nodes.channel import NodeChannel
from coordinator.cluster.nodes.election_order import Peer
from coordinator.server.link import FrontendLink
from ipc.workers import Topology

if TYPE_CHECKING:
    from coordinator.cluster.nodes.coordinator import NodeCoordinator


class RelayedLink(FrontendLink):
    """A frontend's link, passed on unread. It ends with the node link, and the frontend then declares afresh."""

    def __init__(self, coordinator: "NodeCoordinator", leader: "LeaderConnection", number: int) -> None:
        super().__init__(coordinator)
        self._leader, self._number = leader, number

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._leader.links[self._number] = self
        self._leader.channel.send(messages.LinkOpened(self._number, self.pid or 0))

    def data_received(self, data: bytes) -> None:
        self._leader.channel.send(messages.LinkData(self._number, data))

    def connection_lost(self, exc: Exception | None) -> None:
        del self._leader.links[self._number]
        self._leader.channel.send(messages.LinkClosed(self._number))
        super().connection_lost(exc)


class LeaderConnection:
    def __init__(self, coordinator: "NodeCoordinator", peer: Peer, channel: NodeChannel) -> None:
        self.peer, self.channel = peer, channel
        self.links: dict[int, RelayedLink] = {}
        self.topology: Topology | None = None
        self.drained: tuple[str, ...] = ()
        self._coordinator = coordinator
        self._serials = itertools.count()
        self._asks: dict[int, asyncio.Future[messages.ForwardedResponse]] = {}
        self._feeds: dict[int, asyncio.Task[None]] = {}
        self._reported: messages.NodeState | None = None

    def start(self) -> None:
        self.channel.attach(self._on_message, self._on_close)

    def new_link(self) -> FrontendLink:
        return RelayedLink(self._coordinator, self, next(self._serials))

    def report(self, report: messages.NodeState) -> None:
        if report != self._reported:
            self._reported = report
            self.channel.send(report)

    async def ask(self, method: str, path: str, query: bytes = b"", body: bytes = b"") -> messages.ForwardedResponse:
        """Raises `ConnectionError` when the link ends first, which a silent leader's soon does."""
        if self.channel.closed:
            raise ConnectionError(self.channel.closed)
        serial = next(self._serials)
        answer = self._asks[serial] = asyncio.Future[messages.ForwardedResponse]()
        self.channel.send(messages.ForwardedRequest(serial, method, path, query, body))
        try:
            return await answer
        finally:
            if self._asks.pop(serial, None):
                self.channel.send(messages.Cancel(serial))

    def _on_message(self, message: messages.Message) -> None:
        match message:
            case messages.LinkData() if link := self.links.get(message.link):
                link.write(message.data)
            case messages.LinkClosed() if link := self.links.get(message.link):
                link.close()
            case messages.TopologyUpdate():
                self.topology = message.topology
                self._coordinator.publish()  # At once: the next answers may name its workers.
            case messages.ClusterState():
                self._coordinator.adopt(message)
            case messages.Drained():
                self.drained = message.workers
                self._coordinator.changed()
            case messages.ForwardedResponse() if (answer := self._asks.pop(message.serial, None)) and not answer.done():
                answer.set_result(message)
            case messages.Subscribe():
                self._feeds[message.serial] = asyncio.create_task(self._pass_on_cache_events(message))
            case messages.Cancel() if feed := self._feeds.pop(message.serial, None):
                feed.cancel()

    def _on_close(self) -> None:
        for feed in self._feeds.values():
            feed.cancel()
        for answer in self._asks.values():
            if not answer.done():
                answer.set_exception(ConnectionError(self.channel.closed))
        self._coordinator.leader_lost(self)

    async def _pass_on_cache_events(self, wish: messages.Subscribe) -> None:
        await follow_generator(
            self._coordinator.child.run_dir,
            wish.name,
            lambda events: self.channel.send(messages.KvEventBatch(wish.serial, events)),
            lambda fault: self.channel.send(messages.KvEventBatch(wish.serial, fault=fault)),
        )
