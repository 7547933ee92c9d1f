"""Makes a coordinator one node of a cluster: it leads or follows, and as a follower stays ready to take over."""

import asyncio
import logging
import ssl
import time
from collections.abc import Iterable, Iterator

from starlette.types import ASGIApp

from coordinator.cache_events.events import Apply, Warn
from coordinator.cache_events.service import follow_generator
from coordinator.cluster.discovery import etcd_workers
from coordinator.cluster.discovery.result import outage_warning
from coordinator.cluster.discovery.service import Discovery
from coordinator.cluster.last_known import LastKnown
from coordinator.cluster.nodes.channel import NodeChannel
from coordinator.cluster.nodes.claims import node_name
from coordinator.cluster.nodes.dialer import LeaderDialer
from coordinator.cluster.nodes.election import Election
from coordinator.cluster.nodes.election_order import Peer, better_than
from coordinator.cluster.nodes.follower_connection import FollowerConnection
from coordinator.cluster.nodes.leader_connection import LeaderConnection
from coordinator.cluster.nodes.messages import (
    ClusterState,
    Hello,
    NodeState,
    StepDown,
    SupervisorUpdate,
    TopologyUpdate,
)
from coordinator.cluster.nodes.naming import ClusterNaming
from coordinator.cluster.nodes.table import NodeTable
from coordinator.cluster.nodes.tokenizers import MissingTokenizers
from coordinator.core.coordinator import TICK_SECONDS, Coordinator
from coordinator.workers.overrides import OverrideError
from ipc.addresses import Endpoint
from ipc.rundir import NODE_STATES_FILE
from ipc.workers import PREFILL, Worker, WorkerSpec

log = logging.getLogger(__name__)


class Node:
    """Follows the election, swaps the coordinator's authority to match, and shares state with the other nodes."""

    app: ASGIApp  # answers the requests that followers forward

    def __init__(
        self,
        coordinator: Coordinator,
        discovery: Discovery,
        election: Election,
        naming: ClusterNaming,
        tls: ssl.SSLContext,
    ) -> None:
        assert coordinator.settings.node
        self.settings = coordinator.settings.node
        self.id = self.settings.id
        self.coordinator = coordinator
        self.election = election
        self.leader: LeaderConnection | None = None
        self.followers: dict[int, FollowerConnection] = {}
        self.dialer = LeaderDialer(tls, self._hello, self._follow, self._apply_election)
        self._discovery = discovery
        self._naming = naming
        # Saved in the private run directory, since the nodes' states hold engines' keys.
        self._saved = LastKnown(coordinator.child.run_dir.path / NODE_STATES_FILE)
        self.table = NodeTable(self.id, self._saved.get("reports", list[NodeState]) or ())
        self._tokenizers = MissingTokenizers(self.settings.generated_models, coordinator.child.send)

        coordinator.cache_events.generator_feed = self._follow_generator
        coordinator.follows_cache_of = self._follows_cache_of
        coordinator.readiness_checks.append(self._not_ready_reason)
        coordinator.warning_sources.insert(0, self._warnings)
        coordinator.on_configure.append(self._configure)
        coordinator.on_publish.append(self._share_state)
        coordinator.on_shutdown.append(self._shutdown)
        coordinator.gate.expect(self.table.frontends(self.table.nodes), time.monotonic())
        discovery.on_refresh = self._declare_workers
        election.on_change = self._apply_election
        self._declare_workers()
        self._apply_election()
        self._timer = asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick)

    @property
    def can_lead(self) -> bool:
        return not (self.leader or self.coordinator.shut_down or self.coordinator.fenced)

    @property
    def role(self) -> str:
        """An acting leader decides because it cannot reach the elected one."""
        if self.leader:
            return "standby"
        return "acting" if self.election.ahead else "leader"

    # As the leader

    def follower_joined(self, state: NodeState, channel: NodeChannel) -> None:
        if earlier := self.followers.get(state.node):
            earlier.channel.disconnect("it has called again")  # This also ends the cache feeds of the old channel.
        log.info("deciding for %s at %s", node_name(state.node), channel.peer_address)
        follower = FollowerConnection(self, self.coordinator.local_authority, self.app, state.node, channel)
        self.followers[state.node] = follower
        self.follower_reported(state)
        self.coordinator.publish()
        follower.start()

    def follower_reported(self, state: NodeState) -> None:
        self.table.update(state)
        self._declare_workers()

    def follower_outvoted_us(self, order: list[Peer]) -> None:
        self.election.accept_gossip(order)

    def follower_left(self, follower: FollowerConnection) -> None:
        log.info("no longer deciding for %s: %s", node_name(follower.node), follower.channel.close_reason)
        del self.followers[follower.node]
        self.table.unlink(follower.node)
        # The follower's requests may still run. It soon declares them again, to us or to our successor.
        self.coordinator.local_authority.postpone_drains(time.monotonic())
        self._declare_workers()
        if not self.leader:
            self.coordinator.publish()

    # As a follower

    def leader_reported(self, state: ClusterState) -> None:
        self.table.replace(state.nodes, state.linked)
        self._declare_workers()
        overrides = self.coordinator.overrides
        if state.overrides != overrides.current:
            try:
                overrides.save(state.overrides)
            except OverrideError as error:
                log.warning("the leader's changes to workers will not outlast it here: %s", error)

    def leader_lost(self, leader: LeaderConnection) -> None:
        coordinator = self.coordinator
        if leader is not self.leader or coordinator.shut_down:
            return
        log.warning("no longer following %s: %s", node_name(leader.peer.node), leader.channel.close_reason)
        local = {link.frontend for link in coordinator.publisher.links if link.frontend}
        remote = self.table.frontends(self.table.linked - {leader.peer.node})
        coordinator.gate.expect(local | remote, time.monotonic())
        self.leader = None
        self.table.linked = set()
        self._declare_workers()
        self._apply_election()
        coordinator.authority = coordinator.local_authority
        coordinator.publish()
        coordinator.publisher.close_links()  # Frontends reconnect, and declare their reservations to us.

    def _apply_election(self) -> None:
        """Leaves a leader that is no longer ahead of this node, and dials the nodes that would be a better one."""
        if self.coordinator.shut_down:
            return
        if self.election.id_taken or any(failure.id_taken for failure in self.dialer.failures.values()):
            # Two nodes with one id would give engines the same request ids.
            self.coordinator.fence(f"another node has id {self.id} now; restart this fleet to take a new one")
        ahead = [] if self.coordinator.fenced else self.election.ahead
        if self.leader and self.leader.peer not in ahead:
            self.leader.channel.send(StepDown(self.election.order))
            self.leader.channel.disconnect("it has left its place in the election order", flush=True)
        self.dialer.set_targets(better_than(self.leader.peer if self.leader else None, ahead))
        self.coordinator.changed()

    def _follow(self, peer: Peer, channel: NodeChannel) -> None:
        log.info("following %s at %s", node_name(peer.node), channel.peer_address)
        previous = self.leader
        leader = self.leader = LeaderConnection(self, self.coordinator, self._naming, peer, channel)
        if previous:
            previous.channel.disconnect("a node ahead of it answers")
        for follower in list(self.followers.values()):
            follower.channel.disconnect("this node follows another now")
        self.coordinator.authority = leader
        self.coordinator.publisher.close_links()  # Frontends reconnect, and declare their reservations to the leader.
        leader.start()
        self._apply_election()

    def _hello(self) -> Hello:
        return Hello(self._own_state(), self.election.claim, by_etcd=self.election.membership is not None)

    # In either role

    def _configure(self) -> None:
        assert self.coordinator.settings.node
        self._tokenizers.configure(self.coordinator.settings.node.generated_models)

    def _declare_workers(self) -> None:
        coordinator = self.coordinator
        if coordinator.shut_down:
            return
        result = self.table.workers(self._discovery.registered_by_nodes, coordinator.settings.upstreams)
        coordinator.declare_workers("cluster", result.workers, result.states)
        coordinator.prober.activity.reported = self.table.activity()
        coordinator.remote_frontends = len(self.table.frontends(self.table.linked))
        coordinator.remote_groups = self.table.groups()
        self._tokenizers.update(self.table.generated_models())

    def _share_state(self) -> None:
        """Sends what has changed to etcd, to the leader and to the followers."""
        coordinator = self.coordinator
        if self._tokenizers.update(self.table.generated_models()):
            coordinator.changed()
        own = self._own_state()
        if membership := self.election.membership:
            values = {spec.id: etcd_workers.encode(spec, own.states[spec.id], self.id) for spec in own.workers}
            membership.offer(values, is_candidate=not own.stopping)
        others = list(self.table.nodes.values())
        self._saved.put("reports", others)
        if self.leader:
            self.leader.report(own)
        if self.followers:
            topology = TopologyUpdate(self._naming.outward_topology(coordinator.topology))
            state = ClusterState((own, *others), (self.id, *sorted(self.table.linked)), coordinator.overrides.current)
            for follower in self.followers.values():
                follower.send_if_changed(topology)
                follower.send_if_changed(state)

    def _own_state(self) -> NodeState:
        table = self.coordinator.process_table
        ready = [process for process in table.processes if process.state == "ready"]
        has_proxy = any(process.role == "proxy" for process in ready)
        states = dict(table.worker_states)
        for worker in table.workers:
            if table.stopping:
                states[worker.id] = "draining"
            elif not worker.url and not has_proxy and states[worker.id] == "ready":
                states[worker.id] = "starting"  # Other nodes reach a generator only through our proxy.
        hosts = filter(None, map(self.coordinator.registry.host_of, table.workers))
        return NodeState(
            node=self.id,
            host=self.election.claim.host,
            frontends=tuple(process.pid for process in ready if process.role == "frontend" and process.pid),
            workers=tuple(map(self._naming.outward, table.workers)),
            states=states,
            upstreams=self.coordinator.settings.upstreams,
            stopping=table.stopping,
            activity={host.spec.id: host.activity for host in hosts if host.activity},
            groups=table.groups,
        )

    def _follows_cache_of(self, worker: WorkerSpec) -> bool:
        """Only the leader reads cache events, because some engines hand each event to one reader only."""
        if self.leader:
            return False
        return worker.kind == "http" or not worker.url or self._follower_of(worker) is not None

    def _follower_of(self, worker: WorkerSpec) -> FollowerConnection | None:
        number = worker.id.partition("/")[0].removeprefix("node-")
        return self.followers.get(int(number)) if number.isdecimal() else None

    async def _follow_generator(self, worker: WorkerSpec, apply: Apply, warn: Warn) -> None:
        name = self._naming.local_name(worker.id)
        if not worker.url:
            await follow_generator(self.coordinator.child.run_dir, name, apply, warn)
        elif follower := self._follower_of(worker):
            await follower.follow_cache(name, apply, warn)

    def _not_ready_reason(self) -> str:
        workers: Iterable[Worker] = (record.worker for record in self.coordinator.registry.records.values())
        if self.leader:
            workers = self.leader.topology.workers if self.leader.topology else ()
        usable = [worker.spec for worker in workers if worker.state == "healthy" and worker.spec.role != PREFILL]
        statuses = self.leader.topology.models.values() if self.leader and self.leader.topology else ()
        if self.leader and not usable and not any(status.on_demand and status.is_coming for status in statuses):
            return f"{node_name(self.leader.peer.node)}, which decides, has no healthy worker"
        if usable and all(spec.kind == "generator" and spec.models[0] in self._tokenizers.missing for spec in usable):
            return f"this node has no tokenizer yet for {usable[0].models[0]}"
        return ""

    def _warnings(self) -> Iterator[str]:
        ahead = self.election.ahead
        if ahead and (failure := self.dialer.failures.get(ahead[0])):
            where = f"{node_name(ahead[0].node)} at {Endpoint.of(ahead[0].url).authority}"
            deciding = node_name(self.leader.peer.node) if self.leader else "this node"
            yield f"the leader, {where}, cannot be reached ({failure}); {deciding} decides meanwhile"
        for model in self._tokenizers.missing:
            yield f"this node has no tokenizer yet for {model}"
        if self.election.problem and "etcd" not in self._discovery.sources.outages():
            yield outage_warning("etcd", self.election.problem)

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick)
        if self.leader:
            return
        coordinator = self.coordinator
        now = time.monotonic()
        candidates = {peer.node for peer in self.election.order}
        if self.election.current and self.table.expire(candidates, coordinator.settings.cluster.lease_seconds, now):
            self._declare_workers()
        if not coordinator.stale:
            for node, follower in self.followers.items():
                state = self.table.nodes[node]
                authority = coordinator.local_authority
                drained = authority.drained(state.states, now)
                follower.send_if_changed(
                    SupervisorUpdate(drained, authority.verdicts(state.workers), coordinator.demand)
                )

    def _shutdown(self) -> None:
        self._timer.cancel()
        self.dialer.set_targets(())
        self._saved.flush()
        if self.election.membership:
            # After a reload the lease stays, so that our successor keeps our keys and our place in the order.
            self.election.membership.revoke_on_close = self.coordinator.stopping
        for follower in list(self.followers.values()):
            follower.channel.disconnect("this coordinator is stopping")
        if self.leader:
            self.leader.channel.disconnect("this coordinator is stopping")
