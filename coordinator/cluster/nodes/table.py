"""What is known of the other nodes, and the workers that follow from it. No I/O."""

from collections.abc import Collection, Iterable, Mapping

from coordinator.cluster.discovery.result import DiscoveryResult
from coordinator.cluster.nodes.messages import NodeState
from coordinator.core.link import FrontendId
from ipc.replicas import GroupStatus
from ipc.workers import Activity, WorkerSpec


class NodeTable:
    """The last state that each other node reported."""

    def __init__(self, own: int, nodes: Iterable[NodeState] = ()) -> None:
        self._own = own
        self._unlinked_since: dict[int, float] = {}
        self.nodes: dict[int, NodeState] = {}
        self.linked: set[int] = set()  # the nodes that have a channel to our leader, or to us if we lead
        self.replace(nodes, ())

    def replace(self, nodes: Iterable[NodeState], linked: Collection[int]) -> None:
        self.nodes = {state.node: state for state in nodes if state.node != self._own}
        self.linked = self.nodes.keys() & linked
        self._unlinked_since.clear()

    def update(self, state: NodeState) -> None:
        self.nodes[state.node] = state
        self.linked.add(state.node)
        self._unlinked_since.pop(state.node, None)

    def unlink(self, node: int) -> None:
        """A node that said it was stopping is forgotten at once."""
        self.linked.discard(node)
        if node in self.nodes and self.nodes[node].stopping:
            del self.nodes[node]

    def expire(self, candidates: Collection[int], grace_seconds: float, now: float) -> bool:
        """Forgets the nodes that have long been unlinked and have left the election. True when it forgot any."""
        unlinked = self.nodes.keys() - self.linked
        self._unlinked_since = {node: self._unlinked_since.get(node, now) for node in unlinked}
        overdue = {node for node, since in self._unlinked_since.items() if now - since >= grace_seconds}
        gone = overdue.difference(candidates)
        for node in gone:
            del self.nodes[node]
            del self._unlinked_since[node]
        return bool(gone)

    def frontends(self, nodes: Iterable[int]) -> set[FrontendId]:
        return {FrontendId(pid, node) for node in nodes for pid in self.nodes[node].frontends}

    def activity(self) -> dict[str, Activity]:
        """By worker id. The last report of an unlinked node is out of date, and its machine may be dead."""
        activity: dict[str, Activity] = {}
        for node, state in self.nodes.items():
            if node in self.linked:
                activity |= state.activity
            else:
                activity |= {worker.id: "unreachable" for worker in state.workers}
        return activity

    def generated_models(self) -> set[str]:
        """The models that the other nodes' generators run."""
        workers = (worker for state in self.nodes.values() for worker in state.workers)
        running = {model for worker in workers if worker.kind == "generator" for model in worker.models}
        return running.union(*(group.models for group in self.groups() if group.has_generators))

    def groups(self) -> tuple[GroupStatus, ...]:
        """The groups of the nodes that can be asked to start a replica."""
        states = (self.nodes[node] for node in sorted(self.linked))
        return tuple(group for state in states if not state.stopping for group in state.groups)

    def workers(self, in_etcd: Mapping[int, DiscoveryResult], own_upstreams: Iterable[WorkerSpec]) -> DiscoveryResult:
        """Prefers a node's reported state to its keys in etcd, which are older and lack its engines' secrets."""
        result = DiscoveryResult()
        for node in sorted((self.nodes.keys() | in_etcd.keys()) - {self._own}):
            part = self.nodes.get(node) or in_etcd[node]
            result.workers += part.workers
            result.states |= part.states
            if node not in self.linked:
                # Probes tell whether an unlinked node's engines are up. Nothing tells that of its generators.
                unknown = (w.id for w in part.workers if w.kind == "generator" and part.states[w.id] == "ready")
                result.states |= dict.fromkeys(unknown, "backoff" if node in self.nodes else "starting")
        # Add each upstream once: nodes that share a config file all list the same ones.
        listed = {worker.id for worker in own_upstreams}
        for _, state in sorted(self.nodes.items()):
            result.workers += (worker for worker in state.upstreams if worker.id not in listed)
            listed.update(worker.id for worker in state.upstreams)
        return result
