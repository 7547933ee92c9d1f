"""Compares the processes that are wanted with those that exist. It does no I/O and reads no clock.

Start, crash, scale, reload and stop all go the same way: an event changes what is wanted or what exists, and
`step` returns the actions that close the gap, in the order that `rollout` allows.
"""

from collections.abc import Collection, Iterable, Sequence
from math import inf

from fleet.supervisor.core import sleep
from fleet.supervisor.core.hangs import HangDetector, ProcStat
from fleet.supervisor.core.liveness import hang_cause
from fleet.supervisor.core.rollout import WORKERS, assign_listeners, due_for_replacement, may_start, served_listeners
from fleet.supervisor.core.shards import free_shard
from fleet.supervisor.core.slots import (
    STABLE_SECONDS,
    Action,
    Exit,
    Kill,
    Phase,
    Process,
    ReconcilerState,
    Send,
    Slot,
    Spawn,
    Terminate,
)
from fleet.supervisor.core.specs import Plan, ProcessSpec
from ipc.child import Drain, EngineVerdict, ProcessRole, Reconfigure

_STOP_ORDER: tuple[tuple[ProcessRole, ...], ...] = (("frontend",), WORKERS, ("proxy", "coordinator"))
_RECONFIGURED = ("coordinator", "frontend")


class Reconciler:
    """Holds the slots. `set_plan`, `stop` and the `on_` methods take events, and `step` returns actions."""

    def __init__(self) -> None:
        self.slots: dict[str, Slot] = {}
        self.stopping = False
        # Why the latest change cannot succeed. While set, nothing new starts; `set_plan` and `stop` clear it.
        self.failure: str | None = None
        self._rollback_on_failure = False
        self._shares_workers = False
        self._listeners: Sequence[int] = ()
        self._drained: Collection[str] = ()
        self._verdicts: dict[int, EngineVerdict] = {}  # by spawn serial
        self._drain_timeout = 0.0
        self._hang_timeout = 0.0
        self._memory_budget: int | None = None
        self._stop_deadline = inf
        self._spawn_serial = 0
        self._actions: list[Action] = []

    def snapshot(self) -> ReconcilerState:
        return ReconcilerState(self.slots, self._spawn_serial, list(self._drained), self._verdicts)

    def restore(self, state: ReconcilerState) -> None:
        """Call `set_plan` next."""
        self.slots = state.slots
        self._spawn_serial = state.spawn_serial
        self._drained = state.drained
        self._verdicts = state.verdicts

    def set_plan(
        self, plan: Plan, listeners: Sequence[int], *, rollback_on_failure: bool = True, tolerated: Collection[str] = ()
    ) -> None:
        """A process that cannot boot sets `failure`. If `tolerated`, or with no rollback, it is retried instead."""
        self.failure = None
        self._rollback_on_failure = rollback_on_failure
        self._listeners = listeners
        self._drain_timeout = plan.drain_timeout
        self._hang_timeout = plan.hang_timeout
        self._shares_workers = plan.shares_workers
        self._memory_budget = plan.memory_budget
        before = {name: slot.spec.identity for name, slot in self.slots.items() if slot.wanted}
        for slot in self.slots.values():
            slot.wanted = False
        for spec in plan.processes:
            self._want(spec)
        assign_listeners(self.slots.values(), self._listeners)
        for name, slot in self.slots.items():
            if slot.wanted and before.get(name) != slot.spec.identity:
                slot.rollout_pending = not slot.up_to_date
                slot.is_tolerated = name in tolerated
                slot.failures = 0
                slot.not_before = 0
                slot.forget_failures()

    def add_replica(self, spec: ProcessSpec, *, is_rollout: bool = False) -> None:
        """Wants one more worker. Unless `is_rollout`, no change waits for it, or fails with it."""
        slot = self._want(spec)
        slot.rollout_pending = is_rollout
        slot.is_tolerated = False
        slot.forget_failures()

    def remove_replica(self, name: str, now: float, *, may_sleep: bool) -> None:
        """Drains a worker at once, for as long as its requests take, and then stops it or puts it to sleep."""
        slot = self.slots[name]
        slot.wanted = False
        slot.rollout_pending = False
        slot.is_scaled_down = True
        slot.may_sleep = may_sleep
        for process in slot.processes:
            if process.phase is Phase.READY:
                process.phase = Phase.DRAINING
            elif process.phase is Phase.STARTING:
                self._stop(process, 0, now)

    def _want(self, spec: ProcessSpec) -> Slot:
        slot = self.slots.setdefault(spec.name, Slot(spec))
        slot.spec = spec
        slot.wanted = True
        slot.is_scaled_down = False
        return slot

    def stop(self, now: float, *, at_once: bool = False) -> None:
        if not self.stopping:
            self.stopping = True
            self.failure = None
            self._rollback_on_failure = False
            self._stop_deadline = now + self._drain_timeout
            for process in self.processes("frontend"):
                # Tell a frontend that is draining for a reload that no successor will come after all.
                if process.phase is Phase.STOPPING:
                    self._actions.append(Send(process, Drain(max(0, process.deadline - process.spec.stop_grace - now))))
        if at_once:
            for slot in self.slots.values():
                slot.wanted = False
            for process in self.processes():
                process.phase = Phase.STOPPING
                self._kill(process, "was told to stop at once")

    def on_heartbeat(self, process: Process, now: float) -> None:
        verdict = self._verdicts.get(process.spawn_serial)
        if verdict and verdict.state != "busy":
            return  # A hung engine's HTTP server may still pass its probes.
        process.hang_detector = HangDetector(now)
        process.has_heartbeat = True

    def on_progress(self, process: Process, text: str, now: float) -> None:
        process.progress = text
        if process.phase is Phase.STARTING:
            process.deadline = now + process.spec.start_timeout

    def on_ready(self, process: Process, now: float) -> None:
        if process.phase is Phase.STARTING and not process.killed:
            process.phase = Phase.READY
            process.ready_at = now
            process.deadline = inf
            process.progress = ""
            self.on_heartbeat(process, now)
            slot = self.slots[process.spec.name]
            slot.rollout_pending &= not slot.up_to_date
            slot.forget_failures()

    def on_sleep_answer(self, process: Process, error: str, now: float) -> None:
        """An engine that cannot sleep is stopped after all, and one that cannot wake is started anew."""
        if error and process.phase in (Phase.FALLING_ASLEEP, Phase.STARTING):
            self._stop(process, 0, now)
        elif process.phase is Phase.FALLING_ASLEEP:
            process.phase = Phase.ASLEEP
            process.deadline = inf
        else:
            self.on_ready(process, now)

    def on_cannot_boot(self, process: Process, cause: str) -> None:
        process.exit_reason = f"cannot start: {cause}"
        process.fatal = True

    def on_leaving(self, process: Process, now: float) -> bool:
        """Counts a drain that we did not ask for as a failure, so that the replacement starts before the exit."""
        if not process.active:
            return False
        slot = self.slots[process.spec.name]
        slot.last_cause = "was told to stop by a signal from outside"
        slot.last_output = ()
        slot.restarts += 1
        slot.has_crashed = True
        slot.back_off(now)
        process.phase = Phase.STOPPING
        process.deadline = now + self._drain_timeout + process.spec.stop_grace
        return True

    def on_drained(self, worker_ids: Collection[str]) -> None:
        self._drained = worker_ids

    def on_verdicts(self, verdicts: Iterable[EngineVerdict]) -> None:
        """Takes the coordinator's word on engines, and restarts a broken one at once."""
        self._verdicts = {verdict.spawn_serial: verdict for verdict in verdicts}
        for process in self.processes("engine"):
            verdict = self._verdicts.get(process.spawn_serial)
            if verdict and verdict.state == "broken" and process.phase is Phase.READY:
                self._kill(process, f"was broken: {verdict.cause}")

    def on_proc_stat(self, process: Process, stat: ProcStat, now: float) -> None:
        """Takes a sample of a process that has been silent for a while, and kills the process if it hangs."""
        verdict = self._verdicts.get(process.spawn_serial)
        if verdict and verdict.state == "busy":
            self.on_heartbeat(process, now)
        elif cause := hang_cause(process, stat, verdict, self._hang_timeout, now):
            self._kill(process, cause)

    def on_exit(self, process: Process, end: Exit, now: float) -> float | None:
        """Returns the wait before the slot's next start, or None if the exit was one that we asked for."""
        slot = self.slots[process.spec.name]
        current = slot.is_current(process)
        slot.processes.remove(process)
        if process.spec.role == "coordinator":
            self._drained = ()
            self._verdicts = {}
        if process.phase is Phase.STOPPING or slot.is_scaled_down:
            return None
        slot.last_cause = process.exit_reason or end.cause
        slot.last_output = end.output
        slot.restarts += 1
        if not current:
            return 0
        delay = slot.back_off(now)
        if process.phase is Phase.STARTING:
            slot.record_failed_start(process, end)
        else:
            slot.has_crashed = True
        if slot.rollout_pending and slot.boot_failure:
            if self._rollback_on_failure and not slot.is_tolerated:
                self.failure = self.failure or slot.boot_failure
            else:
                slot.rollout_pending = False
        return delay

    def processes(self, *roles: ProcessRole) -> list[Process]:
        return [process for slot in self._slots(*roles) for process in slot.processes]

    @property
    def pending_slots(self) -> list[Slot]:
        """The slots that the latest change is waiting for. A change does not wait for old frontends to drain."""
        return [
            slot
            for slot in self.slots.values()
            if (slot.wanted and slot.rollout_pending)
            or (slot.is_removed and any(p.active or p.spec.role != "frontend" for p in slot.processes))
            or (slot.up_to_date and any(p.active and not slot.is_current(p) for p in slot.processes))
        ]

    @property
    def accepting(self) -> bool:
        """True when every listener has a frontend."""
        return bool(self._listeners) and set(self._listeners) <= served_listeners(self.processes("frontend"))

    @property
    def finished(self) -> bool:
        return self.stopping and not self.slots

    def step(self, now: float) -> list[Action]:
        self._enforce_deadlines(now)
        if self.stopping:
            self._stop_in_order(now)
        elif not self.failure:
            assign_listeners(self.slots.values(), self._listeners)
            self._adopt_specs()
            for process in due_for_replacement(self.slots.values(), self._memory_budget, now):
                self.retire(process, now)
        self._stop_drained(now)
        if not self.failure:
            self._spawn(now)
        self.slots = {name: slot for name, slot in self.slots.items() if slot.wanted or slot.processes}
        actions = self._actions
        self._actions = []
        return actions

    def _slots(self, *roles: ProcessRole) -> list[Slot]:
        return [slot for slot in self.slots.values() if not roles or slot.spec.role in roles]

    def _enforce_deadlines(self, now: float) -> None:
        for slot in self.slots.values():
            for process in slot.processes:
                if slot.is_current(process) and now - process.ready_at >= STABLE_SECONDS:
                    slot.failures = 0
                if now >= process.deadline and process.phase is Phase.STARTING:
                    process.fatal = True
                    cause = f" ({process.progress})" if process.progress else ""
                    self._kill(process, f"was not ready within {process.spec.start_timeout:g} s{cause}")
                elif now >= process.deadline and process.phase is Phase.STOPPING:
                    self._kill(process, "did not exit in time")
                elif now >= process.deadline and process.phase is Phase.FALLING_ASLEEP:
                    self._stop(process, 0, now)

    def _adopt_specs(self) -> None:
        """Gives a new spec to each running process that need not be replaced for it."""
        for slot in self.slots.values():
            for process in slot.processes:
                if process.spec is not slot.spec and slot.is_current(process):
                    if process.spec.role in _RECONFIGURED and process.spec.settings != slot.spec.settings:
                        self._actions.append(Send(process, Reconfigure(slot.spec.settings)))
                    process.spec = slot.spec

    def retire(self, process: Process, now: float) -> None:
        """Drains and stops a process. Its slot starts another, if it is wanted."""
        if process.spec.role in WORKERS and process.phase is Phase.READY:
            process.phase = Phase.DRAINING
            process.deadline = now + self._drain_timeout
        else:
            self._stop(process, self._drain_timeout if process.spec.role == "frontend" else 0, now)

    def _stop_drained(self, now: float) -> None:
        for slot in self._slots(*WORKERS):
            for process in slot.processes:
                worker = process.spec.worker
                is_drained = not worker or worker.id in self._drained or now >= process.deadline
                keeps = sleep.can_sleep(slot, process) and not self.stopping
                if process.phase is Phase.DRAINING and is_drained and keeps:
                    self._actions.append(sleep.put_to_sleep(process, now))
                elif (process.phase is Phase.DRAINING and is_drained) or (process.phase is Phase.ASLEEP and not keeps):
                    self._stop(process, min(self._drain_timeout, max(0, process.deadline - now)), now)

    def _stop_in_order(self, now: float) -> None:
        """Stops one group of roles at a time. Later groups are still restarted, as running requests need them."""
        for roles in _STOP_ORDER:
            for slot in self._slots(*roles):
                slot.wanted = False
            for process in self.processes(*roles):
                if self._shares_workers and process.spec.worker and process.phase in (Phase.READY, Phase.DRAINING):
                    process.phase = Phase.DRAINING
                    process.deadline = self._stop_deadline
                elif process.phase is not Phase.STOPPING:
                    self._stop(process, 0 if "coordinator" in roles else max(0, self._stop_deadline - now), now)
            if self.processes(*roles):
                return

    def _stop(self, process: Process, timeout: float, now: float) -> None:
        spec = process.spec
        starting = process.phase is Phase.STARTING
        process.phase = Phase.STOPPING
        process.deadline = now + spec.stop_grace + (0 if spec.command else timeout)
        if spec.command:
            self._actions.append(Terminate(process))
        elif starting and (spec.role != "frontend" or (self.stopping and not process.has_heartbeat)):
            # A starting process has no request to finish, and may not read its channel while it loads.
            self._kill(process, "")
        else:
            self._actions.append(Send(process, Drain(timeout, replaced=not self.stopping)))

    def _kill(self, process: Process, exit_reason: str) -> None:
        if not process.killed:
            process.killed = True
            process.exit_reason = process.exit_reason or exit_reason
            self._actions.append(Kill(process))

    def _spawn(self, now: float) -> None:
        due = [slot for slot in self.slots.values() if slot.wanted and now >= slot.not_before]
        # Fill empty slots before replacing live processes, in case the shards run out.
        for slot in sorted(due, key=lambda slot: any(process.active for process in slot.processes)):
            if not may_start(self.slots.values(), slot, self._memory_budget):
                continue
            if slot.processes and slot.processes[0].phase is Phase.ASLEEP:
                self._actions.append(sleep.wake(slot.processes[0], now))
                continue
            shard = free_shard(slot.spec, self.processes())
            if shard is None and slot.spec.command is None:
                continue
            self._spawn_serial = slot.spawn_serial = self._spawn_serial + 1
            process = Process(slot.spec, self._spawn_serial, shard, HangDetector(now), starting_since=now)
            process.deadline = now + slot.spec.start_timeout
            slot.processes.append(process)
            self._actions.append(Spawn(process))
