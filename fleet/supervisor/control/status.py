"""What the supervisor tells `fleetctl` and systemd about the fleet."""

from collections.abc import Iterable
from typing import Any

import msgspec

from fleet.supervisor.core.process_table import build_process_table
from fleet.supervisor.core.reconcile import Reconciler
from fleet.supervisor.core.slots import Phase
from ipc.child import Restart, SupervisorInfo

_FEATURES = ("scales_models", "restarts_processes", "keeps_logs", "upgrades")  # for later releases' callers


def status_report(core: Reconciler, restarts: Iterable[Restart], supervisor: SupervisorInfo) -> dict[str, Any]:
    """The processes, in the shape of the coordinator's `/status`."""
    table = build_process_table(core, restarts)
    is_coordinated = any(p.phase is Phase.READY and not p.hang_detector.stopped for p in core.processes("coordinator"))
    return {
        "processes": msgspec.to_builtins(table.processes),
        "workers": [],
        "recent_restarts": msgspec.to_builtins(table.recent_restarts),
        "supervisor": {
            **msgspec.structs.asdict(supervisor),
            **dict.fromkeys(_FEATURES, True),
            "coordinator_ready": is_coordinated,
        },
    }


def describe_activity(core: Reconciler, planner_progress: str) -> str:
    """What a start, change, restart or stop is waiting for."""
    if core.stopping:
        return "stopping: waiting for running requests" if core.processes("frontend") else "stopping"
    slots = core.pending_slots
    notes = [f"{p.spec.name}: {p.progress}" for slot in slots for p in slot.processes if p.progress]
    names = sorted({"frontends" if slot.spec.role == "frontend" else slot.spec.name for slot in slots})
    return planner_progress or (notes[0] if notes else f"waiting for {', '.join(names)}" if names else "")
