"""The port that other nodes call. Only a holder of the cluster's secret gets past the TLS handshake."""

import asyncio
import ipaddress
import ssl

from coordinator.cluster.nodes.channel import NodeChannel
from coordinator.cluster.nodes.claims import ClaimError, acquire, holds
from coordinator.cluster.nodes.messages import Hello, IdRequest, Message, Rejected, Welcome
from coordinator.cluster.nodes.node import Node
from ipc.settings.cluster import ClusterSettings
from ipc.wire import WIRE_VERSION, is_compatible

_HANDSHAKE_SECONDS = 3


class PeerServer:
    """Accepts followers, and gives out node ids in a cluster that has no etcd."""

    def __init__(self, node: Node, settings: ClusterSettings) -> None:
        self._node = node
        self._by_etcd = bool(settings.etcd)
        self._networks = [ipaddress.ip_network(network, strict=False) for network in settings.allow]
        self._greetings: set[asyncio.Task[None]] = set()

    async def listen(self, tls: ssl.SSLContext) -> asyncio.Server:
        return await asyncio.get_running_loop().create_server(
            lambda: NodeChannel(self._connected),
            self._node.settings.address,
            self._node.settings.link_port,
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
            greeting = await channel.first_message()
            answer = await self._authorize(greeting, channel.peer_address)
        except OSError:
            channel.disconnect()
            return
        except ClaimError as error:
            answer = Rejected(str(error), permanent=True)
        channel.send(answer)
        if isinstance(answer, Welcome) and isinstance(greeting, Hello):
            self._node.follower_joined(greeting.state, channel)
        else:
            channel.disconnect(flush=True)

    async def _authorize(self, greeting: Message, address: str) -> Welcome | Rejected:
        if self._networks and not (address and any(ipaddress.ip_address(address) in net for net in self._networks)):
            return Rejected(f"{address} is not in its `cluster.allow`", permanent=True)
        if self._by_etcd != (isinstance(greeting, Hello) and greeting.by_etcd):
            reason = "its cluster runs on etcd; join with --etcd" if self._by_etcd else "it uses no etcd"
            return Rejected(reason, permanent=True)
        claims = self._node.election.claims
        assert claims
        if isinstance(greeting, IdRequest):
            return Welcome(await acquire(claims, greeting.claim, greeting.wanted))
        if not isinstance(greeting, Hello) or not is_compatible(greeting.wire_version):
            return Rejected(f"it runs a release whose wire version, {WIRE_VERSION}, is too far off", permanent=True)
        caller = greeting.state.node
        if not self._by_etcd and not await holds(claims, caller, greeting.claim):
            return Rejected(f"it has given id {caller} to another node", permanent=True, id_taken=True)
        if not self._node.can_lead or caller == self._node.id:
            return Rejected("it does not decide")
        return Welcome(self._node.id)
