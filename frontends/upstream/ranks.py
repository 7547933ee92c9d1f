"""Sends a request to one DP rank of a server that holds several."""

import re
from dataclasses import replace

from frontends.http import json_body
from frontends.proxy.ports import ProxyRequest
from frontends.upstream.kv_fields import RANK_FIELDS, RANK_HEADER, fields_or_none, without_headers
from ipc.workers import Worker


def engine_of(worker: Worker) -> str:
    """Whose rules the worker follows: as configured, or else as detected."""
    spec = worker.spec
    if spec.kind == "generator":
        return "generator"
    return spec.dialect if spec.dialect != "auto" else spec.engine or worker.facts.name


def sglang_before(worker: Worker, release: tuple[int, int, int]) -> bool:
    """A version that is unknown, or a source build's 0.0.0, counts as the newest."""
    numbers = re.match(r"v?(\d+)\.(\d+)\.(\d+)", worker.facts.version)
    return numbers is not None and (0, 1, 0) <= tuple(map(int, numbers.groups())) < release


def pin_rank(call: ProxyRequest, worker: Worker) -> ProxyRequest:
    """Replaces any rank that the client chose. vLLM reads the header; SGLang, on most routes, a field."""
    rank = worker.spec.dp_rank
    if rank is None:
        return call
    headers = without_headers(call.headers, (RANK_HEADER, b"x-override-routed-dp-rank:"))
    body = call.body
    if engine_of(worker) == "sglang" and (fields := fields_or_none(body)) is not None:
        for name in RANK_FIELDS:
            fields.pop(name, None)
        fields["data_parallel_rank" if sglang_before(worker, (0, 5, 10)) else "routed_dp_rank"] = json_body.raw(rank)
        body = json_body.encode(fields)
    return replace(call, headers=b"%b%b %d\r\n" % (headers, RANK_HEADER, rank), body=body)
