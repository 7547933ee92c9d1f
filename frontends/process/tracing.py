"""A span for each request, exported over OTLP/HTTP. Imported only when tracing is on.

Spans are built from `RequestSummary`, which holds no prompt and no secret. The exporter has its own thread and a
bounded queue, so a slow or absent collector costs spans and never requests.
"""

import threading
from functools import partial
from urllib.parse import urlsplit

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from frontends.http.headers import lines_of, pairs
from frontends.proxy.stats import EndSpan, RequestSummary
from ipc.settings.tracing import TracingSettings

_CONTEXT_HEADERS = (b"traceparent", b"tracestate")
_FLUSH_SECONDS = 2


class OtlpTracer:
    def __init__(self, settings: TracingSettings, instance: str) -> None:
        assert settings.endpoint
        url = urlsplit(settings.endpoint)
        endpoint = url._replace(path=url.path.rstrip("/") or "/v1/traces").geturl()
        resource = Resource.create({"service.instance.id": instance})
        if str(resource.attributes["service.name"]).startswith("unknown_service"):  # OTEL_SERVICE_NAME is not set.
            resource = resource.merge(Resource({"service.name": "fleet"}))
        sampler = ParentBasedTraceIdRatio(settings.sample_ratio)
        self._provider = TracerProvider(sampler=sampler, resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
        self._tracer = self._provider.get_tracer("fleet")
        self._propagator = TraceContextTextMapPropagator()

    def begin(self, method: bytes, lines: bytes) -> tuple[bytes, EndSpan]:
        """Joins the client's trace, if its headers name one."""
        headers = pairs(lines)
        received = {name.decode(): value.decode("latin-1") for name, value in headers if name in _CONTEXT_HEADERS}
        attributes = {"http.request.method": method.decode()}
        span = self._tracer.start_span("request", self._propagator.extract(received), SpanKind.SERVER, attributes)
        sent: dict[str, str] = {}
        self._propagator.inject(sent, set_span_in_context(span))
        headers = [pair for pair in headers if pair[0] not in _CONTEXT_HEADERS]
        headers += [(name.encode(), value.encode()) for name, value in sent.items()]
        return lines_of(headers), partial(self._end, span)

    def _end(self, span: Span, summary: RequestSummary) -> None:
        if not span.is_recording():
            return
        attributes: dict[str, str | float | None] = {
            "http.route": summary.route,
            "http.response.status_code": summary.status,
            "gen_ai.request.model": summary.model,
            "gen_ai.usage.input_tokens": summary.prompt_tokens,
            "gen_ai.usage.cache_read.input_tokens": summary.cached_tokens,
            "gen_ai.usage.output_tokens": summary.completion_tokens,
            "fleet.request_id": str(summary.request_id),
            "fleet.key_name": summary.tenant,
            "fleet.worker": summary.worker,
            "fleet.failed_attempts": summary.failures,
            "fleet.queue_seconds": summary.queue_seconds,
            "fleet.first_token_seconds": summary.first_token_seconds,
        }
        span.update_name(summary.route)
        span.set_attributes(
            {name: value for name, value in attributes.items() if value is not None and value not in ("", -1)}
        )
        if summary.cut or summary.status >= 500:
            span.set_status(StatusCode.ERROR, "the reply was cut short" if summary.cut else None)
        span.end()

    def close(self) -> None:
        """Sends the last spans. The SDK would wait half a minute for a dead collector, and hold up the exit."""
        flush = threading.Thread(target=self._provider.shutdown, daemon=True)
        flush.start()
        flush.join(_FLUSH_SECONDS)
