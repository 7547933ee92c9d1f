"""Removes what a client could use to steer a KV transfer, or to choose a DP rank."""

from typing import Any

from msgspec.structs import replace

from frontends.api.errors import unreadable_body
from frontends.api.request_fields import KV_FIELD_HOLDERS, KV_FIELDS
from frontends.http import json_body
from frontends.http.headers import without_prefixed
from frontends.http.json_body import Fields
from frontends.proxy.request import ProxyRequest

_KV_HEADERS = (b"x-override-", b"x-trtllm-disagg-auth:", b"x-trtllm-msgpack:", b"x-sgl-supernode-peer:")
RANK_FIELDS = ("routed_dp_rank", "data_parallel_rank")
RANK_HEADER = b"x-data-parallel-rank:"


def fields_to_strip(body: bytes) -> Fields | None:
    """None for a form. Raises `ApiError` for JSON that is too deep to be checked."""
    try:
        return json_body.fields_of(body)
    except RecursionError as error:
        raise unreadable_body(error, body) from None
    except ValueError:
        return None


def strip_kv_fields(request: ProxyRequest) -> ProxyRequest:
    """For a worker that serves whole requests."""
    body = request.body
    if (fields := fields_to_strip(body)) and (kept := _without(fields, KV_FIELDS)) != fields:
        body = json_body.encode(kept)
    return replace(request, headers=without_prefixed(request.headers, _KV_HEADERS), body=body)


def strip_for_legs(request: ProxyRequest, fields: Fields) -> tuple[ProxyRequest, Fields]:
    """For a prefill and a decode worker, where a client's DP rank would also misdirect the transfer."""
    headers = without_prefixed(request.headers, (*_KV_HEADERS, RANK_HEADER))
    kept = _without(fields, (*KV_FIELDS, *RANK_FIELDS))
    body = request.body if kept == fields else json_body.encode(kept)
    return replace(request, headers=headers, body=body), kept


def _without(fields: Fields, names: tuple[str, ...]) -> Fields:
    """The fields less `names`, and with no KV field inside the objects that can hold one."""
    kept = {name: value for name, value in fields.items() if name not in names}
    for holder in kept.keys() & KV_FIELD_HOLDERS:
        try:
            value = json_body.value_of(kept, holder)
            if (cleaned := _cleaned(value)) != value:
                kept[holder] = json_body.raw(cleaned)
        except (ValueError, RecursionError):
            del kept[holder]  # What cannot be checked does not travel.
    return kept


def _cleaned(holder: Any) -> Any:
    """A batch has a list of holders, and one holder may be inside another."""
    if isinstance(holder, list):
        return [_cleaned(each) for each in holder]
    if not isinstance(holder, dict):
        return holder
    kept = {name: value for name, value in holder.items() if name not in KV_FIELDS}
    return kept | {name: _cleaned(kept[name]) for name in KV_FIELD_HOLDERS if name in kept}
