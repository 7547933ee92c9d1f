"""Paces a worker that joins a busy pool.

It is the idlest by far, so it would get every request until it had caught up, all of them uncached. Until
it has had as many as the others hold, it gets at most about twice its share.
"""

from collections.abc import Sequence
from statistics import fmean

from coordinator.routing.ledger import WorkerLoad


class SlowStart:
    def __init__(self) -> None:
        self.members: list[WorkerLoad] = []
        self.paced: dict[WorkerLoad, tuple[float, int]] = {}  # requests to go, and the turn of the next
        self._incarnations: dict[WorkerLoad, int] = {}
        self._turn = 0

    def set_members(self, members: list[WorkerLoad]) -> None:
        old = {worker for worker in members if self._incarnations.get(worker) == worker.incarnation}
        usual = fmean(worker.in_flight for worker in old) if old else 0
        self.paced = {worker: pace for worker, pace in self.paced.items() if worker in old}
        for worker in members:
            if worker not in old and usual > worker.in_flight + 1:
                self.paced[worker] = (usual - worker.in_flight, 0)
        self.members, self._incarnations = members, {worker: worker.incarnation for worker in members}

    def ready(self, workers: Sequence[WorkerLoad]) -> Sequence[WorkerLoad]:
        return [w for w in workers if w not in self.paced or self.paced[w][1] <= self._turn] or workers

    def chose(self, worker: WorkerLoad) -> None:
        left, _ = self.paced.pop(worker, (0, 0))
        if left > 1:
            self.paced[worker] = (left - 1, self._turn + max(2, (len(self.members) + 1) // 2))
        self._turn += 1
