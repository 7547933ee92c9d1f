"""A request as admission sees it, and the session that owns it."""

from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

from ipc.admission.eligibility import PoolMember, WorkerPool
from ipc.admission.quota import Charge
from ipc.link import Refused, Select, Selected
from ipc.routing_key import RoutingKey
from ipc.workers import Role

Answer = Selected | Refused


class Ticket(Protocol):
    """One selection, from its arrival to its release. It is hashed by identity."""

    charge: Charge | None

    @property
    def select(self) -> Select: ...

    @property
    def key(self) -> RoutingKey: ...

    @property
    def pool(self) -> WorkerPool[Any]: ...

    @property
    def worker(self) -> PoolMember | None:
        """None while the request waits."""


T = TypeVar("T", bound=Ticket)


class Session(Generic[T]):
    """The owner of reservations: one frontend, or all plain HTTP callers together."""

    __slots__ = ("deliver", "lease", "held")

    def __init__(self, deliver: Callable[[Answer], None], lease: float | None = None) -> None:
        self.deliver = deliver  # gets the answers to selections that waited
        self.lease = lease  # the seconds after which a reservation that is not renewed ends
        self.held: dict[tuple[int, Role], T] = {}  # running and waiting, by request id and role
