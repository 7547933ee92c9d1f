"""The worker with the fewest requests in flight; among equals, the one whose last turn is longest ago."""

from collections.abc import Sequence
from operator import attrgetter

from coordinator.routing.ledger import Candidate, Request

_load = attrgetter("in_flight", "last_turn")


class LeastLoad:
    def choose(self, request: Request, workers: Sequence[Candidate], now: float) -> Candidate:
        return min(workers, key=_load)
