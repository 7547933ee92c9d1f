"""This node's workers under the names and addresses that hold in the whole cluster."""

import re

import msgspec
from msgspec.structs import replace

from coordinator.cluster.nodes.claims import node_name
from ipc.addresses import Endpoint, host_port
from ipc.child import ProcessTable
from ipc.rundir import RunDir
from ipc.settings.cluster import NodeSettings
from ipc.workers import Topology, WorkerSpec

_THIS_MACHINE = re.compile(r"(?<=://)(0\.0\.0\.0|\[::\]|\*|127\.0\.0\.1|localhost)(?=:[0-9]+$)")


class _KvAddress(msgspec.Struct):
    port: int


def local_name(worker_id: str) -> str:
    return worker_id.rpartition("/")[2]


class ClusterNaming:
    def __init__(self, node: NodeSettings, run_dir: RunDir) -> None:
        self._node, self._run_dir = node, run_dir
        self._prefix = f"{node_name(node.id)}/"

    def process_table(self, process_table: ProcessTable) -> ProcessTable:
        return replace(
            process_table,
            workers=tuple(map(self._named, process_table.workers)),
            worker_states={self._prefix + name: state for name, state in process_table.worker_states.items()},
        )

    def outward(self, worker: WorkerSpec) -> WorkerSpec:
        """On its own node a generator has no URL, so that frontends there use the proxy's Unix socket."""
        return worker if worker.url else replace(worker, url=self._node.proxy_url)

    def outward_topology(self, topology: Topology) -> Topology:
        return replace(topology, workers=tuple(replace(w, spec=self.outward(w.spec)) for w in topology.workers))

    def inward_topology(self, topology: Topology) -> Topology:
        own = self._node.proxy_url
        workers = (replace(w, spec=replace(w.spec, url="")) if w.spec.url == own else w for w in topology.workers)
        return replace(topology, workers=tuple(workers))

    def _named(self, worker: WorkerSpec) -> WorkerSpec:
        if worker.kind == "generator" and worker.role == "context":
            worker = replace(worker, kv_endpoint=self._kv_endpoint(worker.id))
        elif worker.kind == "http" and Endpoint.of(worker.url).host in ("0.0.0.0", "::"):
            events = worker.kv_events and replace(
                worker.kv_events,
                endpoint=self._here(worker.kv_events.endpoint),
                replay_endpoint=self._here(worker.kv_events.replay_endpoint),
            )
            worker = replace(worker, url=self._here(worker.url), kv_events=events)
        return replace(worker, id=self._prefix + worker.id)

    def _here(self, url: str) -> str:
        return _THIS_MACHINE.sub(host_port(self._node.address, 0).removesuffix(":0"), url)

    def _kv_endpoint(self, name: str) -> str:
        try:
            port = msgspec.json.decode((self._run_dir.path / f"{name}.kv-address").read_bytes(), type=_KvAddress).port
        except (OSError, ValueError):
            return ""  # It is still starting.
        return host_port(self._node.address, port)
