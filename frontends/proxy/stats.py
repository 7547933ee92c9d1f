"""Counts each request once: in the shared counters, the access log and the trace."""

import logging
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from frontends.api.usage import Counts
from frontends.http.headers import value_in
from frontends.proxy.meters import Meters
from frontends.proxy.ports import ProxyRequest
from ipc import metrics
from ipc.workers import Worker

if TYPE_CHECKING:
    from frontends.process.wiring import Services

CLIENT_LEFT = 499

access_log = logging.getLogger("fleet.access")


@dataclass(frozen=True, slots=True)
class RequestSummary:
    """A request that has ended. It holds no prompt and no secret."""

    request_id: int
    route: str
    model: str
    tenant: str
    status: int  # 499: the client left
    cut: bool  # it failed after its first byte
    worker: str | None
    failures: int
    queue_seconds: float | None
    first_token_seconds: float | None
    seconds: float
    prompt_tokens: int  # these three are -1 when the worker did not report them
    cached_tokens: int
    completion_tokens: int


class RequestStats:
    __slots__ = ("route", "arrived_at", "meters", "_services", "_call", "_queued", "_first_token", "_span")
    meters: Meters  # from `placed` on

    def __init__(self, services: "Services", call: ProxyRequest, route: str) -> None:
        self.route = route
        self.arrived_at = time.monotonic()
        self._services = services
        self._call = call
        self._queued: float | None = None
        self._first_token: float | None = None
        self._span = services.tracer.begin(call) if services.tracer else None

    def placed(self) -> None:
        if self._queued is None:
            self.meters = meters = self._services.meters[self._call.model]
            self._queued = waited = time.monotonic() - self.arrived_at
            meters.observe(meters.queue, waited)

    def first_token(self, now: float) -> None:
        if self._first_token is None:
            self._first_token = now - self.arrived_at
            self.meters.observe(self.meters.first_token, self._first_token)

    def close(self, status: int, cut: bool, counts: Counts, worker: Worker | None, failures: int) -> None:
        services, call, seconds = self._services, self._call, time.monotonic() - self.arrived_at
        services.meters[call.model].count(self.route, status, seconds, counts)
        if cut:
            services.counters.add(metrics.CUT_STREAMS, call.model)
        if not (self._span or services.log_access):
            return
        names = (call.id, self.route, call.model, call.tenant)
        times = (self._queued, self._first_token, seconds)
        record = RequestSummary(*names, status, cut, worker.spec.id if worker else None, failures, *times, *counts)
        if services.tracer and self._span:
            services.tracer.end(self._span, record)
        if services.log_access:
            _log_access(call, record)


def _log_access(call: ProxyRequest, record: RequestSummary) -> None:
    fields = {name: getattr(record, name) for name in record.__slots__}
    fields = {name: round(value, 4) if isinstance(value, float) else value for name, value in fields.items()}
    fields["request_id"] = str(record.request_id)  # It does not fit the double that JSON readers use.
    if (client_request_id := value_in(call.headers, b"x-request-id")) != b"%d" % call.id:
        fields["client_request_id"] = client_request_id[:200].decode(errors="replace")
    shown = {name: value for name, value in fields.items() if value not in (None, "", -1)}
    access_log.info("request", extra={"fields": shown})
