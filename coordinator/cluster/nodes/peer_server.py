"""The port that other nodes call. Only a holder of the cluster's secret gets past the TLS handshake."""

import asyncio
import ipaddress
import logging
import ssl
from typing import TYPE_CHECKING

from coordinator.cluster.nodes.channel import NodeChannel
from coordinator.cluster.nodes.claims import ClaimError, acquire, holds
from coordinator.cluster.nodes.messages import Hello, IdRequest, Message, Rejected, Welcome
from ipc.wire import WIRE_VERSION

if TYPE_CHECKING:
    from coordinator.cluster.nodes.coordinator import NodeCoordinator

_HANDSHAKE_SECONDS = 3

log = logging.getLogger(__name__)


class PeerServer:
    def __init__(self, coordinator: "NodeCoordinator") -> None:
        self._coordinator, self._settings = coordinator, coordinator.settings.cluster
        self._networks = [ipaddress.ip_network(network, strict=False) for network in self._settings.allow]
        self._greetings: set[asyncio.Task[None]] = set()

    async def open(self, tls: ssl.SSLContext) -> asyncio.Server:
        node = self._coordinator.node
        return await asyncio.get_running_loop().create_server(
            lambda: NodeChannel(self._connected),
            node.address,
            node.link_port,
            ssl=tls,
            ssl_handshake_timeout=_HANDSHAKE_SECONDS,
            backlog=1024,
        )

    def _connected(self, channel: NodeChannel) -> None:
        task = asyncio.create_task(self._greet(channel))
        self._greetings.add(task)
        task.add_done_callback(self._greetings.discard)

    async def _greet(self, channel: NodeChannel) -> None:
        try:
            greeting = await channel.first()
            answer = await self._authorize(greeting, channel.peer_address)
        except OSError:
            channel.close()
            return
        except ClaimError as error:
            answer = Rejected(str(error), permanent=True)
        channel.send(answer)
        if isinstance(answer, Welcome) and isinstance(greeting, Hello):
            self._coordinator.follower_came(greeting.report, channel)
        else:
            channel.close(politely=True)

    async def _authorize(self, greeting: Message, peer: str) -> Welcome | Rejected:
        coordinator, by_etcd = self._coordinator, bool(self._settings.etcd)
        if self._networks and not (peer and any(ipaddress.ip_address(peer) in net for net in self._networks)):
            return Rejected(f"{peer} is not in its `cluster.allow`", permanent=True)
        if by_etcd != (isinstance(greeting, Hello) and greeting.by_etcd):
            return Rejected(
                "its cluster runs on etcd; join with --etcd" if by_etcd else "it uses no etcd", permanent=True
            )
        assert coordinator.claims
        if isinstance(greeting, IdRequest):
            return Welcome(await acquire(coordinator.claims, greeting.claim, greeting.wanted))
        if not isinstance(greeting, Hello) or greeting.wire_version != WIRE_VERSION:
            return Rejected(f"it runs a release with another wire version, {WIRE_VERSION}", permanent=True)
        node = greeting.report.node
        if not by_etcd and not await holds(coordinator.claims, node, greeting.claim):
            return Rejected(f"it has given id {node} to another node", permanent=True, id_taken=True)
        if not coordinator.can_lead or node == coordinator.node.id:
            return Rejected("it does not decide")
        return Welcome(coordinator.node.id)
