"""The request metrics' places in shared memory."""

from bisect import bisect_left, bisect_right
from math import inf

from frontends.api.usage import Counts
from ipc import metrics
from ipc.counters import Counters

_BUCKETS = metrics.REQUEST_SECONDS.buckets  # All the histograms have the same.
_SUM = metrics.REQUEST_SECONDS.width - 1


class Meters:
    """One model's series, found once, so that counting is an addition in shared memory."""

    def __init__(self, counters: Counters, model: str) -> None:
        self.gaps: list[float] = []  # seconds between events, which `flush` counts in bulk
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

    def observe(self, histogram: int, seconds: float) -> None:
        values = self._values
        values[histogram + bisect_left(_BUCKETS, seconds)] += 1
        values[histogram + _SUM] += seconds

    def flush(self) -> None:
        if self.gaps:
            gaps = sorted(self.gaps)
            self.gaps.clear()
            below = 0
            for place, bound in enumerate((*_BUCKETS, inf), self._inter_token):
                within = bisect_right(gaps, bound)
                self._values[place] += within - below
                below = within
            self._values[self._inter_token + _SUM] += sum(gaps)

    def count(self, route: str, status: int, seconds: float, counts: Counts) -> None:
        index = self._requests.get((route, status))
        if index is None:
            index = self._counters.index(metrics.REQUESTS, route, self._model, str(status))
            self._requests[route, status] = index
        values = self._values
        values[index] += 1
        if self._model:
            self.observe(self._duration, seconds)
            prompt, cached, completion = counts
            if prompt > 0:
                values[self._prompt] += prompt
            if cached > 0:
                values[self._cached] += cached
            if completion > 0:
                values[self._completion] += completion


class MetersByModel(dict[str, Meters]):
    """Keyed by served models only, and by "" for requests that never resolved to one."""

    def __init__(self, counters: Counters) -> None:
        self._counters = counters

    def __missing__(self, model: str) -> Meters:
        meters = self[model] = Meters(self._counters, model)
        return meters

    def flush(self) -> None:
        for meters in self.values():
            meters.flush()
