"""What the supervisor tells `fleetctl`, the coordinator, systemd and the terminal about the fleet."""

import logging
from dataclasses import dataclass, field
from math import inf
from typing import Any

import msgspec

from fleet.supervisor.core.process_table import build_process_table
from fleet.supervisor.core.reconcile import Reconciler
from fleet.supervisor.core.scaler import Scaler
from fleet.supervisor.core.slots import Phase, Process, Send
from fleet.supervisor.core.specs import Plan
from fleet.supervisor.rollout_queue import RolloutQueue
from fleet.supervisor.system.lifecycle import LifecycleLog
from fleet.supervisor.system.notify import Notifier
from fleet.supervisor.system.output import FleetLog
from fleet.supervisor.upgrade import Upgrader
from ipc.child import FleetState, ProcessTable, SupervisorInfo

_FEATURES = ("scales_models", "restarts_processes", "keeps_logs", "upgrades")  # for callers of a later release
# Once every child is up, the time that outside workers get to pass a probe before systemd is told that we have started.
_FIRST_PROBE_SECONDS = 5

log = logging.getLogger(__name__)


@dataclass
class Reporter:
    """Reads the other parts, and changes none."""

    core: Reconciler
    scaler: Scaler
    rollouts: RolloutQueue
    upgrader: Upgrader
    lifecycle: LifecycleLog
    output: FleetLog
    notifier: Notifier
    info: SupervisorInfo
    fleet: FleetState = field(default_factory=lambda: FleetState(ready=False))
    is_announced: bool = False  # The fleet has been ready.
    planner_progress: str = ""
    _children_up_at: float = inf
    _table_sent: tuple[Process, ProcessTable] | None = None

    @property
    def is_ready(self) -> bool:
        return self.fleet.ready and self.core.accepting and not self.core.stopping

    def on_fleet_state(self, state: FleetState) -> None:
        is_news = self.fleet.ready or state.summary != self.fleet.summary
        if is_news and not (state.ready or self.core.stopping):
            log.info("not ready: %s", state.summary)
        self.fleet = state

    def activity(self) -> str:
        """What a start, change, restart, upgrade or stop is waiting for."""
        if self.core.stopping:
            return "stopping: waiting for running requests" if self.core.processes("frontend") else "stopping"
        slots = self.core.pending_slots
        notes = [f"{p.spec.name}: {p.progress}" for slot in slots for p in slot.processes if p.progress]
        names = sorted({"frontends" if slot.spec.role == "frontend" else slot.spec.name for slot in slots})
        waiting = f"waiting for {', '.join(names)}" if names else self.upgrader.activity
        return self.planner_progress or (notes[0] if notes else waiting)

    def status(self, plan: Plan | None) -> dict[str, Any]:
        """In the shape of the coordinator's `/status`."""
        table = build_process_table(self.core, self.lifecycle.restarts)
        coordinators = self.core.processes("coordinator")
        return {
            "ready": self.is_ready,
            "summary": self.activity(),
            "url": plan.url if plan else "",
            "processes": msgspec.to_builtins(table.processes),
            "workers": [],
            "recent_restarts": msgspec.to_builtins(table.recent_restarts),
            "supervisor": {
                **msgspec.structs.asdict(self.info),
                **dict.fromkeys(_FEATURES, True),
                "coordinator_ready": any(p.phase is Phase.READY and not p.hang_detector.stopped for p in coordinators),
            },
        }

    def table_updates(self) -> list[Send]:
        """The process table, for a coordinator that does not have it as it is now."""
        sends = []
        for coordinator in self.core.processes("coordinator"):
            table = build_process_table(
                self.core, self.lifecycle.restarts, self.scaler.statuses, self.info, self.rollouts.recent_reloads
            )
            if (coordinator, table) != self._table_sent:
                self._table_sent = coordinator, table
                sends.append(Send(coordinator, table))
        return sends

    def announce_once_ready(self, plan: Plan, now: float) -> None:
        if not self.core.pending_slots:
            self._children_up_at = min(self._children_up_at, now)
        if self.is_ready and not self.is_announced:
            self.is_announced = True
            log.info("serving on %s", plan.url)
            self.output.announce(f"\nFleet is serving on {plan.url}. Try it:\n\n  {plan.example}\n\n")

    def notify_systemd(self, now: float) -> None:
        refused = f"; the last change was refused: {self.rollouts.last_error}" if self.rollouts.last_error else ""
        looping = [slot.spec.name for slot in self.core.slots.values() if slot.failures > 1]
        state = self.activity() or self.fleet.summary or ("serving" if self.is_ready else "starting")
        self.notifier.update(
            ready=self.is_ready or now - self._children_up_at >= _FIRST_PROBE_SECONDS,
            reloading=self.rollouts.busy or self.upgrader.busy,
            stopping=self.core.stopping,
            status=state + (f"; failing: {', '.join(looping)}" if looping else "") + refused,
        )
