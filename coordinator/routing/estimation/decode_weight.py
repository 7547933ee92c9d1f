"""Keeps the policy from buying first tokens with the pace of the others, or the reverse.

A score trades one against the other at a set rate, which on unequal workers can win much of one for a
little of the other. So both are compared with what `least_load` would give, and `factor`, which scales
the weight of decode, moves against whichever falls behind.
"""

from collections.abc import Sequence

from coordinator.routing.estimation.averages import Mean
from coordinator.routing.explain import noted
from coordinator.routing.index.prefix_index import tokens_in
from coordinator.routing.ledger import Reservation, WorkerLoad

_TOLERANCE = 0.02
_GAIN = 2
_MOST_STEP = 0.1
_MOST_FACTOR = 16.0


class DecodeWeightController:
    def __init__(self) -> None:
        self.factor = 1.0
        self._pace_lost = Mean(16)
        self._our_wait, self._its_wait = Mean(), Mean()

    def observe(self, request: Reservation, chosen: WorkerLoad) -> None:
        waits, fewest = {}, None
        for worker, depth, in_flight, pending, _ in noted(request):
            waits[worker] = (pending + request.key.num_tokens - tokens_in(request.key, depth)) * worker.prefill_cost
            if fewest is None or in_flight < fewest.in_flight:
                fewest = worker
        if fewest and not chosen.fed:
            self._our_wait.add(waits[chosen])
            self._its_wait.add(waits[fewest])

    def adjust(self, members: Sequence[WorkerLoad], slowdown: float) -> None:
        def pace(load: int) -> float:
            return load / (1 + slowdown * load)

        if not (total := sum(worker.in_flight for worker in members)):
            return
        each, extra = divmod(total, len(members))
        even = pace(each) + (pace(each + 1) - pace(each)) * extra / len(members)
        possible = sum(even / worker.decode_cost for worker in members)
        self._pace_lost.add(possible / sum(pace(worker.in_flight) / worker.decode_cost for worker in members) - 1)
        wait_lost = self._our_wait.value / self._its_wait.value - 1 if self._its_wait.value > 0 else 0.0
        if self.factor > 1 or self._pace_lost.value > _TOLERANCE:
            push, low, high = self._pace_lost.value - _TOLERANCE, min(1.0, self.factor), _MOST_FACTOR
        else:
            push, low, high = _TOLERANCE - wait_lost, 1 / _MOST_FACTOR, 1.0
        step = min(max(push * _GAIN, -_MOST_STEP), _MOST_STEP)
        self.factor = min(max(self.factor * (1 + step), low), high)
