"""Workers as `/workers` and `/status` show them."""

from collections.abc import Iterable
from typing import Any

from coordinator.routing.router import Router
from coordinator.workers.registry import Member


def worker_entries(members: Iterable[Member], router: Router, now: float) -> list[dict[str, Any]]:
    """Names each field, so that a secret added to `WorkerSpec` cannot slip into a listing."""
    return [
        {
            "id": member.worker.spec.id,
            "role": member.worker.spec.role,
            "state": member.worker.state,
            **router.worker_stats(member.worker.spec.id, now),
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
        for member in members
    ]
