"""A follower's end of a node channel: the leader, which is the authority for this node's frontends."""

import asyncio
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from msgspec.structs import replace

from coordinator.cache_events.service import follow_generator
from coordinator.cluster.nodes import messages
from coordinator.cluster.nodes.channel import NodeChannel
from coordinator.cluster.nodes.election_order import Peer
from coordinator.cluster.nodes.naming import ClusterNaming
from coordinator.core.coordinator import Coordinator
from coordinator.core.link import FrontendLink
from ipc.child import EngineVerdict, ProcessState
from ipc.link import ToCoordinator
from ipc.replicas import Demand
from ipc.wire import frame
from ipc.workers import Topology, WorkerSpec


class LeaderListener(Protocol):
    def leader_reported(self, state: messages.ClusterState) -> None: ...

    def leader_lost(self, leader: "LeaderConnection") -> None: ...


class LeaderConnection:
    """An `Authority` that relays frontends' calls to the leader, and takes the leader's word on workers and load."""

    def __init__(
        self,
        listener: LeaderListener,
        coordinator: Coordinator,
        naming: ClusterNaming,
        peer: Peer,
        channel: NodeChannel,
    ) -> None:
        self.peer = peer
        self.channel = channel
        self.topology: Topology | None = None
        self.status: dict[str, Any] = {}  # the leader's `/status`, as last fetched for our own
        self._listener = listener
        self._coordinator = coordinator
        self._naming = naming
        self._serials = itertools.count()
        self._links: dict[int, FrontendLink] = {}
        self._link_numbers: dict[FrontendLink, int] = {}
        self._requests: dict[int, asyncio.Future[messages.ForwardedResponse]] = {}
        self._feeds: dict[int, asyncio.Task[None]] = {}
        self._supervisor_update = messages.SupervisorUpdate(())
        self._reported: messages.NodeState | None = None

    def start(self) -> None:
        self.channel.attach(self._on_message, self._on_close)

    def link_opened(self, link: FrontendLink) -> None:
        number = self._link_numbers[link] = next(self._serials)
        self._links[number] = link
        self.channel.send(messages.LinkOpened(number, link.frontend.pid if link.frontend else 0))

    def calls_received(self, link: FrontendLink, calls: list[ToCoordinator]) -> None:
        self.channel.send(messages.LinkData(self._link_numbers[link], frame(calls)))

    def link_closed(self, link: FrontendLink) -> None:
        number = self._link_numbers.pop(link)
        del self._links[number]
        self.channel.send(messages.LinkClosed(number))

    def frontend_topology(self, own: Topology) -> Topology:
        return replace(self._naming.inward_topology(self.topology), ready=own.ready) if self.topology else own

    def drained(self, states: Mapping[str, ProcessState], now: float) -> tuple[str, ...]:
        return tuple(name for name in self._supervisor_update.drained if states.get(name) == "draining")

    def verdicts(self, workers: Iterable[WorkerSpec]) -> tuple[EngineVerdict, ...]:
        return self._supervisor_update.verdicts

    def demand(self, now: float) -> Demand:
        return self._supervisor_update.demand

    def worker_entries(self) -> list[dict[str, Any]]:
        return self.status.get("workers") or self._coordinator.local_authority.worker_entries()

    def queue_length(self) -> int:
        return int(self.status.get("queued", 0))

    def report(self, state: messages.NodeState) -> None:
        if state != self._reported:
            self._reported = state
            self.channel.send(state)

    async def forward(
        self, method: str, path: str, query: bytes = b"", body: bytes = b""
    ) -> messages.ForwardedResponse:
        """Raises `ConnectionError` if the channel closes first. Heartbeats soon close that of a silent leader."""
        if self.channel.close_reason:
            raise ConnectionError(self.channel.close_reason)
        serial = next(self._serials)
        response = self._requests[serial] = asyncio.Future[messages.ForwardedResponse]()
        self.channel.send(messages.ForwardedRequest(serial, method, path, query, body))
        try:
            return await response
        finally:
            if self._requests.pop(serial, None):
                self.channel.send(messages.Cancel(serial))

    def _on_message(self, message: messages.Message) -> None:
        match message:
            case messages.LinkData() if link := self._links.get(message.link):
                link.write(message.data)
            case messages.LinkClosed() if link := self._links.get(message.link):
                link.close()
            case messages.TopologyUpdate():
                self.topology = message.topology
                self._coordinator.publish()  # At once, because the next answers may name the new workers.
            case messages.ClusterState():
                self._listener.leader_reported(message)
            case messages.SupervisorUpdate():
                before = self._supervisor_update
                self._supervisor_update = message
                if (before.drained, before.verdicts) != (message.drained, message.verdicts):
                    self._coordinator.changed()
                self._coordinator.report_demand()
            case messages.ForwardedResponse() if response := self._requests.pop(message.serial, None):
                if not response.done():
                    response.set_result(message)
            case messages.Subscribe():
                self._feeds[message.serial] = asyncio.create_task(self._relay_cache_events(message))
            case messages.Cancel() if feed := self._feeds.pop(message.serial, None):
                feed.cancel()

    def _on_close(self) -> None:
        for feed in self._feeds.values():
            feed.cancel()
        for response in self._requests.values():
            if not response.done():
                response.set_exception(ConnectionError(self.channel.close_reason))
        self._listener.leader_lost(self)

    async def _relay_cache_events(self, subscription: messages.Subscribe) -> None:
        await follow_generator(
            self._coordinator.child.run_dir,
            subscription.name,
            lambda events: self.channel.send(messages.KvEventBatch(subscription.serial, events)),
            lambda fault: self.channel.send(messages.KvEventBatch(subscription.serial, fault=fault)),
        )
