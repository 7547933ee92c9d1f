"""The coordinator's state, copied on the event loop for the thread that renders it."""

from dataclasses import dataclass
from typing import Any

from coordinator.core.coordinator import Coordinator
from ipc.admission.eligibility import workers_by_model
from ipc.child import FleetState, ProcessTable
from ipc.replicas import GroupStatus

_GROUP_KEYS = (
    *("name", "node", "role", "state", "replicas", "ready", "min_replicas", "max_replicas", "memory", "start_seconds"),
)


@dataclass(frozen=True)
class Snapshot:
    """The coordinator's state at one moment, safe to read from another thread."""

    state: FleetState
    process_table: ProcessTable
    workers: list[dict[str, Any]]
    models: list[str]
    model_states: list[dict[str, Any]]
    queued: int
    warnings: list[str]
    url: str
    policy: str
    cluster: dict[str, Any] | None

    @classmethod
    def of(cls, coordinator: Coordinator, cluster: dict[str, Any] | None) -> "Snapshot":
        return cls(
            coordinator.state,
            coordinator.process_table,
            coordinator.authority.worker_entries(),
            list(coordinator.topology.model_cards),
            _model_states(coordinator),
            coordinator.authority.queue_length(),
            coordinator.warnings(),
            coordinator.settings.public_url,
            coordinator.settings.policy,
            cluster,
        )


def _model_states(coordinator: Coordinator) -> list[dict[str, Any]]:
    topology = coordinator.topology
    workers = workers_by_model(topology.workers, topology.models)
    groups: dict[str, list[GroupStatus]] = {}
    for group in coordinator.groups:
        for name in (*group.models, *group.adapters):
            groups.setdefault(name, []).append(group)
    return [
        {
            "name": name,
            "state": status.state,
            "detail": status.detail,
            "healthy_workers": sum(worker.state == "healthy" for worker in workers[name]),
            "workers": len(workers[name]),
            "groups": [{key: getattr(group, key) for key in _GROUP_KEYS} for group in groups.get(name, ())],
        }
        for name, status in topology.models.items()
    ]
