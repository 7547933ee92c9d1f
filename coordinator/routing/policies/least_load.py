"""The worker with the fewest requests in flight; among equals, the one whose last turn is longest ago."""

from collections.abc import Sequence
from operator import attrgetter

from coordinator.routing.ledger import Reservation, WorkerLoad

_load = attrgetter("in_flight", "last_turn")


class LeastLoad:
    def choose(self, reservation: Reservation, workers: Sequence[WorkerLoad], now: float) -> WorkerLoad:
        return min(workers, key=_load)
