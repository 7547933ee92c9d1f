"""The default policy: the worker where the request costs least, to itself and to the other requests.

A score is in prompt tokens on a typical worker of the pool:

    prefill cost x (pending tokens + outside tokens + uncached weight x uncached tokens)
        + decode weight x decode time with one more request

Uncached tokens count more than pending ones, because they also delay later requests and push prefixes out of
the cache. The costs and the weights are learnt (`LatencyModel`), and so is the outside work (`OutsideLoad`).

Scores alone would keep a popular prefix on the worker that first got it. So the policy adds up what affinity to
each prefix has cost, and replicates the prefix to an idler worker once that sum exceeds the cost of a copy.
"""

from collections.abc import Sequence
from math import inf
from typing import Any

from coordinator.routing.index.sampling import tokens_in
from coordinator.routing.ledger import Reservation, WorkerLoad
from coordinator.routing.policies.cache_aware.shortlist import SMALL_POOL, Shortlist
from coordinator.routing.policies.cache_aware.slow_start import SlowStart

# The weight of a cached token on a decode worker, where it saves only a transfer.
_TRANSFER_WEIGHT = 0.25
# Affinity has a cost even on an idle worker, because it fills one cache while others stay empty. So each request is
# charged at least this share of a copy.
_MIN_AFFINITY_COST = 1 / 64
# The sums are cleared after this many charges per worker, so that only a prefix that is popular now is replicated.
_CHARGES_PER_WORKER = 64
_DEPTHS = slice(1, None, 5)  # of the fields that `choose` lists for each candidate


class CacheAware:
    def __init__(self) -> None:
        self._shortlist = Shortlist()
        self._slow_start = SlowStart()
        self._affinity_costs: dict[int, float] = {}  # by a prefix's last block, in copies of that prefix
        self._charges = 0
        self._last_prefix = 0

    def choose(self, reservation: Reservation, workers: Sequence[WorkerLoad], now: float) -> WorkerLoad:
        pool = reservation.pool
        is_large = len(workers) > SMALL_POOL
        if is_large:
            workers = reservation.candidates = self._shortlist.pick(reservation, workers)
        slow_start = self._slow_start
        if pool.members is not slow_start.members:
            slow_start.set_members(pool.members)
        if slow_start.paced:
            workers = reservation.candidates = slow_start.ready(workers)
        key = reservation.key
        blocks = reservation.blocks
        decode_weight = pool.decode_weight
        uncached_weight = pool.uncached_weight
        prompt_cost = uncached_weight * key.num_tokens
        candidate_scores: list[Any] = []
        # A cold score leaves the worker's cache out. The idlest worker is the one with the lowest cold score.
        best = idlest = workers[0]
        best_score = best_cold_score = idlest_cold_score = inf
        depth = best_depth = idlest_depth = 0
        # Workers that cache this prefix usually cache the same number of blocks. So try the previous worker's
        # depth first (its last block is present, the next is absent), and search only if that fails.
        next_block = None
        if guess := reservation.max_match_blocks:
            cached_tokens = float(tokens_in(key, guess))
            first_block = blocks[0]
            last_block = blocks[guess - 1]

        # This is the coordinator's hottest loop, so `pending_tokens` and `match_blocks` of `WorkerLoad` are inlined.
        for worker in workers:
            pending = worker.backlog - (now - worker.backlog_at) * worker.prefill_rate
            if pending < 0.0:
                pending = worker.pending_tokens(now) if worker.streaming_prefill_tokens else 0.0
            score = cold_score = (
                pending + worker.outside_tokens + prompt_cost
            ) * worker.prefill_cost + decode_weight * worker.next_decode_cost
            if guess:
                index = worker.index
                young = index.young
                if (
                    (entry := young.get(last_block)) is not None
                    and entry.tokens_written >= index.tokens_written - index.estimated_capacity_tokens
                    and (next_block is None or (next_block not in young and next_block not in index.old))
                ):
                    depth = guess
                elif first_block in young or first_block in index.old:
                    depth = index.depth(blocks, index.tokens_written - index.estimated_capacity_tokens, guess)
                    if depth and depth != guess:
                        guess = depth
                        cached_tokens = float(tokens_in(key, depth))
                        last_block = blocks[depth - 1]
                        next_block = blocks[depth] if depth < reservation.max_match_blocks else None
                else:
                    depth = 0
                if depth:
                    score -= cached_tokens * (
                        _TRANSFER_WEIGHT if worker.has_remote_prefill else uncached_weight * worker.prefill_cost
                    )
            candidate_scores += (worker, depth, worker.in_flight, pending, score)
            if score < best_score:
                best = worker
                best_score = score
                best_cold_score = cold_score
                best_depth = depth
            if cold_score < idlest_cold_score:
                idlest = worker
                idlest_cold_score = cold_score
                idlest_depth = depth

        if best_depth > idlest_depth:
            # Multiply by the prefix's holders, because a prefix that has many is likely to stay in demand.
            holders = candidate_scores[_DEPTHS].count(best_depth)
            imbalance = (best_cold_score - idlest_cold_score) * holders
            if self._should_replicate(reservation, best, best_depth, idlest_depth, imbalance):
                best = idlest
                best_depth = idlest_depth
                reservation.reason = "its prefix is in demand, so one more worker takes a copy"
        reservation.match_blocks = best_depth
        reservation.candidate_scores = candidate_scores
        if slow_start.paced:
            slow_start.record_choice(best)
        if is_large:
            self._shortlist.record_choice(reservation, workers, best)
        return best

    def _should_replicate(
        self, reservation: Reservation, best: WorkerLoad, depth: int, idlest_depth: int, imbalance: float
    ) -> bool:
        """Adds this request's cost to what affinity to the prefix has cost, and returns True once that is a copy.

        `imbalance` is how much better than `best` the idlest worker would score if it held the prefix too.
        """
        key = reservation.key
        prefix = reservation.blocks[depth - 1]
        copy_tokens = tokens_in(key, depth) - tokens_in(key, idlest_depth)
        weight = _TRANSFER_WEIGHT if best.has_remote_prefill else reservation.pool.uncached_weight
        earlier_cost = self._affinity_costs.get(prefix, 0.0)
        total_cost = earlier_cost + max(imbalance / weight / (copy_tokens or 1), _MIN_AFFINITY_COST)
        # A copy pays only if the prefix is used again. So it waits for the next use, unless two have come in a row.
        is_repeat = prefix == self._last_prefix
        self._last_prefix = prefix
        if (total_cost if is_repeat else earlier_cost) >= 1:
            self._affinity_costs.pop(prefix, None)
            return True
        self._charges += 1
        if self._charges > _CHARGES_PER_WORKER * len(reservation.pool.members):
            self._affinity_costs = {}
            self._charges = 0
        self._affinity_costs[prefix] = total_cost
        return False
