"""Routing's own metrics."""

from coordinator.routing.ledger import Reservation
from ipc import metrics
from ipc.counters import Counters
from ipc.link import Finish, Refusal


class RoutingMetrics:
    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._series: dict[str, tuple[int, int]] = {}

    def refused(self, reason: Refusal) -> None:
        if reason != Refusal.NO_WORKER:
            self._counters.add(metrics.REJECTIONS, reason.name.lower())

    def reported(self, request: Reservation, finish: Finish) -> None:
        """Counts the prediction beside the worker's report, and in the worker's tokens."""
        if finish.prompt_tokens <= 0 or not request.key.num_tokens or not request.pool.learns:
            return
        counters, model = self._counters, request.select.model
        if (series := self._series.get(model)) is None:
            predicted = counters.index(metrics.PREDICTED_CACHED_TOKENS, model)
            series = self._series[model] = predicted, counters.index(metrics.REPORTED_CACHED_TOKENS, model)
        counters.values[series[0]] += request.cached_tokens * finish.prompt_tokens // request.key.num_tokens
        counters.values[series[1]] += finish.cached_tokens
