"""Workers as `/workers` and `/status` show them."""

from collections.abc import Iterable
from typing import Any

from coordinator.routing.router import Router
from coordinator.workers.registry import WorkerRecord


def worker_entries(records: Iterable[WorkerRecord], router: Router, now: float) -> list[dict[str, Any]]:
    """Names each field, so that a secret added to `WorkerSpec` cannot slip into a listing."""
    return [
        {
            "id": record.worker.spec.id,
            "role": record.worker.spec.role,
            "state": record.worker.state,
            **router.worker_stats(record.worker.spec.id, now),
            "detail": record.detail,
            "kind": record.worker.spec.kind,
            "url": record.worker.spec.url or None,
            "dp_rank": record.worker.spec.dp_rank,
            "models": record.worker.models,
            "engine": record.worker.facts.name if record.host else None,
            "version": record.worker.facts.version or None,
            "source": record.source,
            "incarnation": record.worker.incarnation,
        }
        for record in records
    ]
