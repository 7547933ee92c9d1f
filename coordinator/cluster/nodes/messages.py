"""What coordinators say to each other. A frame is the list of one event-loop turn's messages."""

from msgspec import Struct

from coordinator.cache_events.events import Event
from coordinator.cluster.nodes.claims import Claim
from coordinator.cluster.nodes.line import Place
from coordinator.workers.changes import Changes
from ipc.child import ProcessState
from ipc.wire import WIRE_VERSION
from ipc.workers import Topology, WorkerSpec


class _Message(Struct, tag=True):
    pass


class Report(_Message):
    """What a node has to offer, with the engines' keys, which etcd never sees."""

    node: int
    host: str
    frontends: tuple[int, ...] = ()  # pids
    workers: tuple[WorkerSpec, ...] = ()  # those that it runs
    states: dict[str, ProcessState] = {}
    upstreams: tuple[WorkerSpec, ...] = ()
    stopping: bool = False


class Hello(_Message):
    """Opens a link. Answered by `Welcome` or `Turned`."""

    report: Report
    claim: Claim
    by_etcd: bool
    wire_version: int = WIRE_VERSION


class AskForId(_Message):
    """Instead of `Hello`, from a node that is starting. Answered by `Welcome`, with its id, or `Turned`."""

    claim: Claim
    wanted: int | None


class Welcome(_Message):
    node: int


class Turned(_Message):
    reason: str
    lasting: bool = False  # Asking again will not help.
    id_taken: bool = False


class Beat(_Message):
    pass


class Outvoted(_Message):
    """A follower's last word to a leader that has left the line, and may be unable to see that in etcd."""

    line: list[Place]


class Overview(_Message):
    """All that a standby needs in order to take over."""

    reports: tuple[Report, ...]
    linked: tuple[int, ...]
    changes: Changes


class Decided(_Message):
    topology: Topology


class Drained(_Message):
    """The follower's draining workers that no longer hold a request."""

    workers: tuple[str, ...]


class Opened(_Message):
    """A frontend has linked to the follower. `Relayed` then carries that link's bytes, both ways."""

    link: int
    pid: int


class Relayed(_Message):
    link: int
    data: bytes


class Closed(_Message):
    link: int


class Ask(_Message):
    """An HTTP request for the coordinator that decides. The follower has checked its credentials."""

    serial: int
    method: str
    path: str
    query: bytes = b""
    body: bytes = b""


class Answer(_Message):
    serial: int
    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes


class Subscribe(_Message):
    """To the cache events of one of the follower's generators."""

    serial: int
    name: str


class CacheNews(_Message):
    serial: int
    events: list[Event] = []
    fault: str = ""


class Cancel(_Message):
    """Ends the sender's `Ask` or `Subscribe`."""

    serial: int


Message = (Report | Hello | AskForId | Welcome | Turned | Beat | Outvoted | Overview | Decided | Drained) | (
    Opened | Relayed | Closed | Ask | Answer | Subscribe | CacheNews | Cancel
)
