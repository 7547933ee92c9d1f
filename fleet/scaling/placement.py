"""Whether a replica fits beside those that run, and which of them must stop to make room."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple


class Needs(NamedTuple):
    """What a replica takes while it runs."""

    memory: int
    devices: frozenset[str]  # those that no other replica may use meanwhile


class Room(NamedTuple):
    """How to start a replica."""

    option: int
    evictions: list[str]


def fits(needs: Needs, running: Collection[Needs], budget: int | None) -> bool:
    if any(needs.devices & other.devices for other in running):
        return False
    return not (budget and needs.memory) or needs.memory + sum(other.memory for other in running) <= budget


def first_unplaceable(replicas: Sequence[Sequence[Needs]], budget: int | None) -> int | None:
    """Places replicas in order, each at the first of its options that fits. Returns the first that has none."""
    running: list[Needs] = []
    for index, options in enumerate(replicas):
        needs = next((needs for needs in options if fits(needs, running, budget)), None)
        if needs is None:
            return index
        running.append(needs)
    return None


def make_room(
    options: Sequence[Needs], running: Mapping[str, Needs], evictable: Sequence[str], budget: int | None
) -> Room | None:
    """`evictable` names replicas in `running`, the first to go first. None if no option fits even without them."""
    rooms = (
        Room(index, evictions)
        for index, needs in enumerate(options)
        if (evictions := _evictions(needs, running, evictable, budget)) is not None
    )
    return min(rooms, key=lambda room: sorted(map(evictable.index, room.evictions), reverse=True), default=None)


def _evictions(
    needs: Needs, running: Mapping[str, Needs], evictable: Sequence[str], budget: int | None
) -> list[str] | None:
    """Starts by evicting all, and then spares each that the new replica can do without, the last to go first."""
    staying = [taken for name, taken in running.items() if name not in evictable]
    if not fits(needs, staying, budget):
        return None
    evictions = []
    for name in reversed(evictable):
        if fits(needs, [*staying, running[name]], budget):
            staying.append(running[name])
        else:
            evictions.append(name)
    return evictions
