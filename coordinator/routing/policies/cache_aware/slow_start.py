"""Paces a worker that joins a busy pool.

The new worker is the idlest by far, so it would get every request until it had caught up, all of them uncached.
Until it has had as many requests as the other workers hold, it gets at most about twice its share.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from coordinator.routing.ledger import WorkerLoad


class _Pace(NamedTuple):
    requests_left: float
    next_turn: int  # the first selection that may choose the worker again


class SlowStart:
    """Tracks the new workers of one pool."""

    def __init__(self) -> None:
        self.members: list[WorkerLoad] = []
        self.paced: dict[WorkerLoad, _Pace] = {}
        self._incarnations: dict[WorkerLoad, int] = {}
        self._turn = 0

    def set_members(self, members: list[WorkerLoad]) -> None:
        established = {worker for worker in members if self._incarnations.get(worker) == worker.incarnation}
        usual_load = fmean(worker.in_flight for worker in established) if established else 0
        self.paced = {worker: pace for worker, pace in self.paced.items() if worker in established}
        for worker in members:
            if worker not in established and usual_load > worker.in_flight + 1:
                self.paced[worker] = _Pace(usual_load - worker.in_flight, 0)
        self.members = members
        self._incarnations = {worker: worker.incarnation for worker in members}

    def ready(self, workers: Sequence[WorkerLoad]) -> Sequence[WorkerLoad]:
        """Leaves out the paced workers whose turn has not come, unless that would leave none."""
        paced = self.paced
        return [worker for worker in workers if worker not in paced or paced[worker].next_turn <= self._turn] or workers

    def record_choice(self, worker: WorkerLoad) -> None:
        pace = self.paced.pop(worker, None)
        if pace and pace.requests_left > 1:
            self.paced[worker] = _Pace(pace.requests_left - 1, self._turn + max(2, (len(self.members) + 1) // 2))
        self._turn += 1
