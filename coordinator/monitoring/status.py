"""The `/status` document. A `Snapshot` is taken on the event loop; the rest runs off it."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from coordinator.core.coordinator import Coordinator
from coordinator.monitoring.processes import ResourceUsage
from ipc import metrics
from ipc.admission.eligibility import workers_by_model
from ipc.child import FleetState, ProcessTable
from ipc.counters import Series
from ipc.replicas import GroupStatus

Totals = Mapping[Series, Sequence[float]]

_COUNTS = {
    "requests": metrics.REQUESTS,
    "prompt_tokens": metrics.PROMPT_TOKENS,
    "cached_tokens": metrics.CACHED_TOKENS,
    "completion_tokens": metrics.COMPLETION_TOKENS,
    "retries": metrics.RETRIES,
    "resumptions": metrics.RESUMPTIONS,
}
_GROUP_KEYS = (
    *("name", "node", "role", "state", "replicas", "ready", "min_replicas", "max_replicas", "memory", "start_seconds"),
)
_LATENCIES = {"first_token": metrics.FIRST_TOKEN_SECONDS, "inter_token": metrics.INTER_TOKEN_SECONDS}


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
            "groups": [{key: getattr(group, key) for key in _GROUP_KEYS} for group in groups.get(name, ())],
        }
        for name, status in topology.models.items()
    ]


def status_document(snapshot: Snapshot, totals: Totals, usages: Sequence[ResourceUsage | None]) -> dict[str, Any]:
    processes = []
    for process, usage in zip(snapshot.process_table.processes, usages, strict=True):
        entry = msgspec.structs.asdict(process)
        del entry["shard"]
        lag = totals.get((metrics.LOOP_LAG.name, (process.role, str(process.slot))), [None])[0]
        measured = usage._asdict() if usage else dict.fromkeys(ResourceUsage._fields)
        processes.append(entry | measured | {"loop_lag_seconds": lag})
    return {
        "ready": snapshot.state.ready,
        "summary": snapshot.state.summary,
        "time": time.time(),
        "url": snapshot.url,
        "policy": snapshot.policy,
        "models": snapshot.models,
        "model_states": snapshot.model_states,
        "queued": snapshot.queued,
        "warnings": snapshot.warnings,
        "processes": processes,
        "workers": snapshot.workers,
        "recent_restarts": snapshot.process_table.recent_restarts,
        "totals": _traffic(totals),
        **({} if snapshot.cluster is None else {"cluster": snapshot.cluster}),
    }


def _traffic(totals: Totals) -> dict[str, Any]:
    """The main counters over all labels. Live views draw rates from the difference of two."""

    def summed(metric: metrics.Metric) -> list[float]:
        rows = [values for (name, _), values in totals.items() if name == metric.name]
        return [sum(column) for column in zip([0.0] * metric.width, *rows, strict=True)]

    failed = (v[0] for (name, labels), v in totals.items() if name == metrics.REQUESTS.name and labels[2] >= "5")
    traffic: dict[str, Any] = {key: int(summed(metric)[0]) for key, metric in _COUNTS.items()}
    traffic["errors"] = int(sum(failed) + summed(metrics.CUT_STREAMS)[0])
    for key, metric in _LATENCIES.items():
        traffic[key] = {"bounds": metric.buckets, "counts": [int(count) for count in summed(metric)[:-1]]}
    return traffic
