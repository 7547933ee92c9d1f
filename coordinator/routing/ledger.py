"""Who holds what load: workers, the requests on them, and the sessions that own those.

Prompt work is counted in the tokens of routing keys. It is booked at the selection, runs down at the
worker's learnt rate, and is set right again by each first token.
"""

from collections import deque
from math import inf
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from coordinator.routing.estimation.averages import Ratio
from coordinator.routing.estimation.cache_capacity import CacheCapacityEstimator, CacheHitProbe
from coordinator.routing.index.prefix_index import IndexEntry, PrefixFilter, PrefixIndex
from ipc.admission.eligibility import PoolMember
from ipc.admission.quota import Charge
from ipc.link import Finish, Refused, Select
from ipc.routing_key import RoutingKey
from ipc.workers import Role

if TYPE_CHECKING:
    from coordinator.routing.pools import Pool

# Too small to matter, but among equals it favours the worker whose last turn is longest ago.
_TIE_BREAK = 1e-11


class Reservation(Struct, gc=False, eq=False):
    """One selection, from its arrival to its record. `key`, `model`, `role` and `tenant` are for policies."""

    select: Select
    key: RoutingKey
    blocks: list[int]  # the key's landmarks
    pool: "Pool"
    arrived_at: float
    familiar: int = 0  # no worker holds more of its landmarks
    worker: "WorkerLoad | None" = None  # None while it waits
    selected_at: float = 0.0
    first_token_at: float | None = None
    finished_at: float | None = None
    finish: Finish | None = None
    refusal: Refused | None = None
    expires_at: float = inf
    charge: Charge | None = None
    notes: list[Any] | None = None  # flat, as that is cheapest to write; see `records.noted`
    reason: str = ""
    depth: int = -1  # the landmarks that its worker holds
    cached_tokens: int = 0
    work: int = 0  # prompt tokens still booked
    due_at: float = 0.0  # when its prefill should end; set only if no first token will show that
    stamp: IndexEntry | None = None  # while its prefixes are booked and not yet confirmed
    epoch: int = 0  # its worker's
    lesson: "LatencySample | None" = None

    @property
    def model(self) -> str:
        return self.select.model

    @property
    def role(self) -> Role:
        return self.select.role

    @property
    def tenant(self) -> str:
        return self.select.tenant


class LatencySample(Struct, gc=False):
    """How things stood for a request that is learnt from."""

    pending_tokens: float
    load_seconds: float  # the worker's, at the selection and then at the first token
    question: CacheHitProbe | None
    prefill_seconds: float = 0.0


class WorkerLoad(PoolMember):
    """A worker as routing sees it. `id`, `in_flight`, `pending_tokens` and `cached_tokens` are for policies."""

    __slots__ = (
        *("incarnation", "epoch", "fed", "last_turn", "cache", "capacity"),
        *("booked", "watched", "unwatched", "backlog", "backlog_at", "prefilled_at"),
        *("prefill_rate", "prefill_cost", "decode_cost", "decode_step", "prefill_times", "decode_times"),
        *("decode_load", "load_offset", "usual_load"),
    )

    def __init__(self, worker_id: str, openings: PrefixFilter) -> None:
        super().__init__(worker_id)
        self.incarnation = -1
        self.epoch = 0  # Counts restarts. An id that is removed and comes back may repeat an incarnation.
        self.fed = False  # A prefill worker does its prompt work.
        self.load_offset = 0.0  # the times at which requests left, less those at which they came
        self.last_turn = 0
        self.cache = PrefixIndex(openings)
        self.capacity = CacheCapacityEstimator()
        self.booked = 0  # the work of all its requests
        self.watched = 0  # the part of that whose end a first token will show
        self.unwatched: deque[Reservation] = deque()
        self.backlog = 0.0  # what was left of `booked` at `backlog_at`
        self.backlog_at = 0.0
        self.prefilled_at = -inf
        # Set by `LatencyModel`. The costs are relative to a typical worker of the pool.
        self.prefill_rate = 0.0
        self.prefill_cost = 1.0
        self.decode_cost = 1.0
        self.decode_step = 0.0
        self.decode_load = 1.0  # the decode cost of one more request
        self.prefill_times = Ratio()
        self.decode_times = Ratio()
        self.usual_load = 0.0

    def cached_tokens(self, request: Reservation) -> int:
        """How many of the request's prompt tokens this worker is expected to hold."""
        return self.cache.cached_tokens(request.key, request.blocks, self.match(request))

    def match(self, request: Reservation) -> int:
        cache = self.cache
        return cache.depth(request.blocks, cache.written - cache.horizon) if request.familiar else 0

    def pending_tokens(self, now: float) -> float:
        """The prompt tokens that it has yet to compute."""
        left = self.backlog - (now - self.backlog_at) * self.prefill_rate
        if left >= 0:
            return left
        # A first token that is late will probably take as long again.
        return -left if self.watched else 0.0

    def load_seconds(self, now: float) -> float:
        """The integral of `in_flight` over time."""
        return self.load_offset + self.in_flight * now

    def change_load(self, change: int, now: float) -> None:
        self.load_offset -= change * now
        self.decode_load = self.decode_cost + self.decode_step * self.in_flight + _TIE_BREAK * self.last_turn

    def reserve(self, request: Reservation, now: float) -> None:
        self.change_load(1, now)
        request.worker = self
        request.selected_at = now
        work = request.key.num_tokens
        if blocks := request.blocks:
            cache, depth = self.cache, request.depth
            request.cached_tokens = cached = cache.cached_tokens(request.key, blocks, depth)
            request.epoch = self.epoch
            cache.written += work - cached
            request.stamp = stamp = IndexEntry(cache.written, len(blocks), work)
            if depth < len(blocks):
                cache.add(blocks[depth:], stamp)
            work -= cached
        if work <= 0 or self.fed:
            return
        request.work = work
        self.booked += work
        self.backlog = self.pending_tokens(now) + work
        self.backlog_at = now
        if request.select.stream or request.select.role == "context":
            self.watched += work
        elif self.prefill_rate:
            request.due_at = now + self.backlog / self.prefill_rate
            self._expire(now)
            self.unwatched.append(request)
        else:
            request.due_at = inf

    def first_token(self, request: Reservation, now: float) -> None:
        request.first_token_at = now
        if lesson := request.lesson:
            lesson.prefill_seconds = now - max(request.selected_at, self.prefilled_at)
            lesson.load_seconds = self.load_seconds(now)
        self.prefilled_at = now
        self.end_prefill(request, True, now)

    def end_prefill(self, request: Reservation, done: bool, now: float) -> None:
        """Releases the request's prompt work, and confirms its prefixes or takes them back. Idempotent."""
        if (stamp := request.stamp) is not None:
            request.stamp = None
            if not done:
                self.cache.take_back(request.blocks[request.depth :], stamp)
            elif request.depth and request.epoch == self.epoch:
                self.cache.add(request.blocks, stamp)
        if work := request.work:
            request.work = 0
            self.booked -= work
            if not request.due_at:
                self.watched -= work
                if done:  # The next in line starts now.
                    self._expire(now)
                    self.backlog, self.backlog_at = self.booked, now
                    return
            if self.backlog > self.booked:
                self.backlog, self.backlog_at = min(self.pending_tokens(now), self.booked), now

    def _expire(self, now: float) -> None:
        unwatched = self.unwatched
        while unwatched and (unwatched[0].due_at <= now or not unwatched[0].work):
            request = unwatched.popleft()
            self.booked -= request.work
            request.work = 0

    def restart(self, incarnation: int) -> None:
        """Its cache and speeds are unknown again. Its requests count until their owners finish them."""
        self.incarnation = incarnation
        self.epoch += 1
        self.cache.clear()
        self.cache.horizon = inf
        self.capacity = CacheCapacityEstimator()
        self.prefill_times, self.decode_times = Ratio(), Ratio()
