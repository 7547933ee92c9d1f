"""Counts each request once: in the shared counters, the access log and the trace."""

import logging
from collections.abc import Callable
from typing import Protocol

from msgspec import Struct
from msgspec.structs import asdict, replace

from frontends.api.usage import Counts
from frontends.http.headers import value_in
from frontends.proxy.meters import Meters, MetersByModel
from frontends.proxy.request import ProxyRequest
from frontends.proxy.usage_meter import Provisional, UsageMeter
from ipc import metrics
from ipc.counters import Counters
from ipc.workers import Worker

CLIENT_LEFT = 499

access_log = logging.getLogger("fleet.access")


class RequestSummary(Struct, frozen=True, kw_only=True):
    """A request that has ended. It holds no prompt and no secret."""

    request_id: int
    route: str
    model: str
    tenant: str
    status: int  # 499: the client left
    cut: bool  # It failed after its first byte.
    worker: str | None
    failures: int
    queue_seconds: float | None
    first_token_seconds: float | None
    seconds: float
    prompt_tokens: int  # These three are -1 when they are unknown.
    cached_tokens: int
    completion_tokens: int


EndSpan = Callable[[RequestSummary], None]


class Tracer(Protocol):
    def begin(self, method: bytes, lines: bytes) -> tuple[bytes, EndSpan]:
        """Starts a span. Returns the headers that make an engine's spans nest in it, and the way to end it."""


class Telemetry:
    """Where a frontend's requests are counted."""

    def __init__(self, counters: Counters, tracer: Tracer | None = None, log_access: bool = False) -> None:
        self.counters = counters
        self.meters = MetersByModel(counters)
        self.usage = UsageMeter(counters)
        self.tracer = tracer
        self.log_access = log_access


class RequestStats:
    __slots__ = ("arrived_at", "_telemetry", "_meters", "_queued", "_first_token", "_end_span", "_provisional")

    def __init__(self, telemetry: Telemetry, now: float) -> None:
        self.arrived_at = now
        self._telemetry = telemetry
        self._queued: float | None = None
        self._first_token: float | None = None
        self._end_span: EndSpan | None = None
        self._provisional: Provisional | None = None

    def begin_span(self, request: ProxyRequest) -> ProxyRequest:
        assert self._telemetry.tracer
        headers, self._end_span = self._telemetry.tracer.begin(request.method, request.headers)
        return replace(request, headers=headers)

    def placed(self, model: str, now: float) -> Meters:
        """The request has its first worker of that model."""
        self._meters = meters = self._telemetry.meters[model]
        self._queued = waited = now - self.arrived_at
        meters.observe(meters.queue, waited)
        return meters

    def first_token(self, now: float) -> None:
        if self._first_token is None:
            self._first_token = now - self.arrived_at
            self._meters.observe(self._meters.first_token, self._first_token)

    def running(self, request: ProxyRequest, counts: Counts) -> None:
        """Counts what a stream has used so far."""
        self._provisional = self._telemetry.usage.count_provisionally(request, counts, self._provisional)

    def close(
        self,
        request: ProxyRequest,
        now: float,
        status: int,
        cut: bool,
        counts: Counts,
        worker: Worker | None,
        failures: int,
    ) -> None:
        telemetry = self._telemetry
        seconds = now - self.arrived_at
        telemetry.meters[request.model].count(request.route, status, seconds, counts)
        if self._provisional:
            telemetry.usage.withdraw(self._provisional)
        if (status < 400 and request.model) or counts[2] > 0:
            telemetry.usage.count(request, counts)
        if cut:
            telemetry.counters.add(metrics.CUT_STREAMS, request.model)
        if not (self._end_span or telemetry.log_access):
            return
        summary = RequestSummary(
            request_id=request.id,
            route=request.route,
            model=request.model,
            tenant=request.tenant,
            status=status,
            cut=cut,
            worker=worker.spec.id if worker else None,
            failures=failures,
            queue_seconds=self._queued,
            first_token_seconds=self._first_token,
            seconds=seconds,
            prompt_tokens=counts[0],
            cached_tokens=counts[1],
            completion_tokens=counts[2],
        )
        if self._end_span:
            self._end_span(summary)
        if telemetry.log_access:
            _log_access(request, summary)


def _log_access(request: ProxyRequest, summary: RequestSummary) -> None:
    fields = {name: round(value, 4) if isinstance(value, float) else value for name, value in asdict(summary).items()}
    fields["request_id"] = str(summary.request_id)  # The number does not fit the double that JSON readers use.
    if (client_request_id := value_in(request.headers, b"x-request-id")) != b"%d" % request.id:
        fields["client_request_id"] = client_request_id[:200].decode(errors="replace")
    shown = {name: value for name, value in fields.items() if value not in (None, "", -1)}
    access_log.info("request", extra={"fields": shown})
