"""Each model's state, from its workers and from the groups of replicas that could run it. No I/O."""

from collections.abc import Collection, Iterable

from coordinator.workers.registry import WorkerRecord
from ipc.engines import profile_of
from ipc.replicas import GroupStatus
from ipc.workers import DECODE, MODEL_STATES, PREFILL, ModelStatus

_READY = ModelStatus(state="ready")
_RANKS = {state: rank for rank, state in enumerate(MODEL_STATES)}


def model_statuses(records: Collection[WorkerRecord], groups: Collection[GroupStatus]) -> dict[str, ModelStatus]:
    candidates: dict[str, list[ModelStatus]] = {}
    members = _by_group(records)
    coming_prefills = _coming_prefills(records, groups, members)
    for group in groups:
        if group.role != PREFILL:
            own = members.get(group.name, [])
            status = _status_from_group(group, own)
            for model in group.models or {model: None for record in own for model in record.worker.models}:
                candidates.setdefault(model, []).append(status)
            for name, adapter in group.adapters.items():
                candidates.setdefault(name, []).append(adapter if adapter.state != "ready" else status)
    for record in records:
        for model in record.worker.models:
            if _serves(record):
                needs_prefill = record.worker.spec.role == DECODE and not profile_of(record.worker).local_prefill
                candidates.setdefault(model, []).append(coming_prefills.get(model, _READY) if needs_prefill else _READY)
            elif model not in candidates:
                candidates[model] = [ModelStatus(state="unavailable", detail=record.detail)]
    return {model: _best(statuses) for model, statuses in candidates.items()}


def unlisted_status(records: Collection[WorkerRecord], groups: Collection[GroupStatus]) -> ModelStatus | None:
    """The state of engines that have not named their models yet, one of which may be any that a client asks for."""
    members = _by_group(records)
    statuses = [
        _status_from_group(group, own)
        for group in groups
        if not group.models and (own := members.get(group.name)) and not any(record.worker.models for record in own)
    ]
    known = [status for status in statuses if status.state in ("loading", "failed")]
    return _best(known) if known else None


def _coming_prefills(
    records: Collection[WorkerRecord], groups: Collection[GroupStatus], members: dict[str, list[WorkerRecord]]
) -> dict[str, ModelStatus]:
    """The models that have no healthy prefill worker, but will get one."""
    healthy = (record.worker for record in records if record.worker.state == "healthy")
    prefilled = {model for worker in healthy if worker.spec.role != DECODE for model in worker.models}
    coming: dict[str, ModelStatus] = {}
    for group in groups:
        if group.role == PREFILL and (status := _status_from_group(group, members.get(group.name, []))).is_coming:
            coming |= dict.fromkeys(set(group.models) - prefilled, status)
    return coming


def _serves(record: WorkerRecord) -> bool:
    return record.worker.state == "healthy" and record.worker.spec.role != PREFILL


def _by_group(records: Iterable[WorkerRecord]) -> dict[str, list[WorkerRecord]]:
    members: dict[str, list[WorkerRecord]] = {}
    for record in records:
        members.setdefault(record.worker.spec.group, []).append(record)
    return members


def _status_from_group(group: GroupStatus, own: list[WorkerRecord]) -> ModelStatus:
    """Never `ready`: only a healthy worker makes a model so."""
    on_demand = group.min_replicas == 0 < group.max_replicas
    if group.state != "ready":
        return ModelStatus(state=group.state, detail=group.detail, on_demand=on_demand)
    if any(record.worker.state == "starting" for record in own):  # Its first probe is under way.
        return ModelStatus(state="loading", on_demand=on_demand)
    return ModelStatus(state="unavailable", detail=next((record.detail for record in own if record.detail), ""))


def _best(statuses: list[ModelStatus]) -> ModelStatus:
    """A node of a later release may report a state that this one does not know."""
    return min(statuses, key=lambda status: _RANKS.get(status.state, len(_RANKS)))
