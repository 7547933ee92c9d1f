"""Who holds what load: reservations, the workers that they are on, and the pools of those workers.

Prompt work is counted in the tokens of routing keys. It is reserved at the selection, runs down at the
worker's learnt rate, and is corrected by each first token.
"""

from collections import deque
from collections.abc import Sequence
from math import inf
from typing import Any, Protocol

from msgspec import Struct
from msgspec.structs import replace

from coordinator.routing.estimation.averages import Mean
from coordinator.routing.estimation.cache_capacity import CacheCapacityEstimator, CacheHitProbe
from coordinator.routing.estimation.decode_weight import DecodeWeightController
from coordinator.routing.estimation.latency import MIN_UNCACHED_WEIGHT, LatencyModel, WorkerCosts, WorkerTimings
from coordinator.routing.estimation.outside_load import OutsideLoad
from coordinator.routing.index.prefix_filter import PrefixFilter
from coordinator.routing.index.prefix_holders import PrefixHolders
from coordinator.routing.index.prefix_index import IndexEntry, PrefixIndex
from ipc.admission.eligibility import PoolMember, WorkerPool
from ipc.admission.quota import Charge
from ipc.link import Finish, Refused, Select
from ipc.routing_key import RoutingKey
from ipc.workers import PREFILL, Role

# Added to a cost per turn. It is too small to matter, but among equals it favours the worker that has waited longest.
_TIE_BREAK = 1e-11


class LatencySample(Struct, gc=False):
    """The worker's state when it got a request that the router learns from."""

    pending_tokens: float
    load_seconds: float  # at the selection, and then at the first token
    probe: CacheHitProbe | None
    prefill_seconds: float = 0.0


class Reservation(Struct, gc=False, eq=False):
    """One selection, from its arrival until `explain` forgets it. It is one flat struct to save allocations."""

    select: Select
    key: RoutingKey  # the selection's key, with a size assumed if it had none
    blocks: list[int]  # the key's sampled blocks
    pool: "Pool"
    arrived_at: float
    max_match_blocks: int = 0  # No worker holds more of `blocks`.

    # A policy that has already worked these out may set them, to save the router the work.
    candidates: "Sequence[WorkerLoad] | None" = None  # the workers that it compared, if not all that it was given
    match_blocks: int = -1  # how many of `blocks` the chosen worker holds

    # Only `explain` reads these.
    candidate_scores: list[Any] | None = None  # the fields of each `explain.CandidateScore`, in one flat list
    reason: str = ""
    finished_at: float | None = None
    finish: Finish | None = None
    refusal: Refused | None = None

    # Set by the router and admission.
    charge: Charge | None = None
    expires_at: float = inf
    sample: LatencySample | None = None

    # Set by `WorkerLoad`.
    worker: "WorkerLoad | None" = None  # None while the request waits
    worker_epoch: int = 0
    selected_at: float = 0.0
    first_token_at: float | None = None
    cached_tokens: int = 0
    prefill_tokens: int = 0  # the prompt work that is still reserved
    prefill_due_at: float = 0.0  # when the prefill should end; set only if no first token will show that
    index_entry: IndexEntry | None = None  # set while the prompt's blocks are in the index but not yet confirmed

    def drop_hashes(self) -> None:
        """Frees the parts of an ended request whose size is up to the client."""
        key = self.key
        block_tokens = key.block_tokens or key.num_tokens // max(1, len(key.block_hashes)) or 1
        self.key = replace(key, block_hashes=[], conversation_id=None, block_tokens=block_tokens)
        self.select = replace(self.select, key=self.key)
        self.blocks = []


class WorkerLoad(PoolMember):
    """A worker as routing sees it: its load, its speed and what its cache holds."""

    __slots__ = (
        *("group", "incarnation", "epoch", "has_remote_prefill", "last_turn", "index", "cache_capacity", "timings"),
        *("prefill_tokens", "streaming_prefill_tokens", "non_streaming_prefills", "backlog", "backlog_at"),
        *("prefill_rate", "prefill_cost", "decode_cost", "next_decode_cost", "outside", "outside_tokens"),
        *("_idle_decode_cost", "_decode_cost_per_request", "_last_first_token_at", "_load_offset", "streams"),
    )

    def __init__(self, worker_id: str, prefix_filter: PrefixFilter) -> None:
        super().__init__(worker_id)
        self.group = ""  # of replicas
        self.incarnation = -1
        self.epoch = 0  # Counts restarts. Unlike `incarnation`, it never repeats when an id is removed and comes back.
        self.has_remote_prefill = False  # A prefill worker does this worker's prompt work.
        self.last_turn = 0  # the number of the router's last selection that chose this worker
        self.streams = 0  # the requests in flight that have had a first token
        self.index = PrefixIndex(prefix_filter)
        self.cache_capacity = CacheCapacityEstimator()
        self.timings = WorkerTimings()
        self.prefill_tokens = 0  # the prompt work of all its reservations
        self.streaming_prefill_tokens = 0  # the part of that work whose end a first token will show
        self.non_streaming_prefills: deque[Reservation] = deque()
        self.backlog = 0.0  # what was left of `prefill_tokens` at `backlog_at`
        self.backlog_at = 0.0
        # The fields of `WorkerCosts` are copied here, which saves the scoring loop a look-up for each.
        self.prefill_rate = 0.0
        self.prefill_cost = 1.0
        self.decode_cost = 1.0
        self._decode_cost_per_request = 0.0
        self.next_decode_cost = 1.0  # the decode cost of one more request, at the present load
        self._idle_decode_cost = 1.0  # the same with none of our requests
        self.outside = OutsideLoad()
        self.outside_tokens = 0.0  # a copy of `outside.prompt_tokens`
        self._last_first_token_at = -inf
        self._load_offset = 0.0  # the sum of the times at which requests left, less those at which they came

    def match_blocks(self, reservation: Reservation) -> int:
        """How many of the request's sampled blocks this worker is expected to hold."""
        if not reservation.max_match_blocks:
            return 0
        index = self.index
        return index.depth(reservation.blocks, index.tokens_written - index.estimated_capacity_tokens)

    def pending_tokens(self, now: float) -> float:
        """The prompt tokens that this worker has yet to compute."""
        left = self.backlog - (now - self.backlog_at) * self.prefill_rate
        if left >= 0:
            return left
        # Assume that an overdue first token will take as long again as it is late, but no longer than its prompt.
        return min(-left, self.streaming_prefill_tokens)

    def load_seconds(self, now: float) -> float:
        """The integral of `in_flight` over time."""
        return self._load_offset + self.in_flight * now

    def set_costs(self, costs: WorkerCosts) -> None:
        self.prefill_rate = costs.prefill_rate
        self.prefill_cost = costs.prefill_cost
        self.decode_cost = costs.decode_cost
        self._decode_cost_per_request = costs.decode_cost_per_request
        self._update_costs()

    def load_changed(self, change: int, now: float) -> None:
        """Updates what depends on `in_flight`, which admission has just changed by `change`."""
        self._load_offset -= change * now
        self.next_decode_cost = (
            self._idle_decode_cost + self._decode_cost_per_request * self.in_flight + _TIE_BREAK * self.last_turn
        )

    def report_load(self, outside_requests: int, waiting: int, tokens_each: float, now: float) -> None:
        """Takes the requests that the engine has beyond ours, all those in its queue, and their typical prompt work."""
        self.outside.add_report(outside_requests)
        self._update_costs()
        if self.has_remote_prefill:
            return  # Its queue waits for KV transfers, and holds no prompt work.
        pending = self.pending_tokens(now)
        queued = waiting * tokens_each if outside_requests else 0.0
        # Outside requests may be cancelled, and an engine that is avoided sends no first token to show that.
        most = self.prefill_tokens + outside_requests * tokens_each
        if (backlog := max(queued, min(pending, most))) != pending:
            self.backlog = backlog
            self.backlog_at = now

    def forget_outside_load(self) -> None:
        self.outside = OutsideLoad()
        self._update_costs()

    def reserve(self, reservation: Reservation, now: float) -> None:
        """Adds the request's prefixes to the index and its uncached tokens to the backlog."""
        self.load_changed(1, now)
        reservation.worker = self
        reservation.selected_at = now
        tokens = reservation.key.num_tokens
        if blocks := reservation.blocks:
            index = self.index
            depth = reservation.match_blocks
            cached = reservation.cached_tokens = index.cached_tokens(reservation.key, blocks, depth)
            reservation.worker_epoch = self.epoch
            index.tokens_written += tokens - cached
            entry = reservation.index_entry = IndexEntry(index.tokens_written, len(blocks), tokens)
            if depth < len(blocks):
                index.add(blocks[depth:], entry)
            tokens -= cached
        if tokens <= 0 or self.has_remote_prefill:
            return
        reservation.prefill_tokens = tokens
        self.prefill_tokens += tokens
        self.backlog = self.pending_tokens(now) + tokens
        self.backlog_at = now
        if reservation.select.stream or reservation.select.role == PREFILL:
            self.streaming_prefill_tokens += tokens
        elif self.prefill_rate:
            reservation.prefill_due_at = now + self.backlog / self.prefill_rate
            self._end_due_prefills(now)
            self.non_streaming_prefills.append(reservation)
        else:
            reservation.prefill_due_at = inf

    def first_token(self, reservation: Reservation, now: float) -> None:
        reservation.first_token_at = now
        self.streams += 1
        if sample := reservation.sample:
            sample.prefill_seconds = now - max(reservation.selected_at, self._last_first_token_at)
            sample.load_seconds = self.load_seconds(now)
            if self.outside.requests and self.prefill_rate and not self.has_remote_prefill:
                waited_tokens = (now - reservation.selected_at) * self.prefill_rate
                self.outside.delay.add(waited_tokens - sample.pending_tokens - reservation.prefill_tokens)
                self._update_costs()
        self._last_first_token_at = now
        self.end_prefill(reservation, True, now)

    def end_prefill(self, reservation: Reservation, completed: bool, now: float) -> None:
        """Releases the request's prompt work, and confirms its prefixes or removes them. Idempotent."""
        if (entry := reservation.index_entry) is not None:
            reservation.index_entry = None
            if not completed:
                self.index.undo_add(reservation.blocks[reservation.match_blocks :], entry)
            elif reservation.worker_epoch == self.epoch:
                if reservation.match_blocks:
                    self.index.add(reservation.blocks, entry)
                if reservation.key.block_tokens and not reservation.key.approximate:
                    self.index.exact_prompts += reservation.match_blocks < len(reservation.blocks)
        if tokens := reservation.prefill_tokens:
            reservation.prefill_tokens = 0
            self.prefill_tokens -= tokens
            if not reservation.prefill_due_at:
                self.streaming_prefill_tokens -= tokens
                if completed:  # The next prompt starts now, so all the remaining work is still to do.
                    self._end_due_prefills(now)
                    self.backlog = self.prefill_tokens
                    self.backlog_at = now
                    return
            if self.backlog > self.prefill_tokens:
                self.backlog = min(self.pending_tokens(now), self.prefill_tokens) if self.prefill_tokens else 0.0
                self.backlog_at = now

    def restart(self, incarnation: int) -> None:
        """Forgets the worker's cache and speed. Its requests still count until their owners finish them."""
        self.incarnation = incarnation
        self.epoch += 1
        self.index.clear()
        self.index.estimated_capacity_tokens = inf
        self.cache_capacity = CacheCapacityEstimator()
        self.timings.reset()
        self.forget_outside_load()

    def _update_costs(self) -> None:
        self.outside_tokens = self.outside.prompt_tokens
        self._idle_decode_cost = self.decode_cost + self._decode_cost_per_request * self.outside.requests
        self.load_changed(0, 0.0)

    def _end_due_prefills(self, now: float) -> None:
        prefills = self.non_streaming_prefills
        while prefills and (prefills[0].prefill_due_at <= now or not prefills[0].prefill_tokens):
            reservation = prefills.popleft()
            self.prefill_tokens -= reservation.prefill_tokens
            reservation.prefill_tokens = 0


class LoadListener(Protocol):
    """Hears of a pool's requests, so that the number of replicas can follow them."""

    def placed(self, reservation: Reservation, worker: WorkerLoad) -> None: ...

    def overflowed(self) -> None: ...

    def released(self, reservation: Reservation, finish: Finish, now: float) -> None: ...


class Pool(WorkerPool[WorkerLoad]):
    """The healthy workers of one model and role, or one pinned worker, with what has been learnt about them."""

    __slots__ = (
        *("policy_name", "learns", "next_sample_at", "samples_since_calibration", "meter"),
        *("latency", "decode_weight", "decode_weight_controller", "tokens_per_key_token"),
        *("uncached_weight", "cache_capacity", "prefix_holders"),
    )

    def __init__(self, role: Role, learns: bool = True) -> None:
        super().__init__(role)
        self.policy_name = "pinned"
        self.learns = learns
        self.meter: LoadListener | None = None
        self.next_sample_at = -inf if learns else inf
        self.samples_since_calibration = 0
        self.latency = LatencyModel()
        self.cache_capacity = CacheCapacityEstimator()  # of all members together
        self.prefix_holders = PrefixHolders()  # kept only while the pool is large
        self.uncached_weight = MIN_UNCACHED_WEIGHT
        self.decode_weight = 0.0  # the prompt tokens that one unit of decode cost weighs in a score
        self.decode_weight_controller = DecodeWeightController()
        self.tokens_per_key_token = Mean()  # the prompt tokens that workers report, per token estimated from text

    def estimated_tokens(self, key: RoutingKey) -> int:
        scale = self.tokens_per_key_token
        return round(key.num_tokens * (scale.value if key.from_text and scale.samples else 1))
