"""What clients are suffering from, or are about to, in words. No I/O."""

from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from msgspec import Struct

from coordinator.monitoring.history import Traffic
from coordinator.monitoring.snapshot import Snapshot
from ipc.causes import CAUSES
from ipc.request_log import RequestRecord

# In a fleet of any size some client always gets a request wrong, so such refusals count from this share.
_REFUSED_SHARE = 0.05
# Failures are critical from this share, once there are enough of them to judge.
_CRITICAL_SHARE = 0.5
_CRITICAL_COUNT = 5
_STALLED_SECONDS = 30
_NAMES_SHOWN = 3


class Recent(NamedTuple):
    """What has happened to requests of late."""

    traffic: Traffic
    failures: Mapping[tuple[int, str], int]  # of the last minute, by status and cause
    stalled: Mapping[str, int]  # by model, the streams that `is_stalled` is true of
    hang_ups: int  # of the last minute


class Problem(Struct, frozen=True):
    level: Literal["critical", "warning"]
    label: str  # a word or two
    text: str


def is_stalled(record: RequestRecord, now: float) -> bool:
    """Whether an open stream has long been waiting for its first token."""
    return record.is_stream and record.first_token_after is None and now - record.arrived_at > _STALLED_SECONDS


def find_problems(snapshot: Snapshot, recent: Recent) -> list[Problem]:
    """The worst problem comes first."""
    requests = recent.traffic.all.requests
    found = [*_outages(snapshot), *_failures(requests, recent.failures)]
    if recent.hang_ups >= max(_CRITICAL_COUNT, _CRITICAL_SHARE * requests):
        text = f"Clients gave up on {recent.hang_ups:,} of {requests:,} requests in the last minute"
        found.append(Problem("warning", "clients giving up", text))
    for model, count in recent.stalled.items():
        streams = "1 stream has" if count == 1 else f"{count:,} streams have"
        text = f"{streams} waited over {_STALLED_SECONDS} s for a first token of {model}"
        found.append(Problem("warning", "requests waiting", text))
    found += _degradations(snapshot)
    return sorted(found, key=lambda problem: problem.level != "critical")


def _outages(snapshot: Snapshot) -> Iterator[Problem]:
    if not snapshot.state.ready:
        yield Problem("critical", "not ready", f"The fleet cannot serve: {snapshot.state.summary}")
    for model in snapshot.model_states:
        if model["state"] in ("unavailable", "failed"):
            state = "has failed" if model["state"] == "failed" else "is unavailable"
            cause = f": {model['detail']}" if model["detail"] else ""
            yield Problem("critical", "model down", f"{model['name']} {state}{cause}")


def _failures(requests: int, failures: Mapping[tuple[int, str], int]) -> Iterator[Problem]:
    failed = sum(failures.values())
    if not failed:
        return
    requests = max(requests, failed)  # A sample can fall between a request's two counts.
    only_mistakes = all(status < 500 and status != 429 for status, _ in failures)
    if only_mistakes and failed < _REFUSED_SHARE * requests:
        return
    status, cause = max(failures, key=lambda kind: failures[kind])
    mostly = "Most often " if len(failures) > 1 else ""
    text = (
        f"{failed:,} of {requests:,} requests failed in the last minute. {mostly}{status}: {CAUSES.get(cause, cause)}"
    )
    is_critical = failed >= max(_CRITICAL_COUNT, _CRITICAL_SHARE * requests)
    yield Problem("critical" if is_critical else "warning", "requests failing", text)


def _degradations(snapshot: Snapshot) -> Iterator[Problem]:
    if snapshot.queued:
        waiting = "1 request waits" if snapshot.queued == 1 else f"{snapshot.queued:,} requests wait"
        yield Problem("warning", "requests waiting", f"{waiting} in the queue, or for a model to load")
    if workers := [worker["id"] for worker in snapshot.workers if worker["state"] == "unhealthy"]:
        yield Problem("warning", "degraded", f"Unhealthy workers: {_some(workers)}")
    if processes := [process.name for process in snapshot.process_table.processes if process.state == "backoff"]:
        yield Problem("warning", "degraded", f"Processes that keep failing: {_some(processes)}")
    if snapshot.cluster and snapshot.cluster.get("degraded"):
        yield Problem("warning", "degraded", snapshot.cluster["summary"])


def _some(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
