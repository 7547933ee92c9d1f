"""The two-way link between a frontend and the coordinator.

A frontend sends `upgrade_request()` on the coordinator's socket and gets a 101 and then a `Topology`.
From there each side writes frames (`ipc.wire`), each a list of the messages of one event-loop turn.
A reservation is named by (request id, role) and belongs to the link that made it.
"""

import re
from enum import IntEnum

from msgspec import Struct

from ipc.engines import Capabilities
from ipc.routing_key import RoutingKey
from ipc.wire import WIRE_VERSION, is_compatible
from ipc.workers import Role, Topology

LINK_PATH = "/link"
LINK_PROTOCOL = f"fleet-link/{WIRE_VERSION}"
# A frontend routes by itself once a `Ping` has gone unanswered for this long.
SILENCE_SECONDS = 1.0


def upgrade_request(token: str | None = None) -> bytes:
    credentials = f"authorization: Bearer {token}\r\n" if token else ""
    head = f"GET {LINK_PATH} HTTP/1.1\r\nhost: fleet\r\nconnection: upgrade\r\nupgrade: {LINK_PROTOCOL}\r\n"
    return f"{head}{credentials}\r\n".encode()


def is_link_protocol(offered: bytes) -> bool:
    """Whether an `upgrade` header asks for a link of a version that this release can serve."""
    match = re.fullmatch(rb"fleet-link/([0-9]{1,9})", offered)
    return match is not None and is_compatible(int(match[1]))


class Outcome(IntEnum):
    OK = 0
    CANCELLED = 1  # The client left, or the other leg failed: no fault of this worker.
    REJECTED = 2  # A 4xx: the request's fault.
    BUSY = 3  # 429 or 503.
    FAILED = 4  # Another 5xx, a cut stream or a time-out.
    UNREACHABLE = 5  # No connection could be made.


class Refusal(IntEnum):
    NO_WORKER = 0
    QUEUE_FULL = 1
    QUEUE_TIMEOUT = 2
    RATE_LIMIT = 3
    LOAD_TIMEOUT = 4
    # These two answer only a `Select` that asks for them.
    WOULD_WAIT = 5
    OTHER_MODEL = 6  # The message is the model that the conversation began with.

    @property
    def status(self) -> int:
        return 503 if self in (Refusal.NO_WORKER, Refusal.LOAD_TIMEOUT) else 429


class _Message(Struct, array_like=True, gc=False):
    pass


class Split(_Message):
    """The conversation for which a frontend has picked one model of a weighted alias."""

    conversation: int  # a hash that covers the alias too
    is_ongoing: bool  # It may have had an earlier request.
    models: tuple[str, ...]


class Select(_Message, tag=1):
    """Answered by `Selected` or `Refused`: at once, or after a wait in the admission queue."""

    req_id: int
    role: Role
    attempt: int  # Echoed, so that an answer to an abandoned attempt is known as such.
    model: str
    key: RoutingKey
    stream: bool = True  # False: no `FirstToken` will come.
    tenant: str = ""  # The API key's name.
    priority: int = 0  # Lower goes first, as in vLLM.
    exclude: tuple[str, ...] = ()
    # The request was admitted before: it goes to the front of the queue and is not charged again.
    retry: bool = False
    # Only this worker will do, healthy or draining, whatever the model and role.
    pinned: str | None = None
    # The capabilities that the worker must have. An older coordinator ignores this field.
    requires: Capabilities = 0
    # The request has a fallback, so it is refused rather than queued when its model's workers are full.
    can_overflow: bool = False
    split: Split | None = None


class FirstToken(_Message, tag=2):
    req_id: int
    role: Role


class Finish(_Message, tag=3):
    """Releases a reservation, or takes a selection out of the queue. Idempotent."""

    req_id: int
    role: Role
    outcome: Outcome = Outcome.OK
    # As the worker reported them; -1 when it did not.
    prompt_tokens: int = -1
    cached_tokens: int = -1
    completion_tokens: int = -1


class HeldReservation(_Message):
    req_id: int
    role: Role
    worker: str
    model: str
    num_tokens: int
    tenant: str
    prefilling: bool


class Declare(_Message, tag=4):
    """Replaces all that the link holds or waits for. A link's first message, and the first after a silence."""

    held: list[HeldReservation]


class Ping(_Message, tag=5):
    """Sent twice a second while a frontend has work. A coordinator that does not answer is taken as away."""

    serial: int
    # The workers that produced output since the last ping: they are busy, not dead.
    active: list[str] = []


class Selected(_Message, tag=6):
    req_id: int
    role: Role
    attempt: int
    worker: str
    cached_tokens: int  # This worker's expected cache match.


class Refused(_Message, tag=7):
    req_id: int
    role: Role
    attempt: int
    reason: Refusal
    message: str
    retry_after: int = 0


class Pong(_Message, tag=8):
    serial: int
    # It answers no ping: the coordinator has stalled, and admits nothing until it has every frontend's `Declare`.
    asks_to_declare: bool = False


ToCoordinator = Select | FirstToken | Finish | Declare | Ping
ToFrontend = Selected | Refused | Pong | Topology
