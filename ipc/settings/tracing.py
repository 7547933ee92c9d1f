"""OpenTelemetry export."""

from importlib.util import find_spec
from typing import Annotated

from msgspec import Meta, Struct


class TracingSettings(Struct, frozen=True, kw_only=True):
    """The `tracing` section."""

    endpoint: Annotated[
        str | None, Meta(description="An OTLP/HTTP collector, such as `http://localhost:4318`. Needs the `otel` extra.")
    ] = None
    sample_ratio: Annotated[
        float, Meta(ge=0, le=1, description="The fraction of requests to trace, of those with no `traceparent`.")
    ] = 1.0

    def __post_init__(self) -> None:
        if self.endpoint is None:
            return
        if not self.endpoint.startswith(("http://", "https://")):
            raise ValueError("the endpoint must start with http:// or https://, as in http://localhost:4318")
        try:
            installed = find_spec("opentelemetry.sdk") and find_spec("opentelemetry.exporter.otlp.proto.http")
        except ModuleNotFoundError:
            installed = None
        if not installed:
            raise ValueError("the endpoint needs OpenTelemetry: in a clone of Fleet, run pip install '.[otel]'")
