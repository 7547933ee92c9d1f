"""Removes what a client could use to steer a KV transfer: it names hosts that an engine dials, and others' KV."""

from dataclasses import replace

from frontends.http import json_body
from frontends.http.json_body import Fields
from frontends.proxy.ports import ProxyRequest

# The engines that obey these fields, whether or not Fleet uses them for disaggregation.
TRANSFER_ENGINES = frozenset(("vllm", "sglang", "trtllm"))

TRANSFER_FIELDS = (
    "kv_transfer_params",
    "ec_transfer_params",
    "bootstrap_host",
    "bootstrap_port",
    "bootstrap_room",
    "bootstrap_pair_key",
    "decode_tp_size",
    "disagg_prefill_dp_rank",
    "disaggregated_params",
)
_TRANSFER_HEADERS = (b"x-override-", b"x-trtllm-disagg-auth:", b"x-trtllm-msgpack:")
RANK_FIELDS = ("routed_dp_rank", "data_parallel_rank")
RANK_HEADER = b"x-data-parallel-rank:"


def without_headers(lines: bytes, prefixes: tuple[bytes, ...]) -> bytes:
    if not any(prefix in lines for prefix in prefixes):
        return lines
    return b"".join(line for line in lines.splitlines(keepends=True) if not line.startswith(prefixes))


def fields_or_none(body: bytes) -> Fields | None:
    try:
        return json_body.fields_of(body)
    except (ValueError, RecursionError):
        return None


def strip_transfer(call: ProxyRequest) -> ProxyRequest:
    """For a worker that serves whole requests. The same call, if it has nothing to remove."""
    headers, body = without_headers(call.headers, _TRANSFER_HEADERS), call.body
    if (fields := fields_or_none(body)) and not fields.keys().isdisjoint(TRANSFER_FIELDS):
        body = json_body.encode(_without(fields, TRANSFER_FIELDS))
    return call if headers is call.headers and body is call.body else replace(call, headers=headers, body=body)


def strip_for_legs(call: ProxyRequest, fields: Fields) -> tuple[ProxyRequest, Fields]:
    """For a prefill and a decode worker, where a client's DP rank would also misdirect the transfer."""
    headers = without_headers(call.headers, (*_TRANSFER_HEADERS, RANK_HEADER))
    kept = _without(fields, (*TRANSFER_FIELDS, *RANK_FIELDS))
    return replace(call, headers=headers, body=call.body if len(kept) == len(fields) else json_body.encode(kept)), kept


def _without(fields: Fields, names: tuple[str, ...]) -> Fields:
    return {name: value for name, value in fields.items() if name not in names}
