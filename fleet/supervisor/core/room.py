"""Which replicas give way when another needs their memory or their devices."""

from collections.abc import Collection, Mapping

from fleet.supervisor.core.replica_set import ReplicaSet
from fleet.supervisor.core.slots import Slot

_IDLE, _EXTRA, _HAD_ITS_TURN, _PROTECTED = range(4)


def eviction_order(
    claimant: ReplicaSet, others: Collection[ReplicaSet], slots: Mapping[str, Slot], now: float
) -> tuple[list[str], list[str]]:
    """The replicas that may be evicted now, the first to go first, and those that may be once their turn is over.

    The models that have been idle longest go first, then busy models' extra replicas, then busy models that have had
    their turn. A claimant that can serve already takes room only from a model that has long been idle.
    """
    ranked: list[tuple[int, float, str]] = []
    for other in others:
        if other is claimant or set(other.group.models) & set(claimant.group.models):
            continue
        movable = other.by_worth(slots)[: max(0, len(other.placed) - other.least)]
        for index, name in enumerate(movable):
            is_last = index == len(other.placed) - 1
            if not is_essential(claimant):
                rank = _IDLE if other.is_long_idle(now) else _PROTECTED
            elif other.is_idle(now):
                rank = _IDLE
            elif not is_last:
                rank = _EXTRA
            else:
                rank = _HAD_ITS_TURN if other.has_had_its_turn(now) else _PROTECTED
            ranked.append((rank, other.used_at, name))
    ranked.sort(key=lambda entry: entry[:2])
    return (
        [name for rank, _, name in ranked if rank != _PROTECTED],
        [name for rank, _, name in ranked if rank == _PROTECTED],
    )


def is_essential(replicas: ReplicaSet) -> bool:
    """Whether the next replica is the model's first, or one of its minimum."""
    return len(replicas.placed) < max(1, replicas.least)


def compete(first: ReplicaSet, second: ReplicaSet, budget: int | None) -> bool:
    """Whether a replica of one could take room that the other needs."""
    if budget and all(each.group.replicas[0].memory for each in (first, second)):
        return True
    return not first.group.devices.isdisjoint(second.group.devices)
