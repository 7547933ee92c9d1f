"""Sends a request to one DP rank of a server that holds several."""

from msgspec.structs import replace

from frontends.http import json_body
from frontends.http.headers import without_prefixed
from frontends.proxy.request import ProxyRequest
from frontends.upstream.kv_fields import RANK_FIELDS, RANK_HEADER
from ipc.engines import is_at_least, profile_of
from ipc.workers import Worker


def pin_rank(request: ProxyRequest, worker: Worker, rank: int) -> ProxyRequest:
    """Names the rank in a header and, if the engine reads one, in a field. Replaces any rank that the client chose."""
    headers = without_prefixed(request.headers, (RANK_HEADER, b"x-override-routed-dp-rank:"))
    body = request.body
    field = next((name for since, name in profile_of(worker).rank_fields if is_at_least(worker, since)), None)
    if field and json_body.fields_or_none(body) is not None:
        body = json_body.edit(body, {field: rank}, remove=RANK_FIELDS)
    return replace(request, headers=b"%b%b %d\r\n" % (headers, RANK_HEADER, rank), body=body)
