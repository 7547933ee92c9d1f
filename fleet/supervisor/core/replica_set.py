"""One group's replicas: how many it should have, how readily it gives them up, and the state that follows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import inf

from msgspec.structs import replace

from fleet.scaling.autoscaler import Autoscaler, least_valuable
from fleet.scaling.sharing import own_count
from fleet.supervisor.core.adapters import Adapters
from fleet.supervisor.core.backoff import Backoff
from fleet.supervisor.core.slots import Phase, Process, Slot
from fleet.supervisor.core.specs import Group
from ipc.replicas import GroupStatus, PoolLoad
from ipc.workers import ModelStatus

# A busy model keeps its place for this many of its own start times, so that most of the time goes to serving.
_STARTS_PER_TURN = 3
_TURN_SECONDS = (3.0, 120.0)
# A shorter pause, as a share of the start time, is only the gap between one client's requests.
_PAUSE_PER_START = 0.25
_PAUSE_SECONDS = (0.5, 5.0)
# Another model's second replica displaces a model only after a pause this long.
_LONG_PAUSE_PER_START = 5
_LONG_PAUSE_SECONDS = (30.0, 600.0)
_NO_LOAD = PoolLoad(model="")


@dataclass(eq=False)
class ReplicaSet:
    """What the supervisor remembers of a group from one plan to the next."""

    group: Group
    status: GroupStatus
    placed: list[str] = field(default_factory=list)  # the replicas that should run
    scaled_to: int | None = None  # by `fleetctl scale`
    is_unloaded: bool = False  # by `fleetctl models unload`, until the next request
    is_load_asked: bool = False  # by `fleetctl models load`, until a replica is placed
    is_awaited: bool = False
    lacking_since: float | None = None  # It has had fewer replicas than it wants since then.
    is_blocked: bool = False
    replaced: str | None = None  # the replica that serves on while its successor starts beside it
    used_at: float = -inf
    last_ready_at: float = -inf
    serving_since: float = inf  # when it was first ready after its load. A crash does not start a new turn.
    start_seconds: float | None = None  # of its latest start or waking
    backoff: Backoff = field(default_factory=Backoff)
    adapters: Adapters = field(default_factory=Adapters)
    load: PoolLoad = _NO_LOAD
    _autoscaler: Autoscaler = field(default_factory=Autoscaler)

    @property
    def least(self) -> int:
        return 0 if self.is_unloaded or self.group.problem else self.reserved

    @property
    def reserved(self) -> int:
        """The replicas that it must have room for. `models unload` lasts only until the next request."""
        return self.group.min_replicas if self.scaled_to is None else self.scaled_to

    @property
    def most(self) -> int:
        if self.group.problem:
            return 0
        return min(self.group.max_replicas, len(self.group.replicas)) if self.scaled_to is None else self.scaled_to

    @property
    def follows_load(self) -> bool:
        return self.scaled_to is None and self.group.min_replicas < self.group.max_replicas

    def wanted_count(self, peers: Sequence[GroupStatus], is_starting: bool, now: float) -> int:
        """`peers` are the other groups that run the same model in the same role."""
        if self.is_awaited or self.is_load_asked:
            self.is_unloaded = False
        if self.is_awaited or self.load.in_use or is_starting:
            self.used_at = now
        if self.is_unloaded or not self.follows_load:
            return self.least
        scaler = self._autoscaler
        scaler.update(self.load, now, self.start_seconds or 0, self.group.idle_timeout)
        rise_to = max(scaler.rise_to, self.is_awaited)
        fall_to = 0 if now - self.used_at >= self.group.idle_timeout else max(1, scaler.fall_to)
        own = replace(self.status, replicas=len(self.placed))  # A new plan may have changed it since the last status.
        count = own_count(own, peers, self.load.outside_servers, rise_to, fall_to)
        return min(max(count, self.least, self.is_load_asked), self.most)

    def by_worth(self, slots: Mapping[str, Slot]) -> list[str]:
        """The placed replicas, the first to leave first: those that are not ready, and then by their caches."""
        worth = self.load.cache_worth
        own_worth = {name: worth.get(f"node-{self.status.node}/{name}", worth.get(name, 0)) for name in self.placed}
        staying = [spec.name for spec in self.group.replicas if spec.name in own_worth]
        order = [name for name in reversed(staying) if not slots[name].ready_process]
        staying = [name for name in staying if name not in order]
        while staying:
            order.append(least_valuable(staying, own_worth))
            staying.remove(order[-1])
        return order

    def is_idle(self, now: float) -> bool:
        return now - self.used_at >= self._scaled(_PAUSE_PER_START, _PAUSE_SECONDS)

    def is_long_idle(self, now: float) -> bool:
        return now - self.used_at >= self._scaled(_LONG_PAUSE_PER_START, _LONG_PAUSE_SECONDS)

    def has_had_its_turn(self, now: float) -> bool:
        return now - self.serving_since >= self._scaled(_STARTS_PER_TURN, _TURN_SECONDS)

    def ready_processes(self, slots: Mapping[str, Slot]) -> list[Process]:
        names = [*self.placed, *filter(None, [self.replaced])]
        return [process for name in names if name in slots and (process := slots[name].ready_process)]

    def model_status(self, slots: Mapping[str, Slot], now: float) -> ModelStatus:
        placed = [slots[name] for name in self.placed]
        if self.group.problem:
            return ModelStatus(state="failed", detail=self.group.problem)
        if self.ready_processes(slots):
            return ModelStatus(state="ready")
        if placed and all(slot.boot_failure for slot in placed):
            return ModelStatus(state="failed", detail=placed[0].boot_summary)
        if placed and self.least and all(slot.has_crashed for slot in placed):
            return ModelStatus(state="unavailable", detail=f"{placed[0].spec.name} {placed[0].last_cause}")
        if placed:
            return ModelStatus(state="loading", detail=next((p.progress for s in placed for p in s.processes), ""))
        if not self.most:
            return ModelStatus(state="stopped", detail="its count of replicas is 0")
        if now < self.backoff.until:
            return ModelStatus(state="failed", detail=self.backoff.cause)
        if self.is_blocked:
            return ModelStatus(state="loading", detail="waiting for another model to make room")
        own = (slots[spec.name] for spec in self.group.replicas if spec.name in slots)
        is_asleep = any(process.phase is Phase.ASLEEP for slot in own for process in slot.processes)
        return ModelStatus(state="sleeping" if is_asleep else "unloaded", detail=self.backoff.cause)

    def update_status(self, slots: Mapping[str, Slot], has_room: bool, now: float) -> None:
        group = self.group
        status = self.model_status(slots, now)
        ready = self.ready_processes(slots)
        can_grow = self.follows_load and status.state != "failed" and now >= self.backoff.until
        self.status = GroupStatus(
            name=group.name,
            models=group.models,
            role=group.role,
            has_generators=group.has_generators,
            state=status.state,
            detail=status.detail,
            replicas=len(self.placed),
            ready=len(ready),
            min_replicas=self.least,
            max_replicas=self.most,
            follows_load=group.min_replicas < group.max_replicas,
            spare=self.most - len(self.placed) if can_grow else 0,
            has_room=has_room,
            memory=group.replicas[0].memory if group.replicas else 0,
            start_seconds=self.start_seconds and round(self.start_seconds, 2),
            adapters=self.adapters.statuses(group, status, ready, now),
            node=self.status.node,
        )

    def _scaled(self, factor: float, bounds: tuple[float, float]) -> float:
        return min(max(factor * (self.start_seconds or 0), bounds[0]), bounds[1])
