"""Each worker in turn."""

from collections.abc import Sequence
from operator import attrgetter

from coordinator.routing.ledger import Reservation, WorkerLoad

_last_turn = attrgetter("last_turn")


class RoundRobin:
    def choose(self, reservation: Reservation, workers: Sequence[WorkerLoad], now: float) -> WorkerLoad:
        # Take the least recently chosen. A counter would turn uneven as retries, limits and failures change the list.
        return min(workers, key=_last_turn)
