"""The few workers of a large pool that are worth scoring, so that a selection's cost does not grow with it."""

from collections.abc import Sequence
from operator import attrgetter

from coordinator.routing.ledger import Reservation, WorkerLoad

SMALL_POOL = 16  # Up to this many are all scored.
_FROM_ROTATION = 6
_FROM_IDLEST = 2

_load = attrgetter("in_flight", "prefill_tokens")


class Shortlist:
    """Picks the next workers of a rotation, the idlest of the last shortlist, and the prompt's latest holders."""

    def __init__(self) -> None:
        self._idlest: list[WorkerLoad] = []
        self._by_id: dict[str, WorkerLoad] = {}
        self._members: list[WorkerLoad] = []
        self._cursor = 0

    def pick(self, reservation: Reservation, workers: Sequence[WorkerLoad]) -> list[WorkerLoad]:
        pool = reservation.pool
        if pool.members is not self._members:
            self._members = pool.members
            self._idlest = []
            self._by_id = {worker.id: worker for worker in pool.members}
        start = self._cursor % len(workers)
        self._cursor = start + _FROM_ROTATION
        picked = [*workers[start : self._cursor], *workers[: max(0, self._cursor - len(workers))]]
        holders = filter(None, map(self._by_id.get, pool.prefix_holders.find(reservation.blocks)))
        for worker in (*self._idlest, *holders):
            if worker not in picked and worker.in_flight < worker.limit and (workers is pool.open or worker in workers):
                picked.append(worker)
        return picked

    def record_choice(self, reservation: Reservation, picked: Sequence[WorkerLoad], chosen: WorkerLoad) -> None:
        self._idlest = sorted(picked, key=_load)[:_FROM_IDLEST]
        reservation.pool.prefix_holders.add(reservation.blocks, chosen.id)
