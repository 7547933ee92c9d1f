"""The last minute of traffic in detail, and the last hour as points for charts. No I/O."""

from msgspec import Struct

from coordinator.monitoring.traffic import Counts, Figures, Interval, Window, figures, gains_since

RATE_SECONDS = 10
RECENT_SECONDS = 60
POINT_SECONDS = 5
KEPT_SECONDS = 3600
_JITTER_SECONDS = 0.5  # Samples come once a second, but never exactly.


class Point(Struct, array_like=True):
    """The first three are rates a second. The percentiles are of the requests since the point before."""

    time: float
    requests: float | None
    failures: float | None
    tokens: float | None
    in_flight: int
    queued: int
    first_token_p50: float | None
    first_token_p99: float | None
    inter_token_p50: float | None
    inter_token_p99: float | None
    duration_p50: float | None
    duration_p99: float | None
    cached_share: float | None


class Traffic(Struct, kw_only=True):
    """Rates are of the last `RATE_SECONDS`, and the rest of the last `RECENT_SECONDS`."""

    in_flight: int
    all: Figures
    models: dict[str, Figures]


class History(Struct):
    sampled_at: float | None = None
    highest: Counts = {}
    intervals: list[Interval] = []
    points: list[Point] = []
    in_flight: int = 0

    def sample(self, now: float, counts: Counts, in_flight: int, queued: int) -> bool:
        """Returns True if that added a point."""
        gains = gains_since(self.highest, counts)
        previous = self.sampled_at
        self.sampled_at = now
        self.in_flight = in_flight
        # At the first sample, after the clock was set back and after a long outage, the gains are of no known time.
        if previous is None or not 0 < now - previous <= RECENT_SECONDS:
            self.intervals = []
            self.points = [point for point in self.points if point.time < now]
            return False
        self.intervals = [*self._since(now - RECENT_SECONDS), Interval(now, now - previous, gains)]
        last_point = self.points[-1].time if self.points else 0.0
        if now - last_point < POINT_SECONDS - _JITTER_SECONDS:
            return False
        shown = figures(self.window(RATE_SECONDS), Window(self._since(last_point)))
        point = Point(
            round(now, 1),
            shown.requests_per_second,
            shown.failures_per_second,
            shown.tokens_per_second,
            in_flight,
            queued,
            shown.first_token.p50,
            shown.first_token.p99,
            shown.inter_token.p50,
            shown.inter_token.p99,
            shown.duration.p50,
            shown.duration.p99,
            shown.cached_share,
        )
        self.points = [*(each for each in self.points if each.time > now - KEPT_SECONDS), point]
        return True

    def window(self, seconds: float) -> Window:
        return Window(self._since((self.sampled_at or 0) - seconds))

    def traffic(self, recent: Window) -> Traffic:
        """`recent` is the window of `RECENT_SECONDS`. Only the models that had traffic in it are listed."""
        rates = self.window(RATE_SECONDS)
        by_model = {model: figures(rates, recent, model) for model in recent.models()}
        return Traffic(in_flight=self.in_flight, all=figures(rates, recent), models=by_model)

    def _since(self, start: float) -> list[Interval]:
        return [interval for interval in self.intervals if interval.until > start + _JITTER_SECONDS]
