"""Where this node stands: in etcd's line, behind the fleet that it joined, or first as the fleet that others join."""

import socket
from collections.abc import Callable

from coordinator.cluster.discovery.found import Feed
from coordinator.cluster.etcd.client import Etcd
from coordinator.cluster.etcd.mirror import Mirror
from coordinator.cluster.last_known import LastKnown
from coordinator.cluster.nodes.claims import Claim, Claims, EtcdClaims, FileClaims
from coordinator.cluster.nodes.line import Place, ahead_of, read_line
from coordinator.cluster.nodes.membership import Membership
from ipc.addresses import host_port
from ipc.settings.cluster import ClusterSettings, NodeSettings


class Election:
    def __init__(self, settings: ClusterSettings, node: NodeSettings, etcd: Etcd | None, known: LastKnown) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self.place = Place(node.id, f"https://{host_port(node.address, node.link_port)}", node.boot_id)
        self.claim = Claim(node.token, socket.gethostname())
        self.claims: Claims | None = None
        self.membership: Membership | None = None
        self.feeds: list[Feed] = []
        self._mirror: Mirror | None = None
        self._hearsay: list[Place] | None = None
        if etcd:
            self._mirror = Mirror(etcd, f"/fleet/{settings.name}/coordinators/", known, self._mirrored)
            self.membership = Membership(etcd, settings, self.place, self.claim, self._changed)
            self.claims, self.feeds = EtcdClaims(etcd, settings.name), [self._mirror, self.membership]
            self._changed()
        elif settings.coordinator_url:
            self.line = [Place(0, settings.coordinator_url)]
        else:
            self.claims, self.line = FileClaims(node.state_dir, self.claim), [self.place]

    @property
    def ahead(self) -> list[Place]:
        return ahead_of(self.place.node, self.line)

    @property
    def problem(self) -> str:
        return next((feed.problem for feed in self.feeds if feed.problem), "")

    @property
    def current(self) -> bool:
        """Whether a node that is missing from the line has really left."""
        return self._mirror.current if self._mirror else self.claims is not None

    def hear(self, line: list[Place]) -> None:
        """Another node's word on the line. It counts while etcd is out of reach, which we may have yet to notice."""
        if self._mirror:
            self._hearsay = line
            self._changed()

    def _mirrored(self) -> None:
        if self.current:
            self._hearsay = None
        self._changed()

    def _changed(self) -> None:
        assert self._mirror
        line = (not self.current and self._hearsay) or read_line(self._mirror.entries().values())
        # A place from an earlier run of this fleet is not ours: we will come last.
        self.line = [place for place in line if place.node != self.place.node or place == self.place]
        self.on_change()
