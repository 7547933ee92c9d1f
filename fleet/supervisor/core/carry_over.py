"""Chooses the replicas that run under a new plan, keeping those that run already."""

from collections.abc import Collection, Iterable, Mapping

from fleet.scaling.placement import Needs, fits
from fleet.supervisor.core.replica_set import ReplicaSet
from fleet.supervisor.core.slots import Slot
from fleet.supervisor.core.specs import ProcessSpec


def place_under_new_plan(sets: Collection[ReplicaSet], slots: Mapping[str, Slot], budget: int | None) -> None:
    """Sets each group's `placed`: first every minimum, then scaled counts, and then other running replicas that fit."""
    before = {replicas: replicas.placed for replicas in sets}
    taken: dict[str, Needs] = {}

    def fill(replicas: ReplicaSet, count: int, places: Iterable[ProcessSpec]) -> None:
        def preference(spec: ProcessSpec) -> tuple[bool, bool]:
            return not _runs_already(spec, slots), spec.name not in before[replicas]

        for spec in sorted(places, key=preference):
            if len(replicas.placed) < count and spec.name not in taken and fits(spec.needs, taken.values(), budget):
                replicas.placed.append(spec.name)
                taken[spec.name] = spec.needs

    for replicas in sets:
        replicas.placed = []
        replicas.replaced = None
        fill(replicas, min(replicas.least, replicas.group.min_replicas), replicas.group.replicas)
    for replicas in sets:
        fill(replicas, replicas.least, replicas.group.replicas)
        if len(replicas.placed) < replicas.least:
            replicas.scaled_to = None  # The settings' own minimums leave no room for that count.
    for replicas in sorted(sets, key=lambda each: each.used_at, reverse=True):
        kept = (spec for spec in replicas.group.replicas if spec.name in before[replicas] or _runs_already(spec, slots))
        fill(replicas, min(len(before[replicas]), replicas.most), kept)
    for replicas in sets:
        others = frozenset[str]().union(
            *(other.group.devices for other in sets if other is not replicas and other.follows_load)
        )
        _start_successor_first(replicas, slots, taken, others, budget)


def _runs_already(spec: ProcessSpec, slots: Mapping[str, Slot]) -> bool:
    process = slots[spec.name].ready_process if spec.name in slots else None
    return process is not None and process.spec.identity == spec.identity


def _start_successor_first(
    replicas: ReplicaSet, slots: Mapping[str, Slot], taken: dict[str, Needs], others: frozenset[str], budget: int | None
) -> None:
    """Moves a group's only replica to a spare place if it has changed, so that the old process serves meanwhile.

    The successor stays there, so the place must use none of the devices that `others` may need.
    """
    if len(replicas.placed) != 1 or not replicas.group.can_overlap:
        return
    (name,) = replicas.placed
    old = slots[name].ready_process if name in slots else None
    if old is None or _runs_already(replicas.group.spec_of(name), slots):
        return
    running = [*(needs for other, needs in taken.items() if other != name), old.spec.needs]
    for spec in replicas.group.replicas:
        is_free = spec.name not in slots and spec.resources.isdisjoint(old.spec.resources)
        if is_free and spec.devices.isdisjoint(others) and fits(spec.needs, running, budget):
            replicas.placed = [spec.name]
            replicas.replaced = name
            taken[name] = old.spec.needs
            taken[spec.name] = spec.needs
            return
