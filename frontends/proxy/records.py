"""What the request log is told of a request: its client's id, and the cause and message of its failure."""

from frontends.api.engine_errors import error_details
from frontends.http.messages import WholeReply
from frontends.proxy.request import ProxyRequest
from ipc.causes import CAUSES
from ipc.request_log import MAX_CLIENT_ID_BYTES, RequestRecord
from ipc.workers import Worker

_MAX_MESSAGE_CHARS = 800
# Fleet's errors with these codes name a worker too, as a worker's own errors do.
_WORKER_FAULTS = ("worker_failed", "timeout")
_CAUSE_BY_STATUS = {
    401: "invalid_api_key",
    403: "forbidden",
    404: "not_found",
    413: "too_large",
    429: "rate_limit",
    502: "worker_failed",
    504: "timeout",
}


def client_id_of(request: ProxyRequest) -> str:
    """The client's own `x-request-id`; empty if it sent none."""
    return request.client_id[:MAX_CLIENT_ID_BYTES].decode(errors="replace")


def record_of(request: ProxyRequest, worker: Worker | None) -> RequestRecord:
    worker_id = worker.spec.id if worker else ""
    return RequestRecord(request.id, client_id_of(request), request.route, request.model, request.tenant, worker_id)


def read_error(error: WholeReply) -> tuple[str, str]:
    """The cause and the message of an error, which is Fleet's own or a worker's."""
    status = error.status
    details = error_details(status, error.body)
    message = details["message"][:_MAX_MESSAGE_CHARS].encode(errors="replace").decode()
    code = str(details.get("code"))
    if b"x-fleet-worker:" in error.headers and code not in _WORKER_FAULTS:
        return "engine_busy" if status in (429, 503) else "engine_refused" if status < 500 else "engine_error", message
    if code in CAUSES:
        return code, message
    return _CAUSE_BY_STATUS.get(status, "bad_request" if status < 500 else "fleet_error"), message
