"""The reconciler's state, as the coordinator and `fleetctl status` see it."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from fleet.supervisor.core.reconcile import Reconciler
from fleet.supervisor.core.slots import Phase, Process, Slot
from ipc.child import ProcessInfo, ProcessState, ProcessTable, ReloadResult, Restart, SupervisorInfo
from ipc.replicas import GroupStatus
from ipc.workers import WorkerSpec

_STATES: dict[Phase, ProcessState] = {
    Phase.STARTING: "starting",
    Phase.READY: "ready",
    Phase.DRAINING: "draining",
    Phase.FALLING_ASLEEP: "draining",
    Phase.ASLEEP: "sleeping",
    Phase.STOPPING: "draining",
}
_ORDER = ("frontend", "coordinator", "proxy", "generator", "engine")


def build_process_table(
    core: Reconciler,
    restarts: Iterable[Restart],
    groups: tuple[GroupStatus, ...] = (),
    supervisor: SupervisorInfo | None = None,
    reloads: Iterable[ReloadResult] = (),
) -> ProcessTable:
    slots = sorted(core.slots.values(), key=lambda slot: (_ORDER.index(slot.spec.role), slot.spec.slot))
    workers = []
    states = {}
    for slot in slots:
        process = next((each for each in slot.processes if each.phase is not Phase.ASLEEP), None)
        if (process or slot.wanted) and (worker := (process or slot).spec.worker):
            workers.append(_with_adapters(replace(worker, spawn_serial=slot.spawn_serial), process))
            states[worker.id] = _state(slot, process)
    return ProcessTable(
        processes=tuple(info for slot in slots for info in _describe(slot)),
        workers=tuple(workers),
        worker_states=states,
        recent_restarts=tuple(restarts),
        stopping=core.stopping,
        groups=groups,
        supervisor=supervisor,
        recent_reloads=tuple(reloads),
    )


def _with_adapters(worker: WorkerSpec, process: Process | None) -> WorkerSpec:
    names = process.serving_adapters if process else []
    if not (names and worker.models):
        return worker
    return replace(worker, models=(*worker.models, *names), adapters=dict.fromkeys(names, worker.models[0]))


def _state(slot: Slot, process: Process | None) -> ProcessState:
    return _STATES[process.phase] if process else "backoff" if slot.failures else "starting"


def _describe(slot: Slot) -> Iterator[ProcessInfo]:
    # A slot that is waiting for its process gets a row too. The newest process comes first.
    vacant = slot.wanted and not any(process.active or slot.spec.role != "frontend" for process in slot.processes)
    for process in [*([None] if vacant else []), *reversed(slot.processes)]:
        yield ProcessInfo(
            role=slot.spec.role,
            slot=slot.spec.slot,
            name=slot.spec.name,
            pid=process.pid if process else None,
            state=_state(slot, process),
            restarts=slot.restarts,
            shard=process.shard if process else None,
            started_at=process.started_at if process else None,
            detail=(process.progress if process else "") or slot.last_cause,
            last_output=slot.last_output,
            version=process.version if process else None,
        )
