"""A sum over the last minute, in cells that other processes can read."""

from array import array
from collections.abc import Iterable
from math import ceil
from typing import Literal, TypeAlias

MINUTE = 60.0
# One bucket for each second. The cells hold each bucket's last time of use, and then each bucket's amount.
_BUCKETS = 64
WINDOW_CELLS = 2 * _BUCKETS

Quantity = Literal["requests", "tokens"]
Cells: TypeAlias = "memoryview[float]"
Use = tuple[float, float]  # a monotonic time, which is the same for all of a machine's processes, and an amount


def private_cells() -> Cells:
    return memoryview(array("d", [0.0] * WINDOW_CELLS)).cast("B").cast("d")


def recent_uses(cells: Cells, now: float) -> list[Use]:
    buckets = zip(cells[:_BUCKETS].tolist(), cells[_BUCKETS:].tolist(), strict=True)
    return [(at, amount) for at, amount in buckets if amount and at + MINUTE > now]


class Window:
    """Counts this process's uses, on top of those that `cells` already hold and those made elsewhere."""

    def __init__(self, cells: Cells) -> None:
        self._cells = cells
        self._times = cells[:_BUCKETS]
        self._amounts = cells[_BUCKETS:]
        self._elsewhere: list[Use] = []
        # The sum is at most this. Expired uses leave it only when a limit seems to be reached.
        self._bound = sum(self._amounts)

    def add(self, amount: int, now: float) -> None:
        bucket = int(now) % _BUCKETS
        if now - self._times[bucket] > MINUTE:
            self._bound -= self._amounts[bucket]
            self._amounts[bucket] = 0.0
        self._times[bucket] = now
        self._amounts[bucket] += amount
        self._bound += amount

    def give_back(self, amount: int, added_at: float) -> None:
        bucket = int(added_at) % _BUCKETS
        if self._times[bucket] - added_at < MINUTE:  # Else a later minute has taken the bucket over.
            returned = min(amount, self._amounts[bucket])
            self._amounts[bucket] -= returned
            self._bound -= returned

    def set_elsewhere(self, uses: Iterable[Use]) -> None:
        self._elsewhere = list(uses)
        self._bound = sum(self._amounts) + sum(amount for _, amount in self._elsewhere)

    def wait(self, amount: int, limit: int, now: float) -> int:
        """The seconds until `amount` more fits. More than the whole limit fits an empty window."""
        room = limit - min(amount, limit)
        if self._bound <= room:
            return 0
        self._expire(now)
        excess = self._bound - room
        if excess > 0:
            for at, used in sorted(recent_uses(self._cells, now) + self._elsewhere):
                excess -= used
                if excess <= 0:
                    return max(1, ceil(at + MINUTE - now))
        return 0

    def _expire(self, now: float) -> None:
        for bucket, at in enumerate(self._times):
            if at + MINUTE <= now:
                self._amounts[bucket] = 0.0
        self.set_elsewhere(use for use in self._elsewhere if use[0] + MINUTE > now)
