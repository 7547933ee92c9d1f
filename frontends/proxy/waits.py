"""How long a stream may be silent, and what its client is sent meanwhile."""

from frontends.proxy.ports import ProxyDeps
from frontends.proxy.request import ProxyRequest
from frontends.proxy.response_writer import ResponseWriter
from ipc.workers import Worker

# How long a stream's head waits for the first event, so that the two leave in one packet.
_HEAD_HOLD_SECONDS = 0.25
# A wait for a worker that is limited to this gets no keep-alive, so that its refusal still has a status of its own.
_STATUS_HOLD_SECONDS = 65.0


def silence_limit(deps: ProxyDeps, request: ProxyRequest, worker: Worker, has_output: bool) -> float:
    """An engine may say nothing while it thinks or writes a tool call, so a healthy one then gets longer."""
    timeouts = deps.timeouts
    limit = timeouts.silence if has_output else timeouts.first_token
    if request.may_pause and deps.topology.is_working(worker.spec.id):
        return max(limit, timeouts.thinking)
    return limit


def flush_head(writer: ResponseWriter, attempt_seconds: float) -> None:
    """Sends the worker's head by itself, if the first event is slow to follow."""
    if writer.relaying_events and attempt_seconds > _HEAD_HOLD_SECONDS:
        writer.write(b"")


def needs_keep_alive(deps: ProxyDeps, quiet_seconds: float, awaits_worker: bool) -> bool:
    """`awaits_worker`: the request has no attempt, and its client no status yet."""
    if quiet_seconds < deps.timeouts.heartbeat:
        return False
    longest_wait = max(deps.selection_timeout, deps.timeouts.worker_wait, quiet_seconds)
    return not awaits_worker or longest_wait > _STATUS_HOLD_SECONDS
