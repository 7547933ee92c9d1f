"""What coordinators say to each other. A tag or field name in quotes is the one on the wire."""

from msgspec import Struct, field

from coordinator.cache_events.events import Event
from coordinator.cluster.nodes.claims import Claim
from coordinator.cluster.nodes.election_order import Peer
from coordinator.workers.overrides import Overrides
from ipc.child import EngineVerdict, ProcessState
from ipc.replicas import Demand, GroupStatus
from ipc.wire import WIRE_VERSION
from ipc.workers import Activity, Topology, WorkerSpec


class _Message(Struct, tag=True):
    pass


class NodeState(_Message, tag="Report"):
    """A node's frontends and workers. It holds the engines' keys, which etcd never sees."""

    node: int
    host: str
    frontends: tuple[int, ...] = ()  # pids
    workers: tuple[WorkerSpec, ...] = ()  # those that it runs
    states: dict[str, ProcessState] = {}
    upstreams: tuple[WorkerSpec, ...] = ()
    stopping: bool = False
    activity: dict[str, Activity] = {}  # of its engines that do not answer, by worker id
    groups: tuple[GroupStatus, ...] = ()


class Hello(_Message):
    """Opens a channel. Answered by `Welcome` or `Rejected`."""

    state: NodeState = field(name="report")
    claim: Claim
    by_etcd: bool
    wire_version: int = WIRE_VERSION


class IdRequest(_Message, tag="AskForId"):
    """Instead of `Hello`, from a node that is starting. Answered by `Welcome`, with its id, or `Rejected`."""

    claim: Claim
    wanted: int | None


class Welcome(_Message):
    node: int


class Rejected(_Message, tag="Turned"):
    reason: str
    permanent: bool = field(default=False, name="lasting")  # Asking again will not help.
    id_taken: bool = False


class NodeHeartbeat(_Message, tag="Beat"):
    pass


class StepDown(_Message, tag="Outvoted"):
    """Tells a leader that it has left the election order, in case it cannot reach etcd to see that itself."""

    order: list[Peer] = field(name="line")


class ClusterState(_Message, tag="Overview"):
    """All that a standby needs in order to take over."""

    nodes: tuple[NodeState, ...] = field(name="reports")
    linked: tuple[int, ...]
    overrides: Overrides = field(name="changes")


class TopologyUpdate(_Message, tag="Decided"):
    topology: Topology


class SupervisorUpdate(_Message, tag="Drained"):
    """The parts of a follower's `FleetState` that depend on load, which only the leader knows."""

    drained: tuple[str, ...] = field(name="workers")
    verdicts: tuple[EngineVerdict, ...] = ()
    demand: Demand = Demand()


class LinkOpened(_Message, tag="Opened"):
    """A frontend has linked to the follower. `LinkData` then carries that link's bytes, both ways."""

    link: int
    pid: int


class LinkData(_Message, tag="Relayed"):
    link: int
    data: bytes


class LinkClosed(_Message, tag="Closed"):
    link: int


class ForwardedRequest(_Message, tag="Ask"):
    """An HTTP request for the leader. The follower has checked its credentials."""

    serial: int
    method: str
    path: str
    query: bytes = b""
    body: bytes = b""


class ForwardedResponse(_Message, tag="Answer"):
    serial: int
    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes


class Subscribe(_Message):
    """Subscribes to the cache events of one of the follower's generators."""

    serial: int
    name: str


class KvEventBatch(_Message, tag="CacheNews"):
    serial: int
    events: list[Event] = []
    fault: str = ""


class Cancel(_Message):
    """Ends the sender's `ForwardedRequest` or `Subscribe`."""

    serial: int


Message = (
    NodeState
    | Hello
    | IdRequest
    | Welcome
    | Rejected
    | NodeHeartbeat
    | StepDown
    | ClusterState
    | TopologyUpdate
    | SupervisorUpdate
) | (LinkOpened | LinkData | LinkClosed | ForwardedRequest | ForwardedResponse | Subscribe | KvEventBatch | Cancel)
