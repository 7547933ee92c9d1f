"""Learns how many requests a worker runs at once before they slow each other down."""

from dataclasses import dataclass
from math import inf, log2

# A worker is full once a token takes this many times as long as at its best.
_SLOWDOWN = 1.5
_KEPT = 0.98  # of a level's earlier requests, with each new one


@dataclass(slots=True)
class _Level:
    """Decayed sums over the requests that joined a similar number of others."""

    requests: float = 0.0
    concurrency: float = 0.0
    seconds: float = 0.0
    tokens: float = 0.0


class BatchCapacity:
    """It covers both an engine that batches and one that queues, since either takes longer for each token."""

    def __init__(self) -> None:
        self._levels: dict[int, _Level] = {}

    def add(self, concurrency: int, seconds: float, tokens: int) -> None:
        level = self._levels.setdefault(round(2 * log2(concurrency)), _Level())
        level.requests = level.requests * _KEPT + 1
        level.concurrency = level.concurrency * _KEPT + concurrency
        level.seconds = level.seconds * _KEPT + seconds
        level.tokens = level.tokens * _KEPT + tokens

    def estimate(self) -> float:
        """Infinite until the highest concurrency that has been seen is too slow."""
        points = sorted(
            (each.concurrency / each.requests, each.seconds / each.tokens) for each in self._levels.values()
        )
        limit = _SLOWDOWN * min((pace for _, pace in points), default=inf)
        last_fast = max((index for index, (_, pace) in enumerate(points) if pace <= limit), default=-1)
        if last_fast + 1 == len(points):
            return inf
        (low, low_pace), (high, high_pace) = points[last_fast : last_fast + 2]
        return max(1.0, low + (high - low) * (limit - low_pace) / (high_pace - low_pace))
