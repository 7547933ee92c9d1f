"""Each worker in turn."""

from collections.abc import Sequence
from operator import attrgetter

from coordinator.routing.ledger import Reservation, WorkerLoad

_last_turn = attrgetter("last_turn")


class RoundRobin:
    def choose(self, request: Reservation, workers: Sequence[WorkerLoad], now: float) -> WorkerLoad:
        # Unlike a counter, this stays even while retries, limits and failures change the list.
        return min(workers, key=_last_turn)
