"""One request's story: its frontend's record, joined with the router's selections. No I/O."""

from collections.abc import Iterable
from typing import Any

from ipc.causes import CAUSES, CLIENT_LEFT
from ipc.request_log import MAX_CLIENT_ID_BYTES, RUNNING, RequestRecord

Json = dict[str, Any]

# Between the frontend's clock and the coordinator's, a shorter time than this is the link's own delay.
_NOTICEABLE_SECONDS = 0.02


def as_fleet_id(text: str) -> int | None:
    return int(text) if text.isascii() and text.isdigit() and len(text) <= 20 else None


def find_records(records: Iterable[RequestRecord], text: str) -> list[RequestRecord]:
    """Those with that id of Fleet's or else of their client's, newest first. Clients reuse an id when they retry."""
    fleet_id = as_fleet_id(text)
    client_id = text.encode()[:MAX_CLIENT_ID_BYTES].decode(errors="replace")
    found = {record.id: record for record in records if record.id == fleet_id or record.client_id == client_id}
    if fleet_id is not None and fleet_id in found:
        return [found[fleet_id]]
    return sorted(found.values(), key=lambda record: -record.id)


def describe(record: RequestRecord) -> Json:
    """A record as `/failures` lists it."""
    return {
        "request_id": str(record.id),
        "client_request_id": record.client_id or None,
        "started_at": record.arrived_at,
        "route": record.route or None,
        "model": record.model or None,
        "key": record.key or None,
        "worker": record.worker or None,
        "status": None if record.status == RUNNING else record.status,
        "cause": record.cause or None,
        "cause_text": CAUSES.get(record.cause),
        "message": record.message or None,
        "failed_attempts": record.failed_attempts,
        "seconds": record.seconds,
    }


def explain(records: list[RequestRecord], routing: Json | None, now: float) -> Json:
    """`routing` is what the router knows of the first record. One of the two may be missing."""
    record = records[0] if records else None
    timeline = routing["timeline"] if routing else _timeline_of(records[0])
    if record:
        facts = describe(record)
    else:
        # Frontends keep no record of a quick success whose client gave no id.
        facts = describe(RequestRecord(0))
        facts["request_id"] = timeline["request_id"]
        facts["status"] = 200 if timeline["outcome"] == "ok" else None
        facts["started_at"] = timeline["started_at"]
        facts["seconds"] = timeline["total"]
    facts["model"] = facts["model"] or timeline["model"] or None
    facts["worker"] = facts["worker"] or next(reversed(timeline["workers"].values()), None)
    is_running = facts["seconds"] is None
    elapsed = max(0.0, now - facts["started_at"]) if is_running else facts["seconds"]
    return facts | {
        "phases": _phases(timeline, facts["started_at"], elapsed),
        "same_client_id": [str(other.id) for other in records[1:11]],
        "selections": routing["selections"] if routing else [],
        "timeline": timeline,
    }


def _timeline_of(record: RequestRecord) -> Json:
    """For a request that the router never saw, or has forgotten."""
    placed = record.placed_after
    first_token = record.first_token_after
    prompt, cached, completion = (count if count >= 0 else None for count in record.counts)
    return {
        "request_id": str(record.id),
        "model": record.model,
        "started_at": record.arrived_at,
        "outcome": _outcome_of(record.status),
        "workers": {"any": record.worker} if record.worker else {},
        "queue": placed,
        "prefill": None if first_token is None or placed is None else first_token - placed,
        "transfer": None,
        "decode": None if first_token is None or record.seconds is None else record.seconds - first_token,
        "total": record.seconds,
        "prompt_tokens": prompt,
        "cached_tokens": cached,
        "completion_tokens": completion,
    }


def _outcome_of(status: int) -> str:
    if status == RUNNING:
        return "running"
    if status == CLIENT_LEFT:
        return "cancelled"
    return "ok" if status < 400 else "rejected" if status < 500 else "failed"


def _phases(timeline: Json, arrived_at: float, elapsed: float) -> list[Json]:
    """Where the time went. The phases add up to `elapsed`."""
    phases = {}
    if (before_routing := timeline["started_at"] - arrived_at) > _NOTICEABLE_SECONDS:
        phases["frontend"] = before_routing
    if retries := timeline.get("retries"):
        phases["retries"] = retries
    phases |= {
        name: timeline[name] for name in ("queue", "prefill", "transfer", "decode") if timeline[name] is not None
    }
    if timeline["prefill"] is not None:
        last = "decode"
    elif timeline["workers"]:
        last = "worker"  # No first token was seen.
    else:
        last = "frontend" if timeline["queue"] is None else "queue"
    phases[last] = max(0.0, phases.get(last, 0.0) + elapsed - sum(phases.values()))
    return [{"name": name, "seconds": round(seconds, 6)} for name, seconds in phases.items()]
