"""Rates and percentiles, from what the shared counters gained over a time. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from ipc import metrics
from ipc.causes import CLIENT_LEFT
from ipc.counters import Series

Totals = Mapping[Series, Sequence[float]]
# A model, a quantity, and a part of that quantity: a bucket's number, or a failure's status and cause.
Name = tuple[str, str, int | tuple[int, str] | None]
Counts = dict[Name, float]

_TOKENS = {metrics.PROMPT_TOKENS.name: "prompt_tokens", metrics.CACHED_TOKENS.name: "cached_tokens"}


class Interval(Struct, array_like=True):
    """What the counters gained up to a time. Counts of zero are left out."""

    until: float
    seconds: float
    gains: Counts


class Percentiles(Struct, frozen=True):
    p50: float | None = None
    p99: float | None = None


class Figures(Struct, kw_only=True):
    """The traffic of one model, or of all. None stands for what is unknown."""

    requests_per_second: float | None
    failures_per_second: float | None
    tokens_per_second: float | None
    requests: int
    failures: int
    first_token: Percentiles
    inter_token: Percentiles
    duration: Percentiles
    cached_share: float | None


def counts_of(totals: Totals) -> Counts:
    counts: Counts = {}
    # By model and status, the failures that are not among the inference requests, such as those with a wrong key.
    refusals: dict[tuple[str, str], float] = defaultdict(float)

    def add(name: Name, amount: float) -> None:
        if amount > 0:
            counts[name] = counts.get(name, 0) + amount

    for (metric, labels), values in totals.items():
        if metric == metrics.REQUESTS.name:
            add((labels[1], "requests", None), values[0])
            refusals[labels[1], labels[2]] -= values[0]
            if labels[2] == str(CLIENT_LEFT):
                add((labels[1], "hang_ups", None), values[0])
        elif metric == metrics.FAILURES.name:
            add((labels[0], "failures", (int(labels[2]), labels[1])), values[0])
            refusals[labels[0], labels[2]] += values[0]
        elif metric == metrics.USAGE.name:
            add((labels[1], "tokens", None), metrics.flowing_completion_tokens(values))
        elif metric == metrics.LATENCY.name:
            for bucket, count in enumerate(values[:-1]):
                add((labels[1], labels[0], bucket), count)
        elif metric in _TOKENS:
            add((labels[0], _TOKENS[metric], None), values[0])
    for (model, _), count in refusals.items():
        add((model, "requests", None), count)
    # An engine that never mentions its cache must not pass for one with no hits.
    for (metric, labels), values in totals.items():
        if metric in (metrics.CACHE_MISSES.name, metrics.CACHED_TOKENS.name) and values[0]:
            counts[labels[0], "reported_prompt_tokens", None] = counts.get((labels[0], "prompt_tokens", None), 0)
    return counts


def gains_since(highest: Counts, counts: Counts) -> Counts:
    """Also raises `highest`. A count of tokens may fall for a moment, and must not be gained twice."""
    gains = {name: count - highest.get(name, 0) for name, count in counts.items() if count > highest.get(name, 0)}
    highest.update({name: counts[name] for name in gains})
    return gains


class Window:
    """Several intervals added up, for each model and for all."""

    def __init__(self, intervals: Iterable[Interval]) -> None:
        self.seconds = 0.0
        sums: Counts = {}
        for interval in intervals:
            self.seconds += interval.seconds
            for name, amount in interval.gains.items():
                sums[name] = sums.get(name, 0) + amount
        self._parts: dict[tuple[str | None, str], Counter[object]] = defaultdict(Counter)
        for (model, quantity, part), amount in sums.items():
            for scope in model, None:
                self._parts[scope, quantity][part] += round(amount)

    def total(self, quantity: str, model: str | None = None) -> int:
        return sum(self._parts[model, quantity].values())

    def rate(self, quantity: str, model: str | None = None) -> float | None:
        return round(self.total(quantity, model) / self.seconds, 3) if self.seconds else None

    def models(self) -> list[str]:
        """Those that had any traffic."""
        return sorted({model for (model, _), parts in self._parts.items() if model and parts})

    def failures(self) -> dict[tuple[int, str], int]:
        """By status and cause."""
        parts = self._parts[None, "failures"]
        return {part: count for part, count in parts.items() if isinstance(part, tuple)}

    def percentiles(self, quantity: str, model: str | None = None) -> Percentiles:
        parts = self._parts[model, quantity]
        buckets = sorted((part, count) for part, count in parts.items() if isinstance(part, int))
        return Percentiles(_percentile(buckets, 50), _percentile(buckets, 99))

    def cached_share(self, model: str | None = None) -> float | None:
        prompt_tokens = self.total("reported_prompt_tokens", model)
        return round(min(1, self.total("cached_tokens", model) / prompt_tokens), 3) if prompt_tokens else None


def figures(rates: Window, rest: Window, model: str | None = None) -> Figures:
    """Rates are of one window, and counts and percentiles of another."""
    return Figures(
        requests_per_second=rates.rate("requests", model),
        failures_per_second=rates.rate("failures", model),
        tokens_per_second=rates.rate("tokens", model),
        requests=rest.total("requests", model),
        failures=rest.total("failures", model),
        first_token=rest.percentiles("first_token", model),
        inter_token=rest.percentiles("inter_token", model),
        duration=rest.percentiles("duration", model),
        cached_share=rest.cached_share(model),
    )


def _percentile(buckets: Sequence[tuple[int, int]], percent: int) -> float | None:
    """The middle of the bucket that holds the nearest rank."""
    rank = percent * sum(count for _, count in buckets) / 100
    for bucket, count in buckets:
        rank -= count
        if rank <= 0:
            return float(f"{metrics.LATENCY_FIRST_BOUND * metrics.LATENCY_GROWTH ** (bucket - 0.5):.4g}")
    return None
