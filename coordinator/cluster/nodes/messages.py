"""What coordinators say to each other. A frame is the list of one event-loop turn's messages."""

from msgspec import Struct, field

from coordinator.cache_events.events import Event
from coordinator.cluster.nodes.claims import Claim
from coordinator.cluster.nodes.election_order import Peer
from coordinator.workers.overrides import Overrides
from ipc.child import ProcessState
from ipc.wire import WIRE_VERSION
from ipc.workers import Topology, WorkerSpec


class _Message(Struct, tag=True):
    pass


class NodeState(_Message, tag="Report"):
    """What a node has to offer, with the engines' keys, which etcd never sees."""

    node: int
    host: str
    frontends: tuple[int, ...] = ()  # pids
    workers: tuple[WorkerSpec, ...] = ()  # those that it runs
    states: dict[str, ProcessState] = {}
    upstreams: tuple[WorkerSpec, ...] = ()
    stopping: bool = False


class Hello(_Message):
    """Opens a link. Answered by `Welcome` or `Rejected`."""

    report: NodeState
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
    """A follower's last word to a leader that has left the order, and may be unable to see that in etcd."""

    order: list[Peer] = field(name="line")


class ClusterState(_Message, tag="Overview"):
    """All that a standby needs in order to take over."""

    reports: tuple[NodeState, ...]
    linked: tuple[int, ...]
    changes: Overrides


class TopologyUpdate(_Message, tag="Decided"):
    topology: Topology


class Drained(_Message):
    """The follower's draining workers that no longer hold a request."""

    workers: tuple[str, ...]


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
    """An HTTP request for the coordinator that decides. The follower has checked its credentials."""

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
    """To the cache events of one of the follower's generators."""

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
    | Drained
) | (LinkOpened | LinkData | LinkClosed | ForwardedRequest | ForwardedResponse | Subscribe | KvEventBatch | Cancel)
