"""The less loaded of two workers picked at random."""

from collections.abc import Sequence
from random import Random

from coordinator.routing.ledger import Reservation, WorkerLoad


class PowerOfTwo:
    def __init__(self) -> None:
        self._random = Random(0)  # A fixed seed makes simulations repeat, and is safe with only one chooser.

    def choose(self, reservation: Reservation, workers: Sequence[WorkerLoad], now: float) -> WorkerLoad:
        if len(workers) == 1:
            return workers[0]
        first, second = self._random.sample(workers, 2)
        return second if second.in_flight < first.in_flight else first
