"""`fleetctl models load`, `models unload` and `scale NAME=N`. Each changes a `ReplicaSet`, and awaits the result."""

from collections.abc import Callable

from fleet.scaling.placement import first_unplaceable
from fleet.schema.sizes import size_text
from fleet.schema.tree import nearest
from fleet.supervisor.core.backoff import Backoff
from fleet.supervisor.core.reconcile import Reconciler
from fleet.supervisor.core.replica_set import ReplicaSet
from fleet.supervisor.core.scaler import Scaler
from fleet.supervisor.rollout_queue import Reply

# Returns whether the command has had its effect. Raises `CommandError` if it will not.
Outcome = Callable[[], bool]


class CommandError(Exception):
    """The message is for the operator."""


class ModelCommands:
    """The commands that are waiting for their effect."""

    def __init__(self, scaler: Scaler, core: Reconciler) -> None:
        self._scaler = scaler
        self._core = core
        self._waiting: list[tuple[Outcome, Reply]] = []

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def run(self, command: Callable[[], Outcome], reply: Reply) -> None:
        try:
            self._waiting.append((command(), reply))
        except CommandError as error:
            reply(str(error))

    def answer_finished(self) -> None:
        """Call this after each step."""
        waiting = self._waiting
        self._waiting = []
        for outcome, reply in waiting:
            try:
                if self._core.stopping:
                    raise CommandError("the fleet is stopping")
                if outcome():
                    reply(None)
                else:
                    self._waiting.append((outcome, reply))
            except CommandError as error:
                reply(str(error))

    def load(self, name: str, now: float) -> Outcome:
        sets = self._find(name)
        for replicas in sets:
            if replicas.scaled_to == 0:
                replicas.scaled_to = None
            replicas.is_load_asked = True
            replicas.used_at = now
            replicas.backoff = Backoff()
            if name in replicas.group.adapters:
                replicas.adapters.forget_failures()
                replicas.adapters.used(name, now, replicas.group.idle_timeout)

        def is_loaded(replicas: ReplicaSet) -> bool:
            status = replicas.status.adapters.get(name) or replicas.status
            if status.state in ("failed", "stopped"):
                raise CommandError(f"{name} cannot be loaded: {status.detail}")
            if status.state in ("unloaded", "sleeping") or replicas not in self._scaler.sets.values():
                raise CommandError(f"{name} was unloaded or removed meanwhile")
            return status.state == "ready"

        return lambda: all(map(is_loaded, sets))

    def unload(self, name: str) -> Outcome:
        sets = self._find(name)
        slots = self._core.slots
        own = [slots[spec.name] for replicas in sets for spec in replicas.group.replicas if spec.name in slots]
        processes = [process for slot in own for process in slot.processes]
        if any(name in replicas.group.adapters for replicas in sets):
            for replicas in sets:
                replicas.adapters.release(name)
            return lambda: True  # The next step withdraws it, and the answer follows that step.
        if unnamed := [replicas.group.name for replicas in sets if not replicas.group.models]:
            advice = f"give it `models`, or stop it with `fleetctl scale {unnamed[0]}=0`"
            raise CommandError(f"no request could load {unnamed[0]} again; {advice}")
        for replicas in sets:
            replicas.is_unloaded = True
        for slot in own:
            slot.may_sleep = False
        # A model that is asked for again at once may never be unloaded.
        return lambda: set(self._core.processes()).isdisjoint(processes) or any(slot.up_to_date for slot in own)

    def scale(self, counts: dict[str, int | None]) -> Outcome:
        """A count of None gives the choice back to the settings. Nothing changes unless all the counts can be met."""
        chosen = {self._find_one(name): count for name, count in counts.items()}
        for replicas, count in chosen.items():
            group = replicas.group
            limit = min(len(group.replicas), group.max_replicas if group.min_replicas < group.max_replicas else 2**31)
            if (count or 0) > limit:
                advice = group.problem or "for more, change its count, ports or devices in the settings, and reload"
                raise CommandError(f"{group.name} has places for {limit} replicas; {advice}")
        self._check_room(chosen)
        for replicas, count in chosen.items():
            replicas.scaled_to = count
            replicas.is_unloaded = False
            replicas.backoff = Backoff()
        return lambda: all(map(self._has_scaled, chosen))

    def _check_room(self, chosen: dict[ReplicaSet, int | None]) -> None:
        budget = self._scaler.memory_budget
        unchanged = [each for each in self._scaler.sets.values() if each not in chosen for _ in range(each.reserved)]
        counts = {each: each.group.min_replicas if count is None else count for each, count in chosen.items()}
        wanted = unchanged + [each for each, count in counts.items() for _ in range(count)]
        # A place that is taken is no option for the same group's next replica, which matters only for its devices.
        options = [
            [spec.needs for spec in each.group.replicas[wanted[:i].count(each) :]] for i, each in enumerate(wanted)
        ]
        if (index := first_unplaceable(options, budget)) is not None:
            room = f"memory_budget, {size_text(budget)}, and the free devices" if budget else "the free devices"
            raise CommandError(f"that many replicas of {wanted[index].group.name} do not fit within {room}")

    def _has_scaled(self, replicas: ReplicaSet) -> bool:
        slots = self._core.slots
        if replicas not in self._scaler.sets.values():
            raise CommandError(f"{replicas.group.name} was removed meanwhile")
        if failure := next(filter(None, (slots[name].boot_failure for name in replicas.placed)), None):
            raise CommandError(failure)
        if replicas.status.state == "failed":
            raise CommandError(replicas.status.detail)
        own = (slots[spec.name] for spec in replicas.group.replicas if spec.name in slots)
        is_leaving = any(not slot.wanted and not slot.may_sleep for slot in own)
        return replicas.status.ready >= replicas.least and not is_leaving

    def _find_one(self, name: str) -> ReplicaSet:
        found = [self._scaler.sets[name]] if name in self._scaler.sets else self._find(name)
        if len(found) > 1:
            raise CommandError(
                f"several entries run {name}; scale one of {', '.join(each.group.name for each in found)}"
            )
        self._scaler.watch(found[0])
        return found[0]

    def _find(self, name: str) -> list[ReplicaSet]:
        """The sets that run a model or an adapter, or else the one with that name."""
        sets = self._scaler.sets.values()
        found = [each for each in sets if name in (*each.group.models, *each.group.adapters)]
        found = found or [each for each in sets if each.group.name == name]
        if not found:
            known = [text for each in sets for text in (*each.group.models, *each.group.adapters, each.group.name)]
            hint = f"did you mean {match}?" if (match := nearest(name, known)) else "`fleetctl models` lists them"
            raise CommandError(f"this node launches no model or entry called {name[:200]!r}; {hint}")
        for replicas in found:
            self._scaler.watch(replicas)
        return found
