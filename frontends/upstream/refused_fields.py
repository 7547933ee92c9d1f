"""Removes the optional fields for which an engine would refuse a whole request. Routing has read them by then."""

from msgspec.structs import replace

from frontends.api.completions import CompletionsEndpoint
from frontends.api.request_fields import small_value
from frontends.http import json_body
from frontends.proxy.request import ProxyRequest
from ipc.engines import EngineProfile


def without_refused_fields(request: ProxyRequest, profile: EngineProfile) -> ProxyRequest:
    fields = json_body.fields_or_none(request.body) if isinstance(request.endpoint, CompletionsEndpoint) else None
    if fields is None:
        return request
    refused = fields.keys() & profile.refused_fields
    if profile.fractional_priority and "priority" in fields and type(small_value(fields["priority"])) is int:
        refused.add("priority")
    if not refused:
        return request
    kept = {name: value for name, value in fields.items() if name not in refused}
    return replace(request, body=json_body.encode(kept))
