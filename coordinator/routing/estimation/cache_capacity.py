"""Learns how long a worker's cache keeps a prefix, from the cached tokens that its replies report."""

from math import inf, log2
from typing import NamedTuple

from coordinator.routing.index.prefix_index import ANNOUNCED, PrefixIndex, tokens_in
from ipc.routing_key import RoutingKey

_STEPS_PER_DOUBLING = 4
_MEMORY = 256  # replies
# A shorter stretch drowns in the engine's block size, or in the error of counting tokens by bytes.
_LEAST_TOKENS = 128
_LEAST_SHARE = 0.1


class CacheHitProbe(NamedTuple):
    """Is a stretch of prompt, last used `age` written tokens ago, still cached? Yes, if `share` of it all is."""

    age: float
    share: float


def ask(cache: PrefixIndex, key: RoutingKey, blocks: list[int]) -> CacheHitProbe | None:
    """Looks past the horizon too, so that one that is too near can be found out."""
    depth = cache.depth(blocks, -inf)
    stamp = cache.stamp(blocks[depth - 1]) if depth else None
    if stamp is None or stamp is ANNOUNCED:
        return None
    written = stamp.written
    start, end = tokens_in(key, cache.depth(blocks[:depth], written + 1)), tokens_in(key, depth)
    if end - start < max(_LEAST_TOKENS, _LEAST_SHARE * key.num_tokens):
        return None
    return CacheHitProbe(cache.written - written, (start + end) / 2 / key.num_tokens)


class CacheCapacityEstimator:
    """Hits less misses by age. The horizon is the age that tells them apart with the fewest errors."""

    def __init__(self) -> None:
        self._balance: dict[int, float] = {}
        self._answers = 0

    def learn(self, cache: PrefixIndex, age: float, hit: bool) -> None:
        step = int(log2(max(age, 0) + 1) * _STEPS_PER_DOUBLING)
        self._balance[step] = self._balance.get(step, 0) + (1 if hit else -1)
        self._answers += 1
        if self._answers == _MEMORY:
            self._answers = _MEMORY // 2
            self._balance = {step: balance / 2 for step, balance in self._balance.items()}
        if hit != (age <= cache.horizon):
            cache.horizon = self._horizon()

    def _horizon(self) -> float:
        # One miss is no evidence: two equal prompts that arrive together both miss.
        horizon, most_misses, misses = inf, 1.0, 0.0
        for step in sorted(self._balance, reverse=True):
            misses -= self._balance[step]
            if misses > most_misses:
                horizon, most_misses = 2 ** (step / _STEPS_PER_DOUBLING) - 1.5, misses
        return horizon
