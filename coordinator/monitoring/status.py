"""The `/status` document. A `Snapshot` is taken on the event loop; the rest runs off it."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from coordinator.core import Coordinator
from coordinator.monitoring.processes import Usage
from ipc import metrics
from ipc.child import FleetState, Roster
from ipc.counters import Series

Totals = Mapping[Series, Sequence[float]]

_COUNTS = {
    "requests": metrics.REQUESTS,
    "prompt_tokens": metrics.PROMPT_TOKENS,
    "cached_tokens": metrics.CACHED_TOKENS,
    "completion_tokens": metrics.COMPLETION_TOKENS,
    "retries": metrics.RETRIES,
    "resumptions": metrics.RESUMPTIONS,
}
_LATENCIES = {"first_token": metrics.FIRST_TOKEN_SECONDS, "inter_token": metrics.INTER_TOKEN_SECONDS}


@dataclass(frozen=True)
class Snapshot:
    state: FleetState
    roster: Roster
    workers: list[dict[str, Any]]
    models: list[str]
    queued: int
    warnings: list[str]
    url: str
    policy: str

    @classmethod
    def of(cls, coordinator: Coordinator) -> "Snapshot":
        return cls(
            coordinator.state,
            coordinator.roster,
            worker_entries(coordinator),
            list(coordinator.topology.model_cards),
            coordinator.router.queue_length,
            coordinator.warnings(),
            coordinator.settings.public_url,
            coordinator.settings.policy,
        )


def worker_entries(coordinator: Coordinator) -> list[dict[str, Any]]:
    """Names each field, so that a secret added to `WorkerSpec` cannot slip into a listing."""
    now, router = time.monotonic(), coordinator.router
    return [
        {
            "id": name,
            "role": member.worker.spec.role,
            "state": member.worker.state,
            **router.worker_stats(name, now),
            "in_flight": router.in_flight(name),
            "detail": member.detail,
            "kind": member.worker.spec.kind,
            "url": member.worker.spec.url or None,
            "dp_rank": member.worker.spec.dp_rank,
            "models": member.worker.models,
            "engine": member.worker.facts.name if member.engine else None,
            "version": member.worker.facts.version or None,
            "source": member.source,
            "incarnation": member.worker.incarnation,
        }
        for name, member in coordinator.registry.members.items()
    ]


def status_document(snapshot: Snapshot, totals: Totals, usages: Sequence[Usage | None]) -> dict[str, Any]:
    processes = []
    for process, usage in zip(snapshot.roster.processes, usages, strict=True):
        entry = msgspec.structs.asdict(process)
        del entry["lane"]
        lag = totals.get((metrics.LOOP_LAG.name, (process.role, str(process.slot))), [None])[0]
        measured = usage._asdict() if usage else dict.fromkeys(Usage._fields)
        processes.append(entry | measured | {"loop_lag_seconds": lag})
    return {
        "ready": snapshot.state.ready,
        "summary": snapshot.state.summary,
        "time": time.time(),
        "url": snapshot.url,
        "policy": snapshot.policy,
        "models": snapshot.models,
        "queued": snapshot.queued,
        "warnings": snapshot.warnings,
        "processes": processes,
        "workers": snapshot.workers,
        "recent_restarts": snapshot.roster.recent_restarts,
        "totals": _traffic(totals),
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
