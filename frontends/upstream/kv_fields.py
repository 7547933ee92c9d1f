"""Removes what a client could use to steer a KV transfer, or to choose a DP rank."""

from msgspec.structs import replace

from frontends.api.request_fields import KV_FIELDS
from frontends.http import json_body
from frontends.http.headers import without_prefixed
from frontends.http.json_body import Fields
from frontends.proxy.request import ProxyRequest

_KV_HEADERS = (b"x-override-", b"x-trtllm-disagg-auth:", b"x-trtllm-msgpack:")
RANK_FIELDS = ("routed_dp_rank", "data_parallel_rank")
RANK_HEADER = b"x-data-parallel-rank:"


def strip_kv_fields(request: ProxyRequest) -> ProxyRequest:
    """For a worker that serves whole requests."""
    body = request.body
    if (fields := json_body.fields_or_none(body)) and not fields.keys().isdisjoint(KV_FIELDS):
        body = json_body.encode(_without(fields, KV_FIELDS))
    return replace(request, headers=without_prefixed(request.headers, _KV_HEADERS), body=body)


def strip_for_legs(request: ProxyRequest, fields: Fields) -> tuple[ProxyRequest, Fields]:
    """For a prefill and a decode worker, where a client's DP rank would also misdirect the transfer."""
    headers = without_prefixed(request.headers, (*_KV_HEADERS, RANK_HEADER))
    kept = _without(fields, (*KV_FIELDS, *RANK_FIELDS))
    body = request.body if len(kept) == len(fields) else json_body.encode(kept)
    return replace(request, headers=headers, body=body), kept


def _without(fields: Fields, names: tuple[str, ...]) -> Fields:
    return {name: value for name, value in fields.items() if name not in names}
