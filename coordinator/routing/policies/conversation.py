"""Keeps a conversation on one worker until that is overloaded or gone. `cache_aware` places the rest."""

from collections.abc import Sequence

from msgspec import Struct

from coordinator.routing.index.recent_map import RecentMap
from coordinator.routing.ledger import Reservation, WorkerLoad
from coordinator.routing.policies.cache_aware.policy import CacheAware

_CONVERSATIONS = 2**15
# A worker is overloaded when it has more requests in flight than `_FACTOR` times the others' mean, plus `_SLACK`.
_FACTOR = 1.5
_SLACK = 8


class _Pin(Struct, gc=False):
    worker: str
    incarnation: int


class Conversation:
    def __init__(self) -> None:
        self._pins: RecentMap[_Pin] = RecentMap(_CONVERSATIONS)
        self._fallback = CacheAware()

    def choose(self, reservation: Reservation, workers: Sequence[WorkerLoad], now: float) -> WorkerLoad:
        if not reservation.key.conversation_id:
            return self._fallback.choose(reservation, workers, now)
        # Include the API key, because clients choose the ids and two of them may choose the same one.
        name = hash((reservation.select.tenant, reservation.key.conversation_id))
        pin = self._pins.get(name)
        chosen = next((w for w in workers if pin and w.id == pin.worker and w.incarnation == pin.incarnation), None)
        if not chosen:
            chosen = self._fallback.choose(reservation, workers, now)
        elif _overloaded(chosen, workers):
            chosen = self._fallback.choose(reservation, [worker for worker in workers if worker is not chosen], now)
            reservation.reason = "its conversation's worker was overloaded"
        else:
            reservation.reason = "its conversation is pinned there"
        self._pins.set(name, _Pin(chosen.id, chosen.incarnation))
        return chosen


def _overloaded(worker: WorkerLoad, workers: Sequence[WorkerLoad]) -> bool:
    if worker.in_flight <= _SLACK or len(workers) == 1:
        return False
    others = (sum(other.in_flight for other in workers) - worker.in_flight) / (len(workers) - 1)
    return worker.in_flight > _FACTOR * others + _SLACK
