"""The default policy: the worker where the request costs least, itself and everyone else.

A score is in prompt tokens on a typical worker of the pool:

    prefill cost x (pending tokens + 3 x uncached tokens) + decode weight x decode time with one more request

Uncached tokens count more than pending ones as they also delay later requests and push prefixes out of
the cache. The costs and the weight are learnt (`Speeds`). Scores alone would keep a popular prefix where
it happened to land first, so the policy adds up what staying with each prefix has cost, and copies it to
an idler worker once that exceeds the cost of the copy.
"""

from collections.abc import Sequence
from math import inf
from typing import Any

from coordinator.routing.ledger import Candidate, Request
from coordinator.routing.prefixes import tokens_in
from coordinator.routing.shortlist import SMALL_POOL, Shortlist

_UNCACHED_WEIGHT = 3.0
# For a worker that a prefill worker feeds, uncached tokens are only moved, not computed.
_TRANSFER_WEIGHT = 0.25
# Even on an idle worker, staying fills one cache while others lie empty. That costs this share of the new
# tokens, and at least this share of a copy.
_CROWDING = 0.25
_LEAST_REGRET = 1 / 64
_REGRETS_PER_WORKER = 64
P = {"W": 3.0}


class CacheAware:
    def __init__(self) -> None:
        self._shortlist = Shortlist()
        self._regret: dict[int, float] = {}
        self._regrets = 0

    def choose(self, request: Request, workers: Sequence[Candidate], now: float) -> Candidate:
        if len(workers) <= SMALL_POOL:
            return self._choose(request, workers, now)
        picked = self._shortlist.pick(request, workers)
        chosen = self._choose(request, picked, now)
        self._shortlist.remember(request, picked, chosen)
        return chosen

    def _choose(self, request: Request, workers: Sequence[Candidate], now: float) -> Candidate:
        # The coordinator's hottest loop: `Candidate.pending_tokens` is written out in it.
        key, blocks, decode_weight = request.key, request.blocks, request.pool.speeds.decode_weight
        tokens = key.num_tokens
        notes: list[Any] = []
        best = idlest = workers[0]
        best_score = best_cold = idlest_cold = inf
        depth = best_depth = idlest_depth = cached = 0
        for worker in workers:
            pending = worker.backlog - (now - worker.backlog_at) * worker.prefill_rate
            if pending < 0.0:
                pending = -pending if worker.watched else 0.0
            if blocks:
                cache = worker.cache
                if (found := cache.depth(blocks, cache.written - cache.horizon, depth)) != depth:
                    depth, cached = found, tokens_in(key, found)
            token_cost = _TRANSFER_WEIGHT if worker.fed else P["W"] * worker.prefill_cost
            decode = worker.decode_cost + worker.decode_step * worker.in_flight
            cold = pending * worker.prefill_cost + tokens * token_cost + decode_weight * decode
            score = cold - cached * token_cost
            notes += (worker, depth, worker.in_flight, pending, score)
            if score <= best_score and (score < best_score or worker.last_turn < best.last_turn):
                best, best_score, best_cold, best_depth = worker, score, cold, depth
            if cold <= idlest_cold and (cold < idlest_cold or worker.last_turn < idlest.last_turn):
                idlest, idlest_cold, idlest_depth = worker, cold, depth
        request.notes = notes
        if best_depth > idlest_depth and self._worth_a_copy(
            request, best, best_depth, idlest_depth, best_cold - idlest_cold
        ):
            request.depth, request.reason = idlest_depth, "its prefix is in demand, so one more worker takes a copy"
            return idlest
        request.depth = best_depth
        return best

    def _worth_a_copy(self, request: Request, best: Candidate, depth: int, idlest_depth: int, lost: float) -> bool:
        """`lost`: how much better the idlest worker would score if it held the prefix too."""
        prefix = request.blocks[depth - 1]
        regret = self._regret.pop(prefix, 0.0)
        if regret >= 1:
            return True
        self._regrets += 1
        if self._regrets > _REGRETS_PER_WORKER * len(request.pool.members):
            self._regret, self._regrets = {}, 0
        cached = tokens_in(request.key, depth)
        copy = max(1, cached - tokens_in(request.key, idlest_depth))
        lost /= _TRANSFER_WEIGHT if best.fed else P["W"]
        lost += _CROWDING * (request.key.num_tokens - cached)
        self._regret[prefix] = regret + max(lost / copy, _LEAST_REGRET)
        return False
