"""Counts each request once: in the shared counters, the request log, the access log and the trace."""

import logging
from collections.abc import Callable
from typing import Protocol

from msgspec import Struct
from msgspec.structs import asdict, replace

from frontends.api.usage import Counts
from frontends.http.messages import WholeReply
from frontends.proxy.meters import Meters, MetersByModel
from frontends.proxy.records import client_id_of, read_error, record_of
from frontends.proxy.request import ProxyRequest
from frontends.proxy.usage_meter import Provisional, UsageMeter
from ipc import metrics
from ipc.causes import CLIENT_LEFT
from ipc.counters import Counters
from ipc.request_log import RequestLogWriter, RequestRecord
from ipc.workers import Worker

# A quicker success gets no record, unless its client gave an id. The router's own record explains it well enough.
_RECORDED_SECONDS = 1.0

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

    def __init__(
        self, counters: Counters, request_log: RequestLogWriter, tracer: Tracer | None = None, log_access: bool = False
    ) -> None:
        self.counters = counters
        self.request_log = request_log
        self.meters = MetersByModel(counters)
        self.usage = UsageMeter(counters)
        self.tracer = tracer
        self.log_access = log_access

    def count_refusal(self, request: ProxyRequest, error: WholeReply) -> None:
        """For an error of a request that has no exchange."""
        if request.method in (b"GET", b"HEAD", b"OPTIONS") and not request.path.startswith(b"/v1/"):
            return  # A load balancer's probe, or a browser's search for an icon, is no client's failure.
        record = record_of(request, None)
        record.route = request.path[:200].decode(errors="replace")
        record.status = error.status
        record.cause, record.message = read_error(error)
        record.seconds = 0.0
        self.add_record(record)

    def add_record(self, record: RequestRecord) -> None:
        if record.cause:
            self.counters.add(metrics.FAILURES, record.model, record.cause, str(record.status))
        self.request_log.add(record)


class RequestStats:
    __slots__ = (
        "arrived_at",
        "has_failed",
        "_before_fallback",
        "_telemetry",
        "_meters",
        "_queued",
        "_first_token",
        "_end_span",
        "_provisional",
        "_slot",
        "_described",
    )

    def __init__(self, telemetry: Telemetry, request_id: int, now: float) -> None:
        self.arrived_at = now
        self.has_failed = False
        self._before_fallback: tuple[int, WholeReply | None] | None = None  # failed attempts, and the last error
        self._telemetry = telemetry
        self._queued: float | None = None
        self._first_token: float | None = None
        self._end_span: EndSpan | None = None
        self._provisional: Provisional | None = None
        self._slot = telemetry.request_log.open(request_id)
        self._described: object = None  # how far the request had got when it was last described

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
            self._meters.first_tokens.append(self._first_token)

    def fell_back(self, failures: int, error: WholeReply | None) -> None:
        earlier, earlier_error = self._before_fallback or (0, None)
        self._before_fallback = earlier + failures, error or earlier_error

    def describe(self, request: ProxyRequest, worker: Worker | None) -> None:
        """Tells the request log of a request that is still open, in case someone asks or this process dies."""
        progress = (request.model, worker and worker.spec.id, self._first_token)
        if progress != self._described:
            self._described = progress
            self._telemetry.request_log.describe(self._slot, self._record(request, worker))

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
        error: WholeReply | None,
    ) -> None:
        """`error` is the one that ended the request, or else that of its last failed attempt."""
        telemetry = self._telemetry
        telemetry.request_log.close(self._slot)
        if self._before_fallback:
            failures += self._before_fallback[0]
            error = error or self._before_fallback[1]
        seconds = now - self.arrived_at
        telemetry.meters[request.model].count(request.route, status, seconds, counts)
        if self._provisional:
            telemetry.usage.withdraw(self._provisional)
        if (status < 400 and request.model) or counts[2] > 0:
            telemetry.usage.count(request, counts)
        if cut:
            telemetry.counters.add(metrics.CUT_STREAMS, request.model)
        if status >= 400 or failures or request.client_id or seconds >= _RECORDED_SECONDS:
            record = self._record(request, worker)
            record.status = status
            record.failed_attempts = failures
            record.seconds = seconds
            record.counts = counts
            if not request.is_internal:
                self._add_error(record, error, cut)
            telemetry.add_record(record)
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

    def _record(self, request: ProxyRequest, worker: Worker | None) -> RequestRecord:
        record = record_of(request, worker)
        record.is_stream = request.stream
        record.placed_after = self._queued
        record.first_token_after = self._first_token
        return record

    def _add_error(self, record: RequestRecord, error: WholeReply | None, cut: bool) -> None:
        cause = "engine_error"  # An error that is too large to hold has been passed on unread.
        if error:
            cause, record.message = read_error(error)
        if record.status >= 400 and record.status != CLIENT_LEFT:
            self.has_failed = True
            is_workers_cut = cut and self._first_token is not None and cause not in ("draining", "fleet_error")
            record.cause = "stream_cut" if is_workers_cut else cause


def _log_access(request: ProxyRequest, summary: RequestSummary) -> None:
    fields = {name: round(value, 4) if isinstance(value, float) else value for name, value in asdict(summary).items()}
    fields["request_id"] = str(summary.request_id)  # The number does not fit the double that JSON readers use.
    fields["client_request_id"] = client_id_of(request)
    shown = {name: value for name, value in fields.items() if value not in (None, "", -1)}
    access_log.info("request", extra={"fields": shown})
