"""The port that other nodes call. Only a holder of the cluster's secret gets past the TLS handshake."""

import asyncio
import ipaddress
import logging
import ssl
from typing import TYPE_CHECKING

from coordinator.cluster.nodes.channel import Channel
from coordinator.cluster.nodes.claims import ClaimError, acquire, holds
from coordinator.cluster.nodes.messages import AskForId, Hello, Message, Turned, Welcome
from ipc.wire import WIRE_VERSION

if TYPE_CHECKING:
    from coordinator.cluster.nodes.coordinator import NodeCoordinator

_HANDSHAKE_SECONDS = 3

log = logging.getLogger(__name__)


class Door:
    def __init__(self, coordinator: "NodeCoordinator") -> None:
        self._coordinator, self._settings = coordinator, coordinator.settings.cluster
        self._networks = [ipaddress.ip_network(network, strict=False) for network in self._settings.allow]
        self._greetings: set[asyncio.Task[None]] = set()

    async def open(self, tls: ssl.SSLContext) -> asyncio.Server:
        node = self._coordinator.node
        return await asyncio.get_running_loop().create_server(
            lambda: Channel(self._connected),
            node.address,
            node.link_port,
            ssl=tls,
            ssl_handshake_timeout=_HANDSHAKE_SECONDS,
            backlog=1024,
        )

    def _connected(self, channel: Channel) -> None:
        task = asyncio.create_task(self._greet(channel))
        self._greetings.add(task)
        task.add_done_callback(self._greetings.discard)

    async def _greet(self, channel: Channel) -> None:
        try:
            greeting = await channel.first()
            answer = await self._judge(greeting, channel.peer)
        except OSError:
            channel.close()
            return
        except ClaimError as error:
            answer = Turned(str(error), lasting=True)
        channel.send(answer)
        if isinstance(answer, Welcome) and isinstance(greeting, Hello):
            self._coordinator.follower_came(greeting.report, channel)
        else:
            channel.close(politely=True)

    async def _judge(self, greeting: Message, peer: str) -> Welcome | Turned:
        coordinator, by_etcd = self._coordinator, bool(self._settings.etcd)
        if self._networks and not (peer and any(ipaddress.ip_address(peer) in net for net in self._networks)):
            return Turned(f"{peer} is not in its `cluster.allow`", lasting=True)
        if by_etcd != (isinstance(greeting, Hello) and greeting.by_etcd):
            return Turned("its cluster runs on etcd; join with --etcd" if by_etcd else "it uses no etcd", lasting=True)
        assert coordinator.claims
        if isinstance(greeting, AskForId):
            return Welcome(await acquire(coordinator.claims, greeting.claim, greeting.wanted))
        if not isinstance(greeting, Hello) or greeting.wire_version != WIRE_VERSION:
            return Turned(f"it runs a release with another wire version, {WIRE_VERSION}", lasting=True)
        node = greeting.report.node
        if not by_etcd and not await holds(coordinator.claims, node, greeting.claim):
            return Turned(f"it has given id {node} to another node", lasting=True, id_taken=True)
        if not coordinator.can_lead or node == coordinator.node.id:
            return Turned("it does not decide")
        return Welcome(coordinator.node.id)
