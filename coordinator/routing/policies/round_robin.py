"""Each worker in turn."""

from collections.abc import Sequence
from operator import attrgetter

from coordinator.routing.ledger import Candidate, Request

_last_turn = attrgetter("last_turn")


class RoundRobin:
    def choose(self, request: Request, workers: Sequence[Candidate], now: float) -> Candidate:
        # Unlike a counter, this stays even while retries, limits and failures change the list.
        return min(workers, key=_last_turn)
