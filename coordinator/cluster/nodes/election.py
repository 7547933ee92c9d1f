"""The election order as this node knows it."""

import socket
from collections.abc import Callable

from coordinator.cluster.discovery.result import Feed
from coordinator.cluster.etcd.client import Etcd
from coordinator.cluster.etcd.mirror import Mirror
from coordinator.cluster.last_known import LastKnown
from coordinator.cluster.nodes.claims import Claim, Claims, EtcdClaims, FileClaims
from coordinator.cluster.nodes.election_order import Peer, ahead_of, read_order
from coordinator.cluster.nodes.membership import Membership
from ipc.addresses import host_port
from ipc.settings.cluster import ClusterSettings, NodeSettings


class Election:
    """The order comes from etcd. With no etcd, the fleet that the others join is first, and the only candidate."""

    def __init__(self, settings: ClusterSettings, node: NodeSettings, etcd: Etcd | None, known: LastKnown) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self.peer = Peer(node.id, f"https://{host_port(node.address, node.link_port)}", node.boot_id)
        self.claim = Claim(node.token, socket.gethostname())
        self.claims: Claims | None = None
        self.membership: Membership | None = None
        self.feeds: list[Feed] = []
        self._mirror: Mirror | None = None
        self._gossiped_order: list[Peer] | None = None
        if etcd:
            self._mirror = Mirror(etcd, f"/fleet/{settings.name}/coordinators/", known, self._mirrored)
            self.membership = Membership(etcd, settings, self.peer, self.claim, self._changed)
            self.claims = EtcdClaims(etcd, settings.name)
            self.feeds = [self._mirror, self.membership]
            self._changed()
        elif settings.coordinator_url:
            self.order = [Peer(0, settings.coordinator_url)]
        else:
            self.claims = FileClaims(node.state_dir, self.claim)
            self.order = [self.peer]

    @property
    def ahead(self) -> list[Peer]:
        return ahead_of(self.peer.node, self.order)

    @property
    def id_taken(self) -> bool:
        return bool(self.membership and self.membership.id_taken)

    @property
    def problem(self) -> str:
        return next((feed.problem for feed in self.feeds if feed.problem), "")

    @property
    def current(self) -> bool:
        """Whether a node that is missing from the order has really left."""
        return self._mirror.current if self._mirror else self.claims is not None

    def accept_gossip(self, order: list[Peer]) -> None:
        """Stores the order that a peer reported. It is used only while our etcd watch is down.

        Store it even while the watch seems fine, because the watch may have failed without our knowing yet.
        """
        if self._mirror:
            self._gossiped_order = order
            self._changed()

    def _mirrored(self) -> None:
        if self.current:
            self._gossiped_order = None
        self._changed()

    def _changed(self) -> None:
        assert self._mirror
        order = (not self.current and self._gossiped_order) or read_order(self._mirror.entries().values())
        # Leave out the entry of an earlier run of this fleet. This run's entry will come last.
        self.order = [peer for peer in order if peer.node != self.peer.node or peer == self.peer]
        self.on_change()
