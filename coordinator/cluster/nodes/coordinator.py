"""The coordinator of a node. It decides unless it follows another, and stays ready to decide when it does."""

import logging
import ssl
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import aiohttp
from msgspec.structs import replace
from starlette.types import ASGIApp

from coordinator.cache_events.events import Event
from coordinator.cache_events.service import follow_generator
from coordinator.cluster.discovery import etcd_workers
from coordinator.cluster.discovery.coordinator import DiscoveringCoordinator
from coordinator.cluster.discovery.sources import DiscoverySources
from coordinator.cluster.last_known import LastKnown
from coordinator.cluster.nodes import status
from coordinator.cluster.nodes.channel import NodeChannel
from coordinator.cluster.nodes.claims import node_name
from coordinator.cluster.nodes.dialer import LeaderDialer
from coordinator.cluster.nodes.election import Election
from coordinator.cluster.nodes.election_order import Peer, better_than
from coordinator.cluster.nodes.follower_connection import FollowerConnection, RemoteLink
from coordinator.cluster.nodes.leader_connection import LeaderConnection
from coordinator.cluster.nodes.messages import ClusterState, Drained, Hello, NodeState, StepDown, TopologyUpdate
from coordinator.cluster.nodes.naming import ClusterNaming, local_name
from coordinator.cluster.nodes.table import NodeTable
from coordinator.cluster.nodes.tokenizers import MissingTokenizers
from coordinator.core import GRACE_SECONDS
from coordinator.server.link import FrontendLink
from coordinator.workers.overrides import OverrideError
from ipc.child import Child, FleetState, ProcessState, ProcessTable
from ipc.settings.coordinator import CoordinatorSettings
from ipc.workers import Topology, Worker, WorkerSpec

_REPORTS_FILE = "nodes.msgpack"  # in the run directory, since reports hold engines' keys

log = logging.getLogger(__name__)


class NodeCoordinator(DiscoveringCoordinator):
    app: ASGIApp  # answers what followers ask

    def __init__(
        self,
        child: Child[CoordinatorSettings],
        process_table: ProcessTable,
        session: aiohttp.ClientSession,
        sources: DiscoverySources,
        election: Election,
        tls: ssl.SSLContext,
    ) -> None:
        assert child.settings.node
        self.node, self.election, self.claims = child.settings.node, election, election.claims
        self.leader: LeaderConnection | None = None
        self.followers: dict[int, FollowerConnection] = {}
        self.dialer = LeaderDialer(tls, self._hello, self._follow, self.changed)
        self.leaders_status: dict[str, Any] = {}  # as last fetched for our own `/status`
        self._naming = ClusterNaming(self.node, child.run_dir)
        self._saved = LastKnown(child.run_dir, _REPORTS_FILE)
        self.table = NodeTable(self.node.id, self._saved.get("reports", list[NodeState]) or ())
        # Other nodes' frontends, by node and pid, that may hold load which we have yet to hear of.
        self._awaited = {(report.node, pid) for report in self.table.reports.values() for pid in report.frontends}
        self._load_unsure_until = 0.0
        self._id_taken = False
        self._tokenizers = MissingTokenizers(self.node.generated_models, child.send)
        super().__init__(child, self._naming.process_table(process_table), session, sources)
        self._cache_events.generator_feed = self._generator_feed
        election.on_change = self.changed

    @property
    def can_lead(self) -> bool:
        return not (self.leader or self._shut_down or self._id_taken)

    def configure(self, settings: CoordinatorSettings) -> None:
        assert settings.node
        self._tokenizers.configure(settings.node.generated_models, self.process_table)
        super().configure(settings)

    def set_process_table(self, process_table: ProcessTable) -> None:
        super().set_process_table(self._naming.process_table(process_table))

    def shutdown(self) -> None:
        super().shutdown()
        self.dialer.set_targets(())
        self._saved.flush()
        for follower in list(self.followers.values()):
            follower.channel.close("this coordinator is stopping")
        if self.leader:
            self.leader.channel.close()

    def new_link(self) -> FrontendLink:
        return self.leader.new_link() if self.leader else super().new_link()

    def link_declared(self, link: FrontendLink) -> None:
        if isinstance(link, RemoteLink):
            self._awaited.discard(link.frontend)
        super().link_declared(link)

    def follower_came(self, report: NodeState, channel: NodeChannel) -> None:
        if earlier := self.followers.get(report.node):
            earlier.channel.close("it has called again")
            self.publish()  # Ends the cache feeds that ran over the old link.
        log.info("deciding for %s at %s", node_name(report.node), channel.peer_address)
        follower = self.followers[report.node] = FollowerConnection(self, report.node, channel)
        self.node_reported(report)
        self.publish()
        follower.start()

    def node_reported(self, report: NodeState) -> None:
        self.table.heard(report)
        self.rediscover()

    def follower_left(self, follower: FollowerConnection) -> None:
        log.info("no longer deciding for %s: %s", node_name(follower.node), follower.channel.closed)
        del self.followers[follower.node]
        self.table.left(follower.node)
        # Its requests leave our books but may still run. It soon declares them again, to us or to our successor.
        self._load_unsure_until = time.monotonic() + GRACE_SECONDS
        self.rediscover()
        if not self.leader:
            self.publish()

    def adopt(self, overview: ClusterState) -> None:
        self.table.adopt(overview.reports, overview.linked)
        self.rediscover()
        if overview.changes != self.overrides.current:
            try:
                self.overrides.save(overview.changes)
            except OverrideError as error:
                log.warning("the leader's changes to workers will not outlast it here: %s", error)

    def leader_lost(self, leader: LeaderConnection) -> None:
        if leader is not self.leader or self._shut_down:
            return
        log.warning("no longer following %s: %s", node_name(leader.peer.node), leader.channel.closed)
        others = self.table.linked - {leader.peer.node}
        self._awaited = {(node, pid) for node in others for pid in self.table.reports[node].frontends}
        self._undeclared = {link.pid for link in self.links}
        self._grace_ends = time.monotonic() + GRACE_SECONDS
        self.leader, self.table.linked = None, set()
        self._update_hold()
        self.rediscover()
        self.publish()
        self._relink()

    def publish(self) -> None:
        if self._shut_down:
            return
        election, report = self.election, self._own_report()
        refused = any(failure.id_taken for failure in self.dialer.failures.values())
        self._id_taken |= refused or bool(election.membership and election.membership.id_taken)
        ahead = [] if self._id_taken else election.ahead
        if self.leader and self.leader.peer not in ahead:
            self.leader.channel.send(StepDown(election.order))
            self.leader.channel.close("it has left its place in the election order", politely=True)
        self._tokenizers.update(self.table.models(), self.process_table)
        self.dialer.set_targets(better_than(self.leader.peer if self.leader else None, ahead))
        super().publish()
        if election.membership:
            values = {w.id: etcd_workers.encode(w, report.states[w.id], self.node.id) for w in report.workers}
            election.membership.offer(values, is_candidate=not self.process_table.stopping)
        self._saved.put("reports", list(self.table.reports.values()))
        if self.leader:
            self.leader.report(report)
        overview = ClusterState(
            (report, *self.table.reports.values()), (self.node.id, *sorted(self.table.linked)), self.overrides.current
        )
        for follower in self.followers.values():
            follower.tell(overview)

    def worker_entries(self) -> list[dict[str, Any]]:
        return (self.leader and self.leaders_status.get("workers")) or super().worker_entries()

    def queued(self) -> int:
        return int(self.leaders_status.get("queued", 0)) if self.leader else super().queued()

    def cluster_status(self) -> dict[str, Any]:
        return status.status(self)

    def _follow(self, peer: Peer, channel: NodeChannel) -> None:
        log.info("following %s at %s", node_name(peer.node), channel.peer_address)
        before, self.leader, self.leaders_status = self.leader, LeaderConnection(self, peer, channel), {}
        if before:
            before.channel.close("a node ahead of it answers")
        for follower in list(self.followers.values()):
            follower.channel.close("this node follows another now")
        self._relink()
        self.changed()
        self.leader.start()

    def _relink(self) -> None:
        """Frontends declare their reservations on every new link."""
        for link in list(self.links):
            link.close()

    def _hello(self) -> Hello:
        return Hello(self._own_report(), self.election.claim, by_etcd=self.election.membership is not None)

    def _own_report(self) -> NodeState:
        process_table, states = self.process_table, dict(self.process_table.worker_states)
        proxied = any(process.role == "proxy" and process.state == "ready" for process in process_table.processes)
        for worker in process_table.workers:
            if process_table.stopping:
                states[worker.id] = "draining"
            elif worker.kind == "generator" and not proxied and states[worker.id] == "ready":
                states[worker.id] = "starting"
        return NodeState(
            self.node.id,
            self.election.claim.host,
            tuple(p.pid for p in process_table.processes if p.role == "frontend" and p.state == "ready" and p.pid),
            tuple(map(self._naming.outward, process_table.workers)),
            states,
            self.settings.upstreams,
            process_table.stopping,
        )

    def _declare_found(self) -> None:
        super()._declare_found()
        self._declare_source("cluster", self.table.workers(self._registered_by_nodes, self.settings.upstreams))

    def _share(self, topology: Topology) -> None:
        if self._id_taken:  # No request may reach an engine under an id that another node also gives out.
            topology = Topology()
        elif self.leader and self.leader.topology:
            topology = replace(self._naming.inward_topology(self.leader.topology), ready=topology.ready)
        super()._share(topology)
        if self.followers:
            decided = TopologyUpdate(self._naming.outward_topology(topology))
            for follower in self.followers.values():
                follower.tell(decided)

    def _follow_caches(self, workers: tuple[Worker, ...]) -> None:
        # TensorRT-LLM hands each event to one reader only. And a feed has to start afresh with each link.
        reachable = (w for w in workers if w.spec.kind == "http" or not w.spec.url or self._follower_of(w.spec))
        super()._follow_caches(() if self.leader else tuple(reachable))

    def _follower_of(self, worker: WorkerSpec) -> FollowerConnection | None:
        number = worker.id.partition("/")[0].removeprefix("node-")
        return self.followers.get(int(number)) if number.isdecimal() else None

    async def _generator_feed(
        self, worker: WorkerSpec, apply: Callable[[list[Event]], None], warn: Callable[[str], None]
    ) -> None:
        if not worker.url:
            await follow_generator(self.child.run_dir, local_name(worker.id), apply, warn)
        elif follower := self._follower_of(worker):
            await follower.follow_cache(local_name(worker.id), apply, warn)

    def _frontend_count(self) -> int:
        return super()._frontend_count() + sum(len(self.table.reports[node].frontends) for node in self.table.linked)

    def _cluster_warnings(self) -> list[str]:
        missing = (f"this node has no tokenizer yet for {model}" for model in self._tokenizers.missing)
        return [*status.warnings(self), *missing, *super()._cluster_warnings()]

    def _outages(self) -> dict[str, str]:
        return ({"etcd": self.election.problem} if self.election.problem else {}) | super()._outages()

    def not_ready_reason(self, now: float) -> str:
        if self._id_taken:
            return f"another node has id {self.node.id} now; restart this fleet to take a new one"
        if reason := super().not_ready_reason(now):
            return reason
        workers: Iterable[Worker] = (record.worker for record in self.registry.records.values())
        if self.leader:
            workers = self.leader.topology.workers if self.leader.topology else ()
        usable = [worker.spec for worker in workers if worker.state == "healthy" and worker.spec.role != "context"]
        if self.leader and not usable:
            return f"{node_name(self.leader.peer.node)}, which decides, has no healthy worker"
        if usable and all(spec.kind == "generator" and spec.models[0] in self._tokenizers.missing for spec in usable):
            return f"this node has no tokenizer yet for {usable[0].models[0]}"
        return ""

    def _drained(self) -> tuple[str, ...]:
        if self.leader:
            return tuple(
                name for name in self.leader.drained if self.process_table.worker_states.get(name) == "draining"
            )
        return super()._drained()

    def _idle(self, states: Mapping[str, ProcessState]) -> tuple[str, ...]:
        return () if time.monotonic() < self._load_unsure_until else super()._idle(states)

    def _tell_supervisor(self, state: FleetState) -> None:
        super()._tell_supervisor(replace(state, drained=tuple(map(local_name, state.drained))))

    def _update_hold(self) -> None:
        if not self._grace_ends:
            self._awaited.clear()
        # None is the pid of every frontend on another machine.
        self._undeclared = self._undeclared - {None} | ({None} if self._awaited else set())
        super()._update_hold()

    def _tick(self) -> None:
        super()._tick()
        if self.leader:
            return
        candidates, grace_seconds = {peer.node for peer in self.election.order}, self.settings.cluster.lease_seconds
        if self.election.current and self.table.expire(candidates, grace_seconds, time.monotonic()):
            self.rediscover()
        if not self._stale:
            for node, follower in self.followers.items():
                follower.tell(Drained(self._idle(self.table.reports[node].states)))
