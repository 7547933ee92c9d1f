"""Learns how long a worker's cache keeps a prefix, from the cached tokens that its replies report."""

from math import inf, log2
from typing import NamedTuple

from msgspec import Struct

from coordinator.routing.index.prefix_index import ANNOUNCED, PrefixIndex
from coordinator.routing.index.sampling import tokens_in
from ipc.routing_key import RoutingKey

_BUCKETS_PER_DOUBLING = 4
_WINDOW = 256  # replies
# A shorter span is not probed, because the engine's block size or the error of counting bytes would hide it.
_MIN_SPAN_TOKENS = 128
_MIN_SPAN_SHARE = 0.1


class CacheHitProbe(NamedTuple):
    """Tests whether a span of a prompt is still cached, `age` written tokens after its last use."""

    age: float
    hit_share: float  # The span is a hit if the worker reports at least this share of the prompt as cached.


def make_probe(index: PrefixIndex, key: RoutingKey, blocks: list[int]) -> CacheHitProbe | None:
    """Probes the oldest span of the prompt that the worker has seen.

    Spans that the index takes for evicted count too, so that an estimate that is too low gets corrected.
    """
    depth = index.depth(blocks, -inf)
    entry = index.get(blocks[depth - 1]) if depth else None
    if entry is None or entry is ANNOUNCED:
        return None
    start = tokens_in(key, index.depth(blocks[:depth], entry.tokens_written + 1))
    end = tokens_in(key, depth)
    if end - start < max(_MIN_SPAN_TOKENS, _MIN_SPAN_SHARE * key.num_tokens):
        return None
    return CacheHitProbe(index.tokens_written - entry.tokens_written, (start + end) / 2 / key.num_tokens)


class CacheCapacityEstimator(Struct):
    """Takes the capacity to be the age that separates hits from misses with the fewest errors."""

    capacity: float = inf  # in tokens
    oldest_hit: float = 0.0
    hits_less_misses: dict[int, float] = {}  # by bucket of age
    samples: int = 0

    def add(self, age: float, hit: bool) -> None:
        bucket = int(log2(max(age, 0) + 1) * _BUCKETS_PER_DOUBLING)
        self.hits_less_misses[bucket] = self.hits_less_misses.get(bucket, 0) + (1 if hit else -1)
        if hit:
            self.oldest_hit = max(self.oldest_hit, age)
        self.samples += 1
        if self.samples == _WINDOW:
            self.samples = _WINDOW // 2
            self.hits_less_misses = {bucket: count / 2 for bucket, count in self.hits_less_misses.items()}
        if hit != (age <= self.capacity):
            self.capacity = self._best_capacity()

    def capacity_or(self, typical: float) -> float:
        """Until this worker has shown its own limit, it is taken to have the pool's, or as much as it has shown."""
        return self.capacity if self.capacity < inf else max(typical, self.oldest_hit)

    def _best_capacity(self) -> float:
        capacity = inf
        misses = 0.0
        most_misses = 1.0  # One miss is no evidence: two equal prompts that arrive together both miss.
        for bucket in sorted(self.hits_less_misses, reverse=True):
            misses -= self.hits_less_misses[bucket]
            if misses > most_misses:
                most_misses = misses
                capacity = 2 ** (bucket / _BUCKETS_PER_DOUBLING) - 1.5  # just below the bucket's lowest age
        return capacity
