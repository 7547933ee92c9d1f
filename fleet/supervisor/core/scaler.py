"""Decides which replicas run, between one plan and the next. It does no I/O and reads no clock.

A plan lists every place where a replica could run. The scaler tells the reconciler which of them are wanted now: each
group's minimum, and as many more as its load asks for and the memory and devices allow. Groups that lack room are
served in the order in which they asked, so that none starves.
"""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import inf

from msgspec.structs import replace

from fleet.scaling.placement import Needs, fits, make_room
from fleet.supervisor.core.backoff import Backoff
from fleet.supervisor.core.carry_over import place_under_new_plan
from fleet.supervisor.core.reconcile import Reconciler
from fleet.supervisor.core.replica_set import ReplicaSet
from fleet.supervisor.core.room import compete, eviction_order, is_essential
from fleet.supervisor.core.slots import CallEngine, Slot
from fleet.supervisor.core.specs import Plan, ProcessSpec
from ipc.replicas import Demand, GroupStatus, PoolLoad
from ipc.workers import PREFILL

# A sleeping engine keeps its weights in the host's memory, and a little of its device's.
_MAX_SLEEPING = 4

log = logging.getLogger(__name__)


@dataclass
class ScalerState:
    """What a scaler knows beyond its plan."""

    sets: dict[str, ReplicaSet]
    demand: Demand
    sleeping: list[str]


class Scaler:
    """Holds a `ReplicaSet` for each group. `set_plan` and the `on_` methods take events, and `step` acts on them."""

    def __init__(self, core: Reconciler) -> None:
        self.sets: dict[str, ReplicaSet] = {}
        self.statuses: tuple[GroupStatus, ...] = ()
        self.memory_budget: int | None = None
        self._core = core
        self._plan: Plan | None = None
        self._demand = Demand()
        # The sets that `step` looks at. The rest are unloaded and unasked for, and cost nothing.
        self._watched: dict[ReplicaSet, None] = {}
        self._sleeping: list[str] = []  # the longest first

    def snapshot(self) -> ScalerState:
        return ScalerState(self.sets, self._demand, self._sleeping)

    def restore(self, state: ScalerState) -> None:
        """Call `set_plan` next."""
        self.sets = state.sets
        self._demand = state.demand
        self._sleeping = state.sleeping

    def set_plan(self, plan: Plan, listeners: Sequence[int], now: float, *, rollback_on_failure: bool = True) -> None:
        is_start = self._plan is None
        self._plan = plan
        self.memory_budget = plan.memory_budget
        before = self.sets
        self.sets = {}
        for group in plan.groups:
            replicas = before.get(group.name) or ReplicaSet(group, GroupStatus(name=group.name, node=plan.node))
            self.sets[group.name] = replicas
            old = replicas.group
            has_new_counts = (old.min_replicas, old.max_replicas) != (group.min_replicas, group.max_replicas)
            if has_new_counts or (replicas.scaled_to or 0) > len(group.replicas):
                replicas.scaled_to = None
                replicas.is_unloaded = False
            if old != group:
                replicas.backoff = Backoff()
                replicas.adapters.forget_failures()
            replicas.group = group
        slots = self._core.slots
        was_placed = [name for each in self.sets.values() if each.follows_load for name in each.placed]
        place_under_new_plan(self.sets.values(), slots, plan.memory_budget)
        kept = {name for each in self.sets.values() for name in (*each.placed, each.replaced)}
        for name in was_placed:
            if name not in kept:  # It is evicted like any other, so its requests get all the time that they need.
                self._core.remove_replica(name, now, may_sleep=False)
        placed = [each.group.spec_of(name) for each in self.sets.values() for name in each.placed]
        # A model's failure stops no start, nor a change if it was failing before. A successor gets a second try.
        tolerated = {
            spec.name
            for spec in placed
            if is_start or self.sets[spec.group].status.state == "failed" or self._may_lack_room(self.sets[spec.group])
        }
        processes = (*(spec for spec in plan.processes if not spec.group), *placed)
        self._core.set_plan(
            replace(plan, processes=processes), listeners, rollback_on_failure=rollback_on_failure, tolerated=tolerated
        )
        digests = {spec.name: spec.digest for group in plan.groups for spec in group.replicas}
        for name, slot in slots.items():
            slot.may_sleep &= digests.get(name) == slot.spec.digest and not slot.is_removed
        self._watched = dict.fromkeys(self.sets.values())
        self.on_demand(self._demand)

    def on_demand(self, demand: Demand) -> None:
        self._demand = demand
        loads = {(load.model, load.is_prefill): load for load in demand.pools}
        awaited = set(demand.awaited)
        for replicas in self.sets.values():
            group = replicas.group
            model = group.models[0] if group.models else ""
            replicas.load = loads.get((model, group.role == PREFILL)) or PoolLoad(model=model)
            replicas.is_awaited = not awaited.isdisjoint((*group.models, *group.adapters))
            if group.role == PREFILL and (answers := loads.get((model, False))):
                replicas.is_awaited |= answers.in_use and not replicas.load.servers  # No request waits for a prefill.
            if replicas.is_awaited or replicas.load.in_use:
                self.watch(replicas)

    def on_adapter_answer(self, call: CallEngine, error: str, now: float) -> None:
        if replicas := self.sets.get(call.process.spec.group):
            replicas.adapters.on_answer(call, error, now)

    def watch(self, replicas: ReplicaSet) -> None:
        """Call this after changing a set from outside."""
        self._watched[replicas] = None

    def step(self, now: float) -> list[CallEngine]:
        """Call this before each step of the reconciler."""
        if self._plan is None or self._core.stopping or self._core.failure:
            return []
        running_before = self._running().keys()
        wanted = {}
        for replicas in self._watched:
            self._review(replicas, now)
            is_starting = bool(replicas.placed) and not replicas.ready_processes(self._core.slots)
            wanted[replicas] = replicas.wanted_count(self._peers(replicas), is_starting, now)
            if len(replicas.placed) > wanted[replicas]:
                for name in replicas.by_worth(self._core.slots)[: len(replicas.placed) - wanted[replicas]]:
                    self._remove(name, "it is not needed", now)
        self._grow(wanted, now)
        self._limit_sleeping()
        calls = [call for replicas in self._watched for call in self._step_adapters(replicas, now)]
        running = self._running()
        self._update_statuses(self._watched if running.keys() == running_before else self.sets.values(), running, now)
        self._watched = {each: None for each in self._watched if self._needs_watching(each, now)}
        return calls

    def fatal_failure(self) -> str | None:
        """Why the fleet cannot serve at all, if every model that it would serve has failed to start."""
        if self._plan is None or self._plan.has_outside_workers:
            return None
        sets = [replicas for replicas in self.sets.values() if replicas.group.max_replicas]
        serving = [replicas for replicas in sets if replicas.group.routed and replicas.group.role != PREFILL] or sets
        if not serving or any(replicas.status.state != "failed" for replicas in serving):
            return None
        slots = self._core.slots
        return "\n".join(slots[each.placed[0]].boot_failure if each.placed else each.status.detail for each in serving)

    def _may_lack_room(self, replicas: ReplicaSet) -> bool:
        """Whether a successor starts beside the old replica with no `memory` to show that both fit."""
        return replicas.replaced is not None and not (self.memory_budget and replicas.group.replicas[0].memory)

    def _review(self, replicas: ReplicaSet, now: float) -> None:
        """Takes note of the replicas that have started, and of those that could not."""
        slots = self._core.slots
        for name in list(replicas.placed):
            slot = slots[name]
            if process := slot.ready_process:
                if process.ready_at > replicas.last_ready_at:
                    replicas.last_ready_at = process.ready_at
                    replicas.start_seconds = process.ready_at - process.starting_since
                    replicas.serving_since = min(replicas.serving_since, now)
                    replicas.used_at = now
                    replicas.backoff = Backoff()
            elif slot.boot_failure and replicas.replaced:
                self._replace_in_place(replicas, slot, now)
            elif slot.boot_failure and len(replicas.placed) > replicas.least:
                replicas.backoff.failed(slot.boot_summary, now)
                self._remove(name, "", now)
        old = slots.get(replicas.replaced or "")
        if not (old and old.ready_process):
            replicas.replaced = None

    def _replace_in_place(self, replicas: ReplicaSet, successor: Slot, now: float) -> None:
        name = str(replicas.replaced)
        log.warning("%s; there may be no room for two, so %s is stopped for another try", successor.boot_summary, name)
        self._remove(successor.spec.name, "", now)
        self._core.add_replica(replicas.group.spec_of(name), is_rollout=True)
        replicas.placed.append(name)
        replicas.replaced = None

    def _peers(self, replicas: ReplicaSet) -> list[GroupStatus]:
        if not replicas.follows_load:
            return []
        own = replicas.group
        local = (other.status for other in self.sets.values() if other is not replicas)
        return [
            peer
            for peer in (*local, *self._demand.peers)
            if peer.models[:1] == own.models[:1] and (peer.role == PREFILL) == (own.role == PREFILL)
        ]

    def _grow(self, wanted: dict[ReplicaSet, int], now: float) -> None:
        claimants = []
        for replicas, count in wanted.items():
            replicas.is_blocked = False
            if len(replicas.placed) < count and now >= replicas.backoff.until:
                replicas.lacking_since = now if replicas.lacking_since is None else replicas.lacking_since
                claimants.append(replicas)
            else:
                replicas.lacking_since = None
        claimants.sort(key=lambda each: (not is_essential(each), each.lacking_since))
        for index, replicas in enumerate(claimants):
            budget = self.memory_budget
            if any(earlier.is_blocked and compete(earlier, replicas, budget) for earlier in claimants[:index]):
                replicas.is_blocked = is_essential(replicas)
                continue
            while len(replicas.placed) < wanted[replicas] and self._place_one(replicas, now):
                replicas.lacking_since = None
                replicas.is_load_asked = False
        for replicas in wanted:
            replicas.is_load_asked &= replicas.is_blocked

    def _place_one(self, replicas: ReplicaSet, now: float) -> bool:
        budget = self.memory_budget
        options = sorted(self._free_places(replicas), key=self._readiness_rank)
        needs = [spec.needs for spec in options]
        running = self._running()
        evictable, protected = eviction_order(replicas, self._watched, self._core.slots, now)
        room = make_room(needs, running, evictable, budget)
        if room is None:
            if is_essential(replicas):
                replicas.is_blocked = make_room(needs, running, evictable + protected, budget) is not None
                if not replicas.is_blocked:
                    replicas.backoff.failed("replicas that must stay have the memory or the devices that it needs", now)
            return False
        spec = options[room.option]
        for name in room.evictions:
            self._remove(name, f"{spec.name} needs the room", now)
        log.info("%s %s", "waking" if spec.name in self._sleeping else "starting", spec.name)
        self._core.add_replica(spec)
        if not replicas.placed:
            replicas.serving_since = inf
        replicas.placed.append(spec.name)
        replicas.used_at = now
        return True

    def _free_places(self, replicas: ReplicaSet) -> list[ProcessSpec]:
        return [spec for spec in replicas.group.replicas if spec.name not in (*replicas.placed, replicas.replaced)]

    def _readiness_rank(self, spec: ProcessSpec) -> int:
        """A sleeping replica is the quickest to serve, and one whose process has yet to exit the slowest."""
        return 0 if spec.name in self._sleeping else 2 if spec.name in self._core.slots else 1

    def _remove(self, name: str, reason: str, now: float) -> None:
        slot = self._core.slots[name]
        replicas = self.sets[slot.spec.group]
        replicas.placed.remove(name)
        command = slot.spec.command
        sleeps = bool(command and command.sleep_routes and slot.ready_process and replicas.follows_load)
        sleeps &= not replicas.is_unloaded
        if reason:
            log.info("%s %s: %s", "putting to sleep" if sleeps else "stopping", name, reason)
        self._core.remove_replica(name, now, may_sleep=sleeps)
        if sleeps:
            self._sleeping.append(name)

    def _limit_sleeping(self) -> None:
        assert self._plan
        slots = self._core.slots
        self._sleeping = [n for n in self._sleeping if n in slots and slots[n].may_sleep and not slots[n].wanted]
        while len(self._sleeping) > _MAX_SLEEPING or (
            sum(slots[name].spec.memory for name in self._sleeping) > self._plan.sleep_budget
        ):
            slots[self._sleeping.pop(0)].may_sleep = False

    def _step_adapters(self, replicas: ReplicaSet, now: float) -> Iterable[CallEngine]:
        group = replicas.group
        in_use = replicas.load.adapters_in_use
        for name in group.adapters.keys() & {*in_use, *self._demand.awaited}:
            replicas.adapters.used(name, now, group.idle_timeout)
        return replicas.adapters.step(group, replicas.ready_processes(self._core.slots), in_use, now)

    def _running(self) -> dict[str, Needs]:
        slots = self._core.slots
        return {name: slots[name].spec.needs for replicas in self._watched for name in replicas.placed}

    def _update_statuses(self, sets: Iterable[ReplicaSet], running: dict[str, Needs], now: float) -> None:
        has_changed = len(self.statuses) != len(self.sets)
        for replicas in sets:
            before = replicas.status
            places = self._free_places(replicas) if replicas.follows_load else []
            has_room = any(fits(spec.needs, running.values(), self.memory_budget) for spec in places)
            replicas.update_status(self._core.slots, has_room, now)
            has_changed |= replicas.status != before
        if has_changed:
            self.statuses = tuple(replicas.status for replicas in self.sets.values())

    def _needs_watching(self, replicas: ReplicaSet, now: float) -> bool:
        slots = self._core.slots
        has_process = any(spec.name in slots for spec in replicas.group.replicas)
        is_asked_for = replicas.is_awaited or replicas.load.in_use or replicas.lacking_since is not None
        return has_process or is_asked_for or replicas.status.state not in ("unloaded", "stopped")
