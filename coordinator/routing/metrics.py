"""Routing's own metrics."""

from coordinator.routing.ledger import Reservation
from ipc import metrics
from ipc.counters import Counters
from ipc.link import Finish, Refusal


class RoutingMetrics:
    """Writes to the fleet's shared counters."""

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._indexes: dict[str, tuple[int, int]] = {}  # by model: where its two counters of cached tokens are

    def count_refusal(self, reason: Refusal) -> None:
        if reason != Refusal.NO_WORKER:
            self._counters.add(metrics.REJECTIONS, reason.name.lower())

    def count_cached_tokens(self, reservation: Reservation, finish: Finish) -> None:
        """Counts the predicted and the reported cache hits, both in the worker's tokens."""
        key_tokens = reservation.key.num_tokens
        if finish.prompt_tokens <= 0 or not key_tokens or not reservation.pool.learns:
            return
        counters = self._counters
        model = reservation.select.model
        if model not in self._indexes:
            self._indexes[model] = (
                counters.index(metrics.PREDICTED_CACHED_TOKENS, model),
                counters.index(metrics.REPORTED_CACHED_TOKENS, model),
            )
        predicted, reported = self._indexes[model]
        counters.values[predicted] += reservation.cached_tokens * finish.prompt_tokens // key_tokens
        counters.values[reported] += finish.cached_tokens
