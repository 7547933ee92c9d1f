"""Keeps the default policy from losing to `least_load` in either first-token or inter-token time.

A score trades one of those times against the other at a set rate. On unequal workers that can give up a little
of one for much of the other. So both are compared with an estimate of what `least_load` would achieve, and
`factor`, which scales the weight of decode in a score, moves in favour of whichever time falls behind.
"""

from collections.abc import Sequence

from msgspec import Struct, field

from coordinator.routing.estimation.averages import Mean
from coordinator.routing.estimation.latency import MeasuredWorker

_TOLERANCE = 0.02
_GAIN = 2
_MAX_STEP = 0.1
_MAX_FACTOR = 16.0


class DecodeWeightController(Struct):
    """An integral controller of `factor`, for one pool."""

    factor: float = 1.0
    throughput_loss: Mean = field(default_factory=lambda: Mean(16))
    chosen_wait: Mean = field(default_factory=Mean)
    least_load_wait: Mean = field(default_factory=Mean)

    def observe(self, chosen_wait: float, least_load_wait: float) -> None:
        """Takes a request's expected wait for its first token on the chosen worker and on the least loaded one."""
        self.chosen_wait.add(chosen_wait)
        self.least_load_wait.add(least_load_wait)

    def adjust(self, workers: Sequence[MeasuredWorker], slowdown: float) -> None:
        def throughput(load: int) -> float:
            return load / (1 + slowdown * load)

        if not (total := sum(worker.in_flight for worker in workers)):
            return
        each, extra = divmod(total, len(workers))
        even = throughput(each) + (throughput(each + 1) - throughput(each)) * extra / len(workers)
        with_even_load = sum(even / worker.decode_cost for worker in workers)
        actual = sum(throughput(worker.in_flight) / worker.decode_cost for worker in workers)
        self.throughput_loss.add(with_even_load / actual - 1)
        if self.factor > 1 or self.throughput_loss.value > _TOLERANCE:
            self._move(self.throughput_loss.value - _TOLERANCE, min(1.0, self.factor), _MAX_FACTOR)
        else:
            baseline = self.least_load_wait.value
            wait_loss = self.chosen_wait.value / baseline - 1 if baseline > 0 else 0.0
            self._move(_TOLERANCE - wait_loss, 1 / _MAX_FACTOR, 1.0)

    def _move(self, error: float, low: float, high: float) -> None:
        step = min(max(error * _GAIN, -_MAX_STEP), _MAX_STEP)
        self.factor = min(max(self.factor * (1 + step), low), high)
