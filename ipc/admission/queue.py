"""The admission queue: retries first, then API keys in turn, then each key's requests by priority and arrival.

Any client can set `priority`, so a negative one moves a request ahead of its own key's requests only. A positive
one also lets the other keys go first. Each pool has its own line, so that a full pool holds up no other.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple

from ipc.admission.eligibility import WorkerPool
from ipc.admission.ticket import Session, T
from ipc.engines import Capabilities
from ipc.workers import PREFILL


class Waiter(NamedTuple, Generic[T]):
    """A queued request. One API key's waiters sort in the order in which they are served."""

    first_attempt: bool
    priority: int
    serial: int  # unique, so that a comparison never reaches the ticket
    ticket: T
    session: Session[T]
    since: float


class _Rotation:
    """Gives the next turn to the API key that was served least recently."""

    def __init__(self) -> None:
        self._last_turns: dict[str, int] = {}
        self._turn = 0

    def first(self, waiters: list[Waiter[T]]) -> Waiter[T] | None:
        if len(waiters) > 1:
            return min(waiters, key=self._rank)
        return waiters[0] if waiters else None

    def served(self, tenant: str) -> None:
        self._turn += 1
        self._last_turns[tenant] = self._turn

    def _rank(self, waiter: Waiter[Any]) -> tuple[bool, int, int, int, int]:
        last_turn = self._last_turns.get(waiter.ticket.select.tenant, 0)
        return waiter.first_attempt, max(waiter.priority, 0), last_turn, waiter.priority, waiter.serial


@dataclass
class _Line(Generic[T]):
    """One pool's waiters, in a sorted list for each API key and set of needs."""

    groups: dict[tuple[str, Capabilities], list[Waiter[T]]] = field(default_factory=dict)
    # A key's turns in other pools do not count here, or its load on one model would starve it on another.
    rotation: _Rotation = field(default_factory=_Rotation)

    def first_placeable(self, pool: WorkerPool[Any]) -> Waiter[T] | None:
        """The first waiter that one of the pool's workers can take now."""
        heads = []
        for group in self.groups.values():
            for waiter in group:
                if pool.open_for(waiter.ticket.select):
                    heads.append(waiter)
                    break
                if not waiter.ticket.select.exclude:
                    break  # No open worker meets the group's needs.
        return self.rotation.first(heads)


class FairQueue(Generic[T]):
    """The requests that wait for a worker with room."""

    def __init__(self) -> None:
        self.waiters: dict[T, Waiter[T]] = {}  # by arrival
        self._lines: dict[WorkerPool[Any], _Line[T]] = {}
        self._rotation = _Rotation()  # decides between pools, which compete for the fleet's limit
        self._waiters_per_tenant: defaultdict[str, int] = defaultdict(int)
        self._serial = 0

    def push(self, session: Session[T], ticket: T, now: float) -> None:
        select = ticket.select
        self._serial += 1
        waiter = Waiter(not select.retry, select.priority, self._serial, ticket, session, now)
        self.waiters[ticket] = waiter
        self._waiters_per_tenant[select.tenant] += 1
        if ticket.pool not in self._lines:
            self._lines[ticket.pool] = _Line()
        insort(self._lines[ticket.pool].groups.setdefault((select.tenant, select.requires), []), waiter)

    def remove(self, ticket: T) -> None:
        waiter = self.waiters.pop(ticket)
        select = ticket.select
        self._waiters_per_tenant[select.tenant] -= 1
        groups = self._lines[ticket.pool].groups
        group = groups[select.tenant, select.requires]
        del group[bisect_left(group, waiter)]
        if not group:
            del groups[select.tenant, select.requires]
        if not groups:
            del self._lines[ticket.pool]

    def pop_placeable(self, fleet_has_room: bool) -> Waiter[T] | None:
        """Takes out the first waiter that a worker can take now, and counts that as its key's turn."""
        heads = []
        for pool, line in self._lines.items():
            if pool.open and (fleet_has_room or pool.role == PREFILL) and (head := line.first_placeable(pool)):
                heads.append(head)
        waiter = self._rotation.first(heads)
        if waiter:
            ticket = waiter.ticket
            if waiter.first_attempt:
                self._rotation.served(ticket.select.tenant)
                self._lines[ticket.pool].rotation.served(ticket.select.tenant)
            self.remove(ticket)
        return waiter

    def oldest(self) -> Waiter[T] | None:
        return next(iter(self.waiters.values()), None)

    def first_to_shed(self) -> Waiter[T]:
        """The last waiter of the API key that has the most. A retry is shed only if every waiter is a retry."""

        def rank(waiter: Waiter[T]) -> tuple[bool, int, Waiter[T]]:
            return waiter.first_attempt, self._waiters_per_tenant[waiter.ticket.select.tenant], waiter

        return max((group[-1] for line in self._lines.values() for group in line.groups.values()), key=rank)
