"""The few workers of a large pool that are worth scoring, so that a selection's cost does not grow with it."""

from collections.abc import Sequence
from operator import attrgetter

from msgspec import Struct

from coordinator.routing.ledger import Reservation, WorkerLoad
from coordinator.routing.policies.recent_map import RecentMap

SMALL_POOL = 16  # Up to this many are all scored.
_SAMPLED = 6
_REMEMBERED = 2
_HINTS = 2**15

_load = attrgetter("in_flight", "booked")


class _Holders(Struct, gc=False):
    """Worker ids, the latest first. Tuples in their thousands would make garbage collections long."""

    first: str
    second: str = ""
    third: str = ""


class Shortlist:
    """The latest workers to get the prompt's prefixes, the next of a rotation, and the last list's idlest."""

    def __init__(self) -> None:
        self._holders: RecentMap[_Holders] = RecentMap(_HINTS)
        self._idlest: list[WorkerLoad] = []
        self._by_id: dict[str, WorkerLoad] = {}
        self._members: list[WorkerLoad] = []
        self._cursor = 0

    def pick(self, request: Reservation, workers: Sequence[WorkerLoad]) -> list[WorkerLoad]:
        pool = request.pool
        if pool.members is not self._members:
            self._members, self._idlest = pool.members, []
            self._by_id = {worker.id: worker for worker in pool.members}
        start = self._cursor % len(workers)
        self._cursor = start + _SAMPLED
        picked = [*workers[start : self._cursor], *workers[: max(0, self._cursor - len(workers))]]
        extra = list(self._idlest)
        stages = 0
        for block in _hint_blocks(request.blocks):
            if holders := self._holders.get(block):
                extra += filter(None, map(self._by_id.get, (holders.first, holders.second, holders.third)))
                if (stages := stages + 1) == 2:
                    break
        for worker in extra:
            if worker not in picked and worker.in_flight < worker.limit and (workers is pool.open or worker in workers):
                picked.append(worker)
        return picked

    def remember(self, request: Reservation, picked: Sequence[WorkerLoad], chosen: WorkerLoad) -> None:
        self._idlest = sorted(picked, key=_load)[:_REMEMBERED]
        alone = _Holders(chosen.id)
        for block in _hint_blocks(request.blocks):
            holders = self._holders.get(block)
            if holders is None:
                holders = alone
            elif chosen.id not in (holders.first, holders.second, holders.third):
                holders = _Holders(chosen.id, holders.first, holders.second)
            self._holders.set(block, holders)


def _hint_blocks(blocks: list[int]) -> list[int]:
    """The first, second, fourth, eighth, twelfth... of the blocks, deepest first."""
    return [*blocks[3::4][::-1], *blocks[:2][::-1]]
