"""The default policy: the worker where the request costs least, itself and everyone else.

A score is in prompt tokens on a typical worker of the pool:

    prefill cost x (pending tokens + 4 x uncached tokens) + decode weight x decode time with one more request

Uncached tokens count more than pending ones as they also delay later requests and push prefixes out of
the cache. The costs and the weight are learnt (`LatencyModel`). Scores alone would keep a popular prefix where
it happened to land first, so the policy adds up what staying with each prefix has cost, and copies it to
an idler worker once that exceeds the cost of the copy.
"""

from collections.abc import Sequence
from math import inf
from typing import Any

from coordinator.routing.index.prefix_index import tokens_in
from coordinator.routing.ledger import Reservation, WorkerLoad
from coordinator.routing.policies.cache_aware.shortlist import SMALL_POOL, Shortlist
from coordinator.routing.policies.cache_aware.slow_start import SlowStart

_UNCACHED_WEIGHT = 4.0
# On a worker that a prefill worker feeds, a cached token saves only its transfer.
_TRANSFER_WEIGHT = 0.25
# Even on an idle worker, staying fills one cache while others lie empty. That costs this share of the new
# tokens, and at least this share of a copy.
_CROWDING = 0.125
_LEAST_REGRET = 1 / 64
_REGRETS_PER_WORKER = 64


class CacheAware:
    def __init__(self) -> None:
        self._shortlist = Shortlist()
        self._slow_start = SlowStart()
        self._regret: dict[int, float] = {}
        self._regrets = 0

    def choose(self, request: Reservation, workers: Sequence[WorkerLoad], now: float) -> WorkerLoad:
        large = len(workers) > SMALL_POOL
        if large:
            workers = self._shortlist.pick(request, workers)
        slow_start = self._slow_start
        if request.pool.members is not slow_start.members:
            slow_start.set_members(request.pool.members)
        if slow_start.paced:
            workers = slow_start.ready(workers)
        key, blocks, decode_weight = request.key, request.blocks, request.pool.speeds.decode_weight
        uncached = _UNCACHED_WEIGHT * key.num_tokens
        notes: list[Any] = []
        best = idlest = workers[0]
        best_score = best_cold = idlest_cold = inf
        depth = best_depth = idlest_depth = 0
        # Most holders of a prefix hold as much of it. So the last match is tried first: its depth, the tokens
        # that it covers, its final block and the one after, unless no worker has that.
        following = None
        if held := request.familiar:
            cached, first, final = float(tokens_in(key, held)), blocks[0], blocks[held - 1]

        # The coordinator's hottest loop: `WorkerLoad.pending_tokens` and the usual match are written out.
        for worker in workers:
            pending = worker.backlog - (now - worker.backlog_at) * worker.prefill_rate
            if pending < 0.0:
                pending = -pending if worker.watched else 0.0
            score = cold = (pending + uncached) * worker.prefill_cost + decode_weight * worker.decode_load
            if held:
                cache = worker.cache
                young = cache.young
                if (
                    (stamp := young.get(final)) is not None
                    and stamp.written >= cache.written - cache.horizon
                    and (following is None or (following not in young and following not in cache.old))
                ):
                    depth = held
                elif first in young or first in cache.old:
                    depth = cache.depth(blocks, cache.written - cache.horizon, held)
                    if depth and depth != held:
                        held, cached, final = depth, float(tokens_in(key, depth)), blocks[depth - 1]
                        following = blocks[depth] if depth < request.familiar else None
                else:
                    depth = 0
                if depth:
                    score -= cached * (_TRANSFER_WEIGHT if worker.fed else _UNCACHED_WEIGHT * worker.prefill_cost)
            notes += (worker, depth, worker.in_flight, pending, score)
            if score < best_score:
                best, best_score, best_cold, best_depth = worker, score, cold, depth
            if cold < idlest_cold:
                idlest, idlest_cold, idlest_depth = worker, cold, depth

        if best_depth > idlest_depth:
            # A prefix that already has many holders is likely to stay in demand.
            lost = (best_cold - idlest_cold) * notes[1::5].count(best_depth)
            if self._should_replicate(request, best, best_depth, idlest_depth, lost):
                best, best_depth = idlest, idlest_depth
                request.reason = "its prefix is in demand, so one more worker takes a copy"
        request.notes, request.depth = notes, best_depth
        if slow_start.paced:
            slow_start.chose(best)
        if large:
            self._shortlist.remember(request, workers, best)
        return best

    def _should_replicate(
        self, request: Reservation, best: WorkerLoad, depth: int, idlest_depth: int, lost: float
    ) -> bool:
        """`lost`: how much better the idlest worker would score if it held the prefix too."""
        prefix = request.blocks[depth - 1]
        regret = self._regret.get(prefix, 0.0)
        if regret >= 1:
            self._regret[prefix] = 0.5  # It has proved popular, so the next copy comes sooner.
            return True
        self._regrets += 1
        if self._regrets > _REGRETS_PER_WORKER * len(request.pool.members):
            self._regret, self._regrets = {}, 0
        cached = tokens_in(request.key, depth)
        copy = max(1, cached - tokens_in(request.key, idlest_depth))
        lost /= _TRANSFER_WEIGHT if best.fed else _UNCACHED_WEIGHT
        lost += _CROWDING * (request.key.num_tokens - cached)
        self._regret[prefix] = regret + max(lost / copy, _LEAST_REGRET)
        return False
