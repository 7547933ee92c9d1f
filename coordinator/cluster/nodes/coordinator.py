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
from coordinator.cluster.discovery import registered
from coordinator.cluster.discovery.coordinator import DiscoveringCoordinator
from coordinator.cluster.discovery.sources import Sources
from coordinator.cluster.last_known import LastKnown
from coordinator.cluster.nodes import standing
from coordinator.cluster.nodes.channel import Channel
from coordinator.cluster.nodes.claims import node_name
from coordinator.cluster.nodes.election import Election
from coordinator.cluster.nodes.follower import Follower, RemoteLink
from coordinator.cluster.nodes.leader import Leader
from coordinator.cluster.nodes.line import Place, better_than
from coordinator.cluster.nodes.messages import Decided, Drained, Hello, Outvoted, Overview, Report
from coordinator.cluster.nodes.naming import Naming, local_name
from coordinator.cluster.nodes.succession import Succession
from coordinator.cluster.nodes.table import NodeTable
from coordinator.cluster.nodes.tokenizers import Tokenizers
from coordinator.core import GRACE_SECONDS
from coordinator.server.link import Link
from coordinator.workers.changes import ChangeError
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
        roster: ProcessTable,
        session: aiohttp.ClientSession,
        sources: Sources,
        election: Election,
        tls: ssl.SSLContext,
    ) -> None:
        assert child.settings.node
        self.node, self.election, self.claims = child.settings.node, election, election.claims
        self.leader: Leader | None = None
        self.followers: dict[int, Follower] = {}
        self.succession = Succession(tls, self._hello, self._follow, self.changed)
        self.leaders_status: dict[str, Any] = {}  # as last fetched for our own `/status`
        self._naming = Naming(self.node, child.run_dir)
        self._saved = LastKnown(child.run_dir, _REPORTS_FILE)
        self.table = NodeTable(self.node.id, self._saved.get("reports", list[Report]) or ())
        # Other nodes' frontends, by node and pid, that may hold load which we have yet to hear of.
        self._awaited = {(report.node, pid) for report in self.table.reports.values() for pid in report.frontends}
        self._load_unsure_until = 0.0
        self._id_taken = False
        self._tokenizers = Tokenizers(self.node.generated_models, child.send)
        super().__init__(child, self._naming.roster(roster), session, sources)
        self._cache_events.generator_feed = self._generator_feed
        election.on_change = self.changed

    @property
    def can_lead(self) -> bool:
        return not (self.leader or self._retired or self._id_taken)

    def configure(self, settings: CoordinatorSettings) -> None:
        assert settings.node
        self._tokenizers.configure(settings.node.generated_models, self.roster)
        super().configure(settings)

    def set_roster(self, roster: ProcessTable) -> None:
        super().set_roster(self._naming.roster(roster))

    def retire(self) -> None:
        super().retire()
        self.succession.seek(())
        self._saved.flush()
        for follower in list(self.followers.values()):
            follower.channel.close("this coordinator is stopping")
        if self.leader:
            self.leader.channel.close()

    def new_link(self) -> Link:
        return self.leader.new_link() if self.leader else super().new_link()

    def link_declared(self, link: Link) -> None:
        if isinstance(link, RemoteLink):
            self._awaited.discard(link.frontend)
        super().link_declared(link)

    def follower_came(self, report: Report, channel: Channel) -> None:
        if earlier := self.followers.get(report.node):
            earlier.channel.close("it has called again")
            self.publish()  # Ends the cache feeds that ran over the old link.
        log.info("deciding for %s at %s", node_name(report.node), channel.peer)
        follower = self.followers[report.node] = Follower(self, report.node, channel)
        self.node_reported(report)
        self.publish()
        follower.start()

    def node_reported(self, report: Report) -> None:
        self.table.heard(report)
        self.rediscover()

    def follower_left(self, follower: Follower) -> None:
        log.info("no longer deciding for %s: %s", node_name(follower.node), follower.channel.closed)
        del self.followers[follower.node]
        self.table.left(follower.node)
        # Its requests leave our books but may still run. It soon declares them again, to us or to our successor.
        self._load_unsure_until = time.monotonic() + GRACE_SECONDS
        self.rediscover()
        if not self.leader:
            self.publish()

    def adopt(self, overview: Overview) -> None:
        self.table.adopt(overview.reports, overview.linked)
        self.rediscover()
        if overview.changes != self.changes.current:
            try:
                self.changes.save(overview.changes)
            except ChangeError as error:
                log.warning("the leader's changes to workers will not outlast it here: %s", error)

    def leader_lost(self, leader: Leader) -> None:
        if leader is not self.leader or self._retired:
            return
        log.warning("no longer following %s: %s", node_name(leader.place.node), leader.channel.closed)
        others = self.table.linked - {leader.place.node}
        self._awaited = {(node, pid) for node in others for pid in self.table.reports[node].frontends}
        self._undeclared = {link.pid for link in self.links}
        self._grace_ends = time.monotonic() + GRACE_SECONDS
        self.leader, self.table.linked = None, set()
        self._update_hold()
        self.rediscover()
        self.publish()
        self._relink()

    def publish(self) -> None:
        if self._retired:
            return
        election, report = self.election, self._own_report()
        refused = any(failure.id_taken for failure in self.succession.failures.values())
        self._id_taken |= refused or bool(election.membership and election.membership.id_taken)
        ahead = [] if self._id_taken else election.ahead
        if self.leader and self.leader.place not in ahead:
            self.leader.channel.send(Outvoted(election.line))
            self.leader.channel.close("it has left its place in the line", politely=True)
        self._tokenizers.update(self.table.models(), self.roster)
        self.succession.seek(better_than(self.leader.place if self.leader else None, ahead))
        super().publish()
        if election.membership:
            values = {w.id: registered.encode(w, report.states[w.id], self.node.id) for w in report.workers}
            election.membership.offer(values, standing=not self.roster.stopping)
        self._saved.put("reports", list(self.table.reports.values()))
        if self.leader:
            self.leader.report(report)
        overview = Overview(
            (report, *self.table.reports.values()), (self.node.id, *sorted(self.table.linked)), self.changes.current
        )
        for follower in self.followers.values():
            follower.tell(overview)

    def workers_shown(self) -> list[dict[str, Any]]:
        return (self.leader and self.leaders_status.get("workers")) or super().workers_shown()

    def queued(self) -> int:
        return int(self.leaders_status.get("queued", 0)) if self.leader else super().queued()

    def cluster_status(self) -> dict[str, Any]:
        return standing.status(self)

    def _follow(self, place: Place, channel: Channel) -> None:
        log.info("following %s at %s", node_name(place.node), channel.peer)
        before, self.leader, self.leaders_status = self.leader, Leader(self, place, channel), {}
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

    def _own_report(self) -> Report:
        roster, states = self.roster, dict(self.roster.worker_states)
        proxied = any(process.role == "proxy" and process.state == "ready" for process in roster.processes)
        for worker in roster.workers:
            if roster.stopping:
                states[worker.id] = "draining"
            elif worker.kind == "generator" and not proxied and states[worker.id] == "ready":
                states[worker.id] = "starting"
        return Report(
            self.node.id,
            self.election.claim.host,
            tuple(p.pid for p in roster.processes if p.role == "frontend" and p.state == "ready" and p.pid),
            tuple(map(self._naming.outward, roster.workers)),
            states,
            self.settings.upstreams,
            roster.stopping,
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
            decided = Decided(self._naming.outward_topology(topology))
            for follower in self.followers.values():
                follower.tell(decided)

    def _follow_caches(self, workers: tuple[Worker, ...]) -> None:
        # TensorRT-LLM hands each event to one reader only. And a feed has to start afresh with each link.
        reachable = (w for w in workers if w.spec.kind == "http" or not w.spec.url or self._follower_of(w.spec))
        super()._follow_caches(() if self.leader else tuple(reachable))

    def _follower_of(self, worker: WorkerSpec) -> Follower | None:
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
        return [*standing.warnings(self), *missing, *super()._cluster_warnings()]

    def _outages(self) -> dict[str, str]:
        return ({"etcd": self.election.problem} if self.election.problem else {}) | super()._outages()

    def _obstacle(self, now: float) -> str:
        if self._id_taken:
            return f"another node has id {self.node.id} now; restart this fleet to take a new one"
        if obstacle := super()._obstacle(now):
            return obstacle
        workers: Iterable[Worker] = (member.worker for member in self.registry.members.values())
        if self.leader:
            workers = self.leader.topology.workers if self.leader.topology else ()
        usable = [worker.spec for worker in workers if worker.state == "healthy" and worker.spec.role != "context"]
        if self.leader and not usable:
            return f"{node_name(self.leader.place.node)}, which decides, has no healthy worker"
        if usable and all(spec.kind == "generator" and spec.models[0] in self._tokenizers.missing for spec in usable):
            return f"this node has no tokenizer yet for {usable[0].models[0]}"
        return ""

    def _drained(self) -> tuple[str, ...]:
        if self.leader:
            return tuple(name for name in self.leader.drained if self.roster.worker_states.get(name) == "draining")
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
        in_line, patience = {place.node for place in self.election.line}, self.settings.cluster.lease_seconds
        if self.election.current and self.table.expire(in_line, patience, time.monotonic()):
            self.rediscover()
        if not self._stale:
            for node, follower in self.followers.items():
                follower.tell(Drained(self._idle(self.table.reports[node].states)))
