"""How many replicas a model's load needs.

A replica has two things to run out of: the time in which it computes prompts, and the requests that it can run at once
at close to full speed. For each, the mean use in replicas is A. The count is A plus its square root, the staffing rule
of queueing theory: the headroom that keeps waits short grows more slowly than the load.

The count rises to that only while requests are measured to wait. It falls only once less headroom than that has been
enough for a whole trailing window. The gap between the two keeps it from flapping.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import ceil, exp, inf, sqrt

from ipc.replicas import PoolLoad, Usage

# Means are taken over the time that a replica takes to start, since a shorter peak is over before one could help.
_SHORTEST_WINDOW = 2.0
_LONGEST_WINDOW = 120.0
# The headroom, in square roots of the load, that a rise aims for, and the least that a fall leaves.
_RISE_HEADROOM = 1.0
_FALL_HEADROOM = 0.5


@dataclass
class _Resource:
    """The recent use of one of the two."""

    usage: Usage = field(default_factory=Usage)
    _busy: float = 0.0
    _waiting: float = 0.0
    _servers: int = 0
    _saturated_for: float = 0.0  # with that many servers

    def advance(self, seconds: float, window: float, servers: int) -> None:
        """Takes `usage` to have held for that long."""
        weight = 1 - exp(-seconds / window)
        self._busy += weight * (self.usage.busy - self._busy)
        self._waiting += weight * (self.usage.waiting - self._waiting)
        is_saturated = 0 < servers * self.usage.slots <= self.usage.waiting
        self._saturated_for = self._saturated_for + seconds if is_saturated and servers == self._servers else 0.0
        self._servers = servers

    @property
    def has_waits(self) -> bool:
        """Whether, on average, a request waits at each busy server, and the backlog is not being worked off.

        A server that is mostly idle counts as a half.
        """
        return self._waiting >= max(self._busy, 0.5) and self.usage.waiting >= 0.9 * self._waiting

    def needed(self, headroom: float, window: float, servers: int) -> int:
        usage = self.usage
        staffed = ceil(self._busy + headroom * sqrt(self._busy / usage.slots))
        # Full replicas show only that the load is higher than they can take.
        if self._saturated_for >= window and self.has_waits:
            staffed = max(staffed, 2 * servers)
        # No more replicas help than it takes to give every present request its place.
        return min(staffed, ceil(usage.busy + usage.waiting / usage.slots))


@dataclass
class Autoscaler:
    """Follows one pool. The counts are of servers in the whole cluster, and know no minimum or maximum."""

    rise_to: int = 0  # Replicas should be started up to this count,
    fall_to: int = 0  # and stopped down to this one.
    _prefill: _Resource = field(default_factory=_Resource)
    _batch: _Resource = field(default_factory=_Resource)
    _servers: int = 0
    _updated_at: float = inf
    _peaks: list[tuple[int, float]] = field(default_factory=list)  # falling counts, each with when it was last needed

    def update(self, load: PoolLoad, now: float, start_seconds: float, idle_timeout: float) -> None:
        """`load` holds until the next call."""
        window = min(max(start_seconds, _SHORTEST_WINDOW), _LONGEST_WINDOW)
        resources = (self._prefill, self._batch)
        for resource in resources:
            resource.advance(max(0.0, now - self._updated_at), window, self._servers)
        self._updated_at = now
        self._servers = load.servers
        self._prefill.usage = load.prefill
        self._batch.usage = load.batch
        rises = (each.needed(_RISE_HEADROOM, window, load.servers) for each in resources if each.has_waits)
        self.rise_to = max(rises, default=0)
        needed = max(each.needed(_FALL_HEADROOM, window, load.servers) for each in resources)
        # A replica is kept for at least as long as it takes to start.
        self.fall_to = self._peak(max(needed, self.rise_to), now, max(idle_timeout, start_seconds))

    def _peak(self, needed: int, now: float, seconds: float) -> int:
        peaks = self._peaks
        while peaks and peaks[-1][0] <= needed:
            peaks.pop()
        peaks.append((needed, now))
        while now - peaks[0][1] > seconds:
            peaks.pop(0)
        return peaks[0][0]


def least_valuable(replicas: Iterable[str], cache_worth: Mapping[str, int]) -> str:
    """The replica whose cache has saved the least of late. Among equals, the last."""
    return min(reversed(list(replicas)), key=lambda name: cache_worth.get(name, 0))
