"""OpenTelemetry export."""

from typing import Annotated

from msgspec import Meta, Struct


class TracingSettings(Struct, frozen=True, kw_only=True):
    endpoint: Annotated[str | None, Meta(description="An OTLP/HTTP collector's URL. Needs the `otel` extra.")] = None
