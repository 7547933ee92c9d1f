"""Reports on recent selections and on workers, worked out on demand from the ledger. No decision reads them."""

from collections.abc import Iterable, Iterator, Sequence
from math import inf
from typing import Any, NamedTuple

from coordinator.routing.index.sampling import tokens_in
from coordinator.routing.ledger import Reservation, WorkerLoad
from ipc.workers import PREFILL

RECORDS = 2048
# A decode leg that is cancelled within this long of a prefill leg's failure was cancelled because of that failure.
_SAME_EVENT_SECONDS = 0.25


class CandidateScore(NamedTuple):
    """One worker as it was at a selection. Reservations hold only the fields, which is cheaper to write."""

    worker: WorkerLoad
    match_blocks: int
    in_flight: int
    pending_tokens: float
    score: float | None


def record_candidates(reservation: Reservation, workers: Sequence[WorkerLoad], chosen: WorkerLoad, now: float) -> None:
    """Records the candidates of a policy that gives no scores."""
    fields: list[Any] = []
    for worker in workers if chosen in workers else (chosen, *workers):
        depth = reservation.match_blocks if worker is chosen else worker.match_blocks(reservation)
        fields += (worker, depth, worker.in_flight, worker.pending_tokens(now), None)
    reservation.candidate_scores = fields


def candidate_scores(reservation: Reservation) -> Iterator[CandidateScore]:
    fields = reservation.candidate_scores or []
    size = len(CandidateScore._fields)
    return (CandidateScore(*fields[start : start + size]) for start in range(0, len(fields), size))


def worker_stats(worker: WorkerLoad, now: float) -> dict[str, Any]:
    """The worker's load, and what has been learnt of it. A value that has not been learnt yet is None."""
    capacity = worker.index.estimated_capacity_tokens
    return {
        "in_flight": worker.in_flight,
        "pending_tokens": round(worker.pending_tokens(now)),
        "outside_requests": round(worker.outside.requests, 1),
        "prefill_tokens_per_second": round(worker.prefill_rate) or None,
        "cache_tokens": None if capacity == inf else max(0, round(capacity)),
        "index_entries": len(worker.index),
    }


def explanation(req_id: int, recent: Iterable[Reservation], unix_offset: float) -> dict[str, Any] | None:
    reservations = [reservation for reservation in recent if reservation.select.req_id == req_id]
    if not reservations:
        return None
    selections = [_selection(reservation) for reservation in reservations]
    return {"request_id": str(req_id), "selections": selections, "timeline": _timeline(reservations, unix_offset)}


def timelines(recent: Iterable[Reservation], limit: int, unix_offset: float) -> list[dict[str, Any]]:
    by_id: dict[int, list[Reservation]] = {}
    for reservation in recent:
        by_id.setdefault(reservation.select.req_id, []).append(reservation)
    newest = list(by_id.values())[::-1][: max(0, limit)]
    return [_timeline(reservations, unix_offset) for reservations in newest]


def _outcome(reservation: Reservation) -> str:
    if reservation.refusal:
        return reservation.refusal.reason.name.lower()
    if reservation.finish:
        return reservation.finish.outcome.name.lower()
    return "running" if reservation.worker else "queued"


def _request_outcome(main: Reservation, reservations: list[Reservation]) -> str:
    """The main leg's outcome, or that of the prefill if the main leg was only cancelled for lack of one."""
    outcome = _outcome(main)
    if outcome != "cancelled" or main.finished_at is None:
        return outcome
    for leg in reversed(reservations):
        if leg.select.role == PREFILL and leg.finished_at is not None:
            has_failed = _outcome(leg) not in ("ok", "cancelled")
            if has_failed and abs(main.finished_at - leg.finished_at) < _SAME_EVENT_SECONDS:
                outcome = _outcome(leg)
                if leg.worker:
                    break  # A worker's failure says more than the refusal of the retry that followed it.
    return outcome


def _selection(reservation: Reservation) -> dict[str, Any]:
    select = reservation.select
    finish = reservation.finish
    candidates = [_candidate(reservation, candidate) for candidate in candidate_scores(reservation)]
    candidates.sort(key=lambda candidate: (not candidate["chosen"], candidate["score"] or 0))
    reported = None
    if finish and finish.prompt_tokens > 0 and finish.cached_tokens >= 0:
        reported = round(finish.cached_tokens / finish.prompt_tokens, 3)
    return {
        "model": select.model,
        "role": select.role,
        "attempt": select.attempt,
        "policy": reservation.pool.policy_name if reservation.worker else None,
        "prompt_tokens": reservation.key.num_tokens,
        "worker": reservation.worker and reservation.worker.id,
        "reason": reservation.refusal.message if reservation.refusal else reservation.reason,
        "excluded": list(select.exclude),
        "outcome": _outcome(reservation),
        "reported_cached_share": reported,
        "candidates": candidates,
    }


def _candidate(reservation: Reservation, candidate: CandidateScore) -> dict[str, Any]:
    key = reservation.key
    cached = reservation.cached_tokens
    if candidate.match_blocks != reservation.match_blocks:
        cached = tokens_in(key, candidate.match_blocks)
    return {
        "worker": candidate.worker.id,
        "cached_share": round(cached / key.num_tokens, 3) if key.num_tokens else 0.0,
        "in_flight": candidate.in_flight,
        "pending_tokens": round(candidate.pending_tokens),
        "score": None if candidate.score is None else round(candidate.score, 1),
        "chosen": candidate.worker is reservation.worker,
    }


def _timeline(reservations: list[Reservation], unix_offset: float) -> dict[str, Any]:
    """One request's times. The phases are those of its last attempt; the total runs from its first."""
    latest_first = reservations[::-1]
    main = next((each for each in latest_first if each.select.role != PREFILL), latest_first[0])
    prefill = next((each for each in latest_first if each.select.role == PREFILL and each is not main), None)
    if prefill and (main.select.role == PREFILL or not prefill.worker or prefill.arrived_at < main.arrived_at):
        prefill = None  # The last attempt's worker did its own prefill.
    prefilled_at = (prefill or main).first_token_at
    started_at = reservations[0].arrived_at
    finish = main.finish
    waits = [_wait(each) for each in reservations]
    # Until the last attempt began, the request was with workers that failed, or waited for one to return.
    earlier = [each for each in reservations if each.arrived_at < main.arrived_at]
    retries = max(0.0, main.arrived_at - started_at - sum(map(_wait, earlier)))
    return {
        "request_id": str(main.select.req_id),
        "model": main.select.model,
        "started_at": round(started_at + unix_offset, 6),
        "outcome": _request_outcome(main, reservations),
        "workers": {leg.select.role: leg.worker.id for leg in (prefill, main) if leg and leg.worker},
        "retries": round(retries, 6) if earlier else None,
        "queue": round(sum(waits), 6),
        "prefill": _between((prefill or main).selected_at, prefilled_at),
        "transfer": _between(prefilled_at, main.first_token_at) if prefill else None,
        "decode": _between(main.first_token_at, main.finished_at),
        "total": _between(started_at, main.finished_at),
        "prompt_tokens": _known(finish.prompt_tokens) if finish else None,
        "cached_tokens": _known(finish.cached_tokens) if finish else None,
        "completion_tokens": _known(finish.completion_tokens) if finish else None,
    }


def _wait(reservation: Reservation) -> float:
    end = reservation.selected_at if reservation.worker else reservation.finished_at
    return _between(reservation.arrived_at, end) or 0.0


def _between(start: float | None, end: float | None) -> float | None:
    return None if start is None or end is None else round(max(0.0, end - start), 6)


def _known(count: int) -> int | None:
    return count if count >= 0 else None
