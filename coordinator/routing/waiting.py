"""The admission queue: retries first, then by priority, then API keys in turn, then by arrival.

Turns are start-time fair queuing. Each waiter gets the round after its key's last one, and never one that
has passed, so a key with a thousand waiters delays another key's request by one turn. The queue is one
order, kept in a line per pool so that a full pool does not hold up the others.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator
from typing import NamedTuple

from coordinator.routing.ledger import Request, Session
from coordinator.routing.pools import Pool


class Waiter(NamedTuple):
    fresh: bool
    priority: int
    round: int
    serial: int  # unique, so that comparing ends here
    request: Request
    session: Session


class WaitingQueue:
    def __init__(self) -> None:
        self.waiters: dict[Request, Waiter] = {}  # by arrival
        self._lines: dict[Pool, list[Waiter]] = {}
        self._rounds: dict[int, int] = {}  # by priority: the round being served
        self._last_rounds: dict[int, dict[str, int]] = {}  # by priority and key: the last round handed out
        self._lengths: dict[int, int] = {}
        self._serial = 0

    def push(self, session: Session, request: Request) -> None:
        select, priority = request.select, request.select.priority
        last_rounds = self._last_rounds.setdefault(priority, {})
        turn = max(self._rounds.setdefault(priority, 0), last_rounds.get(select.tenant, -1) + 1)
        last_rounds[select.tenant] = turn
        self._lengths[priority] = self._lengths.get(priority, 0) + 1
        self._serial += 1
        waiter = self.waiters[request] = Waiter(not select.retry, priority, turn, self._serial, request, session)
        insort(self._lines.setdefault(request.pool, []), waiter)

    def remove(self, request: Request, served: bool = False) -> None:
        waiter = self.waiters.pop(request, None)
        if waiter is None:
            return
        line, priority = self._lines[request.pool], waiter.priority
        del line[bisect_left(line, waiter)]
        if not line:
            del self._lines[request.pool]
        self._lengths[priority] -= 1
        if not self._lengths[priority]:
            del self._lengths[priority], self._rounds[priority], self._last_rounds[priority]
        elif served:
            if waiter.fresh:
                self._rounds[priority] = max(self._rounds[priority], waiter.round)
        elif self._last_rounds[priority][request.tenant] == waiter.round:
            self._last_rounds[priority][request.tenant] -= 1  # A turn that was not used is not held against the key.

    def first(self, fleet_has_room: bool) -> Waiter | None:
        """The first waiter that some worker can take now."""
        return min(self._heads(fleet_has_room), default=None)

    def _heads(self, fleet_has_room: bool) -> Iterator[Waiter]:
        for pool, line in self._lines.items():
            if pool.open and (fleet_has_room or pool.role == "context"):
                for waiter in line:
                    if pool.open_but(waiter.request.select.exclude):
                        yield waiter
                        break

    def last(self) -> Waiter:
        return max(line[-1] for line in self._lines.values())
