"""What recent requests looked like, worked out on demand from the ledger's own entries."""

from collections.abc import Iterable, Iterator, Sequence
from math import inf
from typing import Any

from msgspec.structs import replace

from coordinator.routing.index.prefix_index import tokens_in
from coordinator.routing.ledger import Reservation, WorkerLoad
from coordinator.routing.policies.cache_aware.shortlist import SMALL_POOL

RECORDS = 2048


def take_notes(request: Reservation, workers: Sequence[WorkerLoad], chosen: WorkerLoad, now: float) -> None:
    """Notes the candidates for a policy that gives no scores."""
    shown = workers[:SMALL_POOL]
    notes: list[Any] = []
    request.notes = notes
    request.depth = chosen.match(request)
    for worker in shown if chosen in shown else (chosen, *shown):
        depth = request.depth if worker is chosen else worker.match(request)
        notes += (worker, depth, worker.in_flight, worker.pending_tokens(now), None)


def noted(request: Reservation) -> Iterator[tuple[WorkerLoad, int, int, float, float | None]]:
    """Each candidate with its matched landmarks, requests in flight, pending tokens and score."""
    notes = iter(request.notes or ())
    return zip(notes, notes, notes, notes, notes, strict=True)


def drop_hashes(request: Reservation) -> None:
    """Drops the parts of an ended request whose size is up to the client."""
    key = request.key
    block_tokens = key.block_tokens or key.num_tokens // max(1, len(key.block_hashes)) or 1
    request.key = replace(key, block_hashes=[], conversation_id=None, block_tokens=block_tokens)
    request.select = replace(request.select, key=request.key)
    request.blocks = []


def worker_stats(worker: WorkerLoad, now: float) -> dict[str, Any]:
    """Its load, and what has been learnt of it: None until then."""
    horizon = worker.cache.horizon
    return {
        "in_flight": worker.in_flight,
        "pending_tokens": round(worker.pending_tokens(now)),
        "prefill_tokens_per_second": round(worker.prefill_rate) or None,
        "cache_tokens": None if horizon == inf else max(0, round(horizon)),
        "index_entries": len(worker.cache),
    }


def explanation(req_id: int, recent: Iterable[Reservation], unix_offset: float) -> dict[str, Any] | None:
    requests = [request for request in recent if request.select.req_id == req_id]
    if not requests:
        return None
    selections = [_selection(request) for request in requests]
    return {"request_id": str(req_id), "selections": selections, "timeline": _timeline(requests, unix_offset)}


def timelines(recent: Iterable[Reservation], limit: int, unix_offset: float) -> list[dict[str, Any]]:
    by_id: dict[int, list[Reservation]] = {}
    for request in recent:
        by_id.setdefault(request.select.req_id, []).append(request)
    newest = list(by_id.values())[::-1][: max(0, limit)]
    return [_timeline(requests, unix_offset) for requests in newest]


def _outcome(request: Reservation) -> str:
    if request.refusal:
        return request.refusal.reason.name.lower()
    if request.finish:
        return request.finish.outcome.name.lower()
    return "running" if request.worker else "queued"


def _selection(request: Reservation) -> dict[str, Any]:
    tokens, finish = request.key.num_tokens, request.finish
    candidates = []
    for worker, depth, in_flight, pending, score in noted(request):
        cached = request.cached_tokens if depth == request.depth else tokens_in(request.key, depth)
        candidates.append(
            {
                "worker": worker.id,
                "cached_share": round(cached / tokens, 3) if tokens else 0.0,
                "in_flight": in_flight,
                "pending_tokens": round(pending),
                "score": None if score is None else round(score, 1),
                "chosen": worker is request.worker,
            }
        )
    candidates.sort(key=lambda candidate: (not candidate["chosen"], candidate["score"] or 0))
    reported = None
    if finish and finish.prompt_tokens > 0 and finish.cached_tokens >= 0:
        reported = round(finish.cached_tokens / finish.prompt_tokens, 3)
    return {
        "model": request.model,
        "role": request.role,
        "attempt": request.select.attempt,
        "policy": request.pool.policy_name if request.worker else None,
        "prompt_tokens": tokens,
        "worker": request.worker and request.worker.id,
        "reason": request.refusal.message if request.refusal else request.reason,
        "excluded": list(request.select.exclude),
        "outcome": _outcome(request),
        "reported_cached_share": reported,
        "candidates": candidates,
    }


def _timeline(requests: list[Reservation], unix_offset: float) -> dict[str, Any]:
    """The phases are those of the last attempt; the total runs from the first."""
    legs = {request.role == "context": request for request in requests}
    main = legs.get(False) or legs[True]
    context = legs.get(True) if main.role != "context" else None
    if context and (not context.worker or context.arrived_at < main.arrived_at):
        context = None  # The decode worker did its own prefill.
    prefiller = context or main
    prefilled_at = prefiller.first_token_at
    started_at, finish = requests[0].arrived_at, main.finish
    waits = (
        _between(request.arrived_at, request.selected_at if request.worker else request.finished_at)
        for request in requests
    )
    return {
        "request_id": str(main.select.req_id),
        "model": main.model,
        "started_at": round(started_at + unix_offset, 6),
        "outcome": _outcome(main),
        "workers": {leg.role: leg.worker.id for leg in (context, main) if leg and leg.worker},
        "queue": round(sum(wait or 0.0 for wait in waits), 6),
        "prefill": _between(prefiller.selected_at, prefilled_at),
        "transfer": _between(prefilled_at, main.first_token_at) if context else None,
        "decode": _between(main.first_token_at, main.finished_at),
        "total": _between(started_at, main.finished_at),
        "prompt_tokens": _known(finish.prompt_tokens) if finish else None,
        "cached_tokens": _known(finish.cached_tokens) if finish else None,
        "completion_tokens": _known(finish.completion_tokens) if finish else None,
    }


def _between(start: float | None, end: float | None) -> float | None:
    return None if start is None or end is None else round(max(0.0, end - start), 6)


def _known(count: int) -> int | None:
    return count if count >= 0 else None
