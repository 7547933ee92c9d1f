"""The few workers of a large pool that are worth scoring, so that a selection's cost does not grow with it."""

from collections.abc import Sequence
from operator import attrgetter

from msgspec import Struct

from coordinator.routing.ledger import Reservation, WorkerLoad
from coordinator.routing.policies.recent_map import RecentMap

SMALL_POOL = 16  # Up to this many are all scored.
_FROM_ROTATION = 6
_FROM_IDLEST = 2
_HINT_BLOCKS_USED = 2
_HINTS = 2**15

_load = attrgetter("in_flight", "prefill_tokens")


class _Holders(Struct, gc=False):
    """The ids of the latest workers to get a prefix. Not a tuple, thousands of which would slow garbage collection."""

    first: str
    second: str = ""
    third: str = ""


class Shortlist:
    """Picks the next workers of a rotation, the idlest of the last shortlist, and the prompt's latest holders."""

    def __init__(self) -> None:
        self._holders: RecentMap[_Holders] = RecentMap(_HINTS)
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
        extra = list(self._idlest)
        hints_used = 0
        for block in _hint_blocks(reservation.blocks):
            if holders := self._holders.get(block):
                extra += filter(None, map(self._by_id.get, (holders.first, holders.second, holders.third)))
                hints_used += 1
                if hints_used == _HINT_BLOCKS_USED:
                    break
        for worker in extra:
            if worker not in picked and worker.in_flight < worker.limit and (workers is pool.open or worker in workers):
                picked.append(worker)
        return picked

    def record_choice(self, reservation: Reservation, picked: Sequence[WorkerLoad], chosen: WorkerLoad) -> None:
        self._idlest = sorted(picked, key=_load)[:_FROM_IDLEST]
        alone = _Holders(chosen.id)
        for block in _hint_blocks(reservation.blocks):
            holders = self._holders.get(block)
            if holders is None:
                holders = alone
            elif chosen.id not in (holders.first, holders.second, holders.third):
                holders = _Holders(chosen.id, holders.first, holders.second)
            self._holders.set(block, holders)


def _hint_blocks(blocks: list[int]) -> list[int]:
    """The blocks whose holders are remembered, deepest first: the first, the second and every fourth."""
    return [*blocks[3::4][::-1], *blocks[:2][::-1]]
