"""The request metrics' places in shared memory."""

from bisect import bisect_left, bisect_right
from math import inf

from frontends.api.usage import Counts
from ipc import metrics
from ipc.counters import Counters

_BUCKETS = metrics.REQUEST_SECONDS.buckets  # All the histograms have the same.
_SUM = metrics.REQUEST_SECONDS.width - 1
_FINE_BOUNDS = (*metrics.LATENCY.buckets, inf)
# Fine histograms are wide, so further models share the series of the model "". Their shard would fill up otherwise.
_MODELS_WITH_FINE_SERIES = 32


class Meters:
    """One model's series, found once, so that counting is an addition in shared memory."""

    def __init__(self, counters: Counters, model: str, has_fine_series: bool = True) -> None:
        # These seconds are only listed, and `flush` counts them in bulk.
        self.gaps: list[float] = []
        self.first_tokens: list[float] = []
        self._durations: list[float] = []
        self._fine_label = model if has_fine_series else ""
        self._values = counters.values
        self._counters = counters
        self._model = model
        self._requests: dict[tuple[str, int], int] = {}
        if model:
            self.queue = counters.index(metrics.QUEUE_SECONDS, model)
            self.first_token = counters.index(metrics.FIRST_TOKEN_SECONDS, model)
            self._inter_token = counters.index(metrics.INTER_TOKEN_SECONDS, model)
            self._duration = counters.index(metrics.REQUEST_SECONDS, model)
            self._prompt = counters.index(metrics.PROMPT_TOKENS, model)
            self._cached = counters.index(metrics.CACHED_TOKENS, model)
            self._completion = counters.index(metrics.COMPLETION_TOKENS, model)
            self._cache_misses = counters.index(metrics.CACHE_MISSES, model)

    def observe(self, histogram: int, seconds: float) -> None:
        values = self._values
        values[histogram + bisect_left(_BUCKETS, seconds)] += 1
        values[histogram + _SUM] += seconds

    def flush(self) -> None:
        if self.gaps:
            gaps = self.gaps
            gaps.sort()
            below = 0
            for place, bound in enumerate((*_BUCKETS, inf), self._inter_token):
                within = bisect_right(gaps, bound)
                self._values[place] += within - below
                below = within
            self._values[self._inter_token + _SUM] += sum(gaps)
            self._count_finely("inter_token", gaps)
        if self.first_tokens:
            self._count_finely("first_token", self.first_tokens)
        if self._durations:
            self._count_finely("duration", self._durations)

    def _count_finely(self, quantity: str, seconds: list[float]) -> None:
        """Empties the list. It visits only the buckets that get a count."""
        seconds.sort()
        index = self._counters.index(metrics.LATENCY, quantity, self._fine_label)
        counted = 0
        while index and counted < len(seconds):  # A full shard gives the index 0, where there is too little room.
            bucket = bisect_left(_FINE_BOUNDS, seconds[counted])
            within = bisect_right(seconds, _FINE_BOUNDS[bucket], counted)
            self._values[index + bucket] += within - counted
            counted = within
        seconds.clear()

    def count(self, route: str, status: int, seconds: float, counts: Counts) -> None:
        index = self._requests.get((route, status))
        if index is None:
            index = self._counters.index(metrics.REQUESTS, route, self._model, str(status))
            self._requests[route, status] = index
        values = self._values
        values[index] += 1
        if self._model:
            self.observe(self._duration, seconds)
            if status == 200:
                self._durations.append(seconds)
            prompt, cached, completion = counts
            if prompt > 0:
                values[self._prompt] += prompt
            if cached > 0:
                values[self._cached] += cached
            elif cached == 0:
                values[self._cache_misses] += 1
            if completion > 0:
                values[self._completion] += completion


class MetersByModel(dict[str, Meters]):
    """Keyed by served models only, and by "" for requests that never resolved to one."""

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._with_fine_series = {"", *(model for _, model in counters.labels_of(metrics.LATENCY))}

    def __missing__(self, model: str) -> Meters:
        if len(self._with_fine_series) <= _MODELS_WITH_FINE_SERIES:
            self._with_fine_series.add(model)
        meters = self[model] = Meters(self._counters, model, model in self._with_fine_series)
        return meters

    def flush(self) -> None:
        for meters in self.values():
            meters.flush()
