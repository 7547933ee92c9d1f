"""The `/status` document. It is made off the event loop."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec

from coordinator.monitoring.problems import Recent, find_problems
from coordinator.monitoring.processes import ResourceUsage
from coordinator.monitoring.snapshot import Snapshot
from coordinator.monitoring.traffic import Totals
from ipc import metrics
from ipc.causes import CAUSES, CLIENT_LEFT

_COUNTS = {
    "requests": metrics.REQUESTS,
    "prompt_tokens": metrics.PROMPT_TOKENS,
    "cached_tokens": metrics.CACHED_TOKENS,
    "completion_tokens": metrics.COMPLETION_TOKENS,
    "retries": metrics.RETRIES,
    "resumptions": metrics.RESUMPTIONS,
    "failures": metrics.FAILURES,
}
_LATENCIES = {"first_token": metrics.FIRST_TOKEN_SECONDS, "inter_token": metrics.INTER_TOKEN_SECONDS}


def status_document(
    snapshot: Snapshot, totals: Totals, usages: Sequence[ResourceUsage | None], recent: Recent
) -> dict[str, Any]:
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
        "problems": find_problems(snapshot, recent),
        "time": time.time(),
        "url": snapshot.url,
        "policy": snapshot.policy,
        "models": snapshot.models,
        "model_states": snapshot.model_states,
        "queued": snapshot.queued,
        "warnings": snapshot.warnings,
        "supervisor": snapshot.process_table.supervisor,
        "processes": processes,
        "workers": snapshot.workers,
        "recent_restarts": snapshot.process_table.recent_restarts,
        "traffic": recent.traffic,
        "failures": _failures(totals, recent),
        "totals": _totals(totals),
        **({} if snapshot.cluster is None else {"cluster": snapshot.cluster}),
    }


def _failures(totals: Totals, recent: Recent) -> list[dict[str, Any]]:
    """Each status and cause with its count, the most frequent first."""
    counts: Counter[tuple[int, str]] = Counter()
    for (name, labels), values in totals.items():
        if name == metrics.FAILURES.name:
            counts[int(labels[2]), labels[1]] += int(values[0])
    return [
        {
            "status": status,
            "cause": cause,
            "cause_text": CAUSES.get(cause, cause),
            "total": total,
            "last_minute": recent.failures.get((status, cause), 0),
        }
        for (status, cause), total in counts.most_common()
    ]


def _totals(totals: Totals) -> dict[str, Any]:
    """The main counters over all labels."""

    def summed(metric: metrics.Metric) -> list[float]:
        rows = [values for (name, _), values in totals.items() if name == metric.name]
        return [sum(column) for column in zip([0.0] * metric.width, *rows, strict=True)]

    ended = [(int(labels[2]), values[0]) for (name, labels), values in totals.items() if name == metrics.REQUESTS.name]
    traffic: dict[str, Any] = {key: int(summed(metric)[0]) for key, metric in _COUNTS.items()}
    traffic["errors"] = int(sum(count for status, count in ended if status >= 500))
    traffic["hang_ups"] = int(sum(count for status, count in ended if status == CLIENT_LEFT))
    for key, metric in _LATENCIES.items():
        traffic[key] = {"bounds": metric.buckets, "counts": [int(count) for count in summed(metric)[:-1]]}
    return traffic
