"""What is known of the other nodes, and the workers that follow from it. No I/O."""

from collections.abc import Collection, Iterable, Mapping

from coordinator.cluster.discovery.result import DiscoveryResult
from coordinator.cluster.nodes.messages import NodeState
from ipc.workers import WorkerSpec


class NodeTable:
    def __init__(self, own: int, reports: Iterable[NodeState] = ()) -> None:
        self._own = own
        self._absent_since: dict[int, float] = {}
        self.reports: dict[int, NodeState] = {}
        self.linked: set[int] = set()  # with the coordinator that decides for us
        self.adopt(reports, ())

    def adopt(self, reports: Iterable[NodeState], linked: Collection[int]) -> None:
        self.reports = {report.node: report for report in reports if report.node != self._own}
        self.linked = self.reports.keys() & linked
        self._absent_since.clear()

    def heard(self, report: NodeState) -> None:
        self.reports[report.node] = report
        self.linked.add(report.node)
        self._absent_since.pop(report.node, None)

    def left(self, node: int) -> None:
        self.linked.discard(node)
        if node in self.reports and self.reports[node].stopping:
            del self.reports[node]

    def expire(self, candidates: Collection[int], grace_seconds: float, now: float) -> bool:
        """Forgets the nodes that have left. Call it only while `candidates` is current. True when it forgot any."""
        absent = self.reports.keys() - self.linked
        self._absent_since = {node: self._absent_since.get(node, now) for node in absent}
        gone = [
            node
            for node, since in self._absent_since.items()
            if node not in candidates and now - since >= grace_seconds
        ]
        for node in gone:
            del self.reports[node], self._absent_since[node]
        return bool(gone)

    def models(self) -> set[str]:
        """Those that the other nodes' generators run."""
        workers = (worker for report in self.reports.values() for worker in report.workers)
        return {model for worker in workers if worker.kind == "generator" for model in worker.models}

    def workers(
        self, registered: Mapping[int, DiscoveryResult], own_upstreams: Iterable[WorkerSpec]
    ) -> DiscoveryResult:
        """A node's own report is fuller and fresher than what it `registered` in etcd."""
        found = DiscoveryResult()
        for node in sorted((self.reports.keys() | registered.keys()) - {self._own}):
            part = self.reports.get(node) or registered[node]
            found.workers += part.workers
            found.states |= part.states
            if node not in self.linked:  # Engines have probes. A generator has only its node's word.
                doubtful = (w.id for w in part.workers if w.kind == "generator" and part.states[w.id] == "ready")
                found.states |= dict.fromkeys(doubtful, "backoff" if node in self.reports else "starting")
        # Nodes with one config file all list the same upstreams.
        listed = {worker.id for worker in own_upstreams}
        for _, report in sorted(self.reports.items()):
            found.workers += (worker for worker in report.upstreams if worker.id not in listed)
            listed.update(worker.id for worker in report.upstreams)
        return found
