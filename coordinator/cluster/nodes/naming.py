"""This node's workers under the names and addresses that hold in the whole cluster."""

import re

import msgspec
from msgspec.structs import replace

from coordinator.cluster.nodes.claims import node_name
from coordinator.core.coordinator import WorkerNaming
from ipc.addresses import Endpoint, host_port
from ipc.child import ProcessTable
from ipc.rundir import RunDir
from ipc.settings.cluster import NodeSettings
from ipc.workers import PREFILL, Topology, WorkerSpec

_THIS_MACHINE = re.compile(r"(?<=://)(0\.0\.0\.0|\[::\]|\*|127\.0\.0\.1|localhost)(?=:[0-9]+$)")


class _KvAddress(msgspec.Struct):
    port: int


class ClusterNaming(WorkerNaming):
    """Prefixes ids with the node's name, and replaces addresses that mean "this machine"."""

    def __init__(self, node: NodeSettings, run_dir: RunDir) -> None:
        self._node = node
        self._run_dir = run_dir
        self._prefix = f"{node_name(node.id)}/"

    def local_name(self, worker_id: str) -> str:
        return worker_id.rpartition("/")[2]

    def qualify(self, table: ProcessTable) -> ProcessTable:
        return replace(
            table,
            workers=tuple(map(self._named, table.workers)),
            worker_states={self._prefix + name: state for name, state in table.worker_states.items()},
        )

    def outward(self, worker: WorkerSpec) -> WorkerSpec:
        """Gives a generator its proxy's URL. On its own node it has none, so that frontends use the Unix socket."""
        return worker if worker.url else replace(worker, url=self._node.proxy_url)

    def outward_topology(self, topology: Topology) -> Topology:
        return replace(topology, workers=tuple(replace(w, spec=self.outward(w.spec)) for w in topology.workers))

    def inward_topology(self, topology: Topology) -> Topology:
        own = self._node.proxy_url
        workers = (replace(w, spec=replace(w.spec, url="")) if w.spec.url == own else w for w in topology.workers)
        return replace(topology, workers=tuple(workers))

    def _named(self, worker: WorkerSpec) -> WorkerSpec:
        if worker.kind == "generator" and worker.role == PREFILL:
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
            return ""  # The generator is still starting.
        return host_port(self._node.address, port)
