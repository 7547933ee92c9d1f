"""The line that tells `fleetctl` and systemd what the supervisor is waiting for."""

from fleet.supervisor.core.reconcile import Reconciler


def describe_activity(core: Reconciler, planner_progress: str) -> str:
    """What a start, change, restart or stop is waiting for."""
    if core.stopping:
        return "stopping: waiting for running requests" if core.processes("frontend") else "stopping"
    slots = core.pending_slots
    notes = [f"{p.spec.name}: {p.progress}" for slot in slots for p in slot.processes if p.progress]
    names = sorted({"frontends" if slot.spec.role == "frontend" else slot.spec.name for slot in slots})
    return planner_progress or (notes[0] if notes else f"waiting for {', '.join(names)}" if names else "")
