"""What the handlers of stored state share: the client's request, replies, and the paging of lists."""

from collections.abc import AsyncIterable, Awaitable, Callable
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from frontends.api.endpoint import Endpoint
from frontends.api.errors import ApiError
from frontends.http.headers import pairs
from frontends.http.messages import JSON_HEADERS, WholeReply
from frontends.proxy.request import ProxyRequest

MAX_PAGE = 100


def proxy_request_of(request: Request) -> ProxyRequest:
    proxy_request: ProxyRequest = request.scope["proxy_request"]
    return proxy_request


def to_endpoint(request: ProxyRequest, endpoint: Endpoint) -> ProxyRequest:
    """The request, addressed to that endpoint of a worker."""
    return replace(request, endpoint=endpoint, route=endpoint.route, path=endpoint.path)


def json_response(body: bytes, status: int = 200, headers: bytes = JSON_HEADERS) -> Response:
    response = Response(body, status)
    response.raw_headers += pairs(headers)
    return response


def reply_response(reply: WholeReply) -> Response:
    return json_response(reply.body, reply.status, reply.headers)


class CallbackResponse(Response):
    """A reply that a coroutine writes, so that its `with` and `finally` span the whole of the sending."""

    def __init__(self, write: Callable[[Send], Awaitable[None]]) -> None:
        self._write = write

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._write(send)


async def send_stream(
    send: Send, status: int, headers: bytes, chunks: AsyncIterable[bytes], length: int | None = None
) -> None:
    size = [] if length is None else [(b"content-length", b"%d" % length)]
    await send({"type": "http.response.start", "status": status, "headers": pairs(headers) + size})
    try:
        async for chunk in chunks:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
    except ApiError:
        return  # A reply that is left unfinished is reset, so it cannot pass for whole.
    await send({"type": "http.response.body", "body": b""})


class Paging(NamedTuple):
    after: str | None
    limit: int
    ascending: bool

    @classmethod
    def of(cls, request: Request, default_limit: int) -> "Paging":
        query = request.query_params
        limit = query.get("limit", str(default_limit))
        order = query.get("order", "desc")
        if not (len(limit) <= 3 and limit.isdecimal() and 1 <= int(limit) <= MAX_PAGE):
            raise ApiError(400, f"`limit` must be a number from 1 to {MAX_PAGE}.", param="limit")
        if order not in ("asc", "desc"):
            raise ApiError(400, "`order` must be asc or desc.", param="order")
        return cls(query.get("after") or None, int(limit), order == "asc")


def listing(entries: list[dict[str, Any]], has_more: bool) -> bytes:
    first = entries[0]["id"] if entries else None
    last = entries[-1]["id"] if entries else None
    page = {"object": "list", "data": entries, "first_id": first, "last_id": last, "has_more": has_more}
    return msgspec.json.encode(page)


def not_found(what: str, name: str, param: str | None = None) -> ApiError:
    code = f"{what.replace(' ', '_')}_not_found"
    return ApiError(404, f"No {what} with the id {name[:200]!r} was found.", code=code, param=param)
