"""Who holds what load: workers, the reservations on them, and the sessions that own those."""

from collections import deque
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from coordinator.routing.prefixes import PrefixCache, Stamp, tokens_in
from ipc.link import Outcome, Refused, Select, Selected
from ipc.routing_key import RoutingKey
from ipc.workers import Role


class Session:
    """The owner of reservations: one frontend's link, or all plain HTTP callers together."""

    __slots__ = ("deliver", "lease", "held")

    def __init__(self, deliver: Callable[[Selected | Refused], None], lease: float | None) -> None:
        self.deliver = deliver
        self.lease = lease
        self.held: dict[tuple[int, Role], Request] = {}


class Request(Struct, gc=False, eq=False):
    """One selection, from its arrival to its record. Policies may read `key`, `model`, `role` and `tenant`."""

    select: Select
    key: RoutingKey
    blocks: list[int]
    pool: Any
    arrived_at: float
    worker: "Candidate | None" = None
    selected_at: float = 0.0
    first_token_at: float | None = None
    finished_at: float | None = None
    outcome: Outcome | None = None
    expires_at: float = 0.0
    cached_tokens: int = 0
    stamp: Stamp | None = None


class Candidate:
    """A worker, as routing sees it."""

    __slots__ = ("id", "incarnation", "in_flight", "limit", "cache", "pools", "unseen", "last_turn")

    def __init__(self, worker_id: str) -> None:
        self.id = worker_id
        self.incarnation = -1
        self.in_flight = 0
        self.last_turn = 0
        self.cache = PrefixCache(65536)
        self.unseen: deque[Request] = deque()

    def cached_tokens(self, request: Request) -> int:
        return tokens_in(request.key, self.cache.depth(request.blocks))
