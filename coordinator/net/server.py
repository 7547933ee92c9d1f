"""Request bodies and JSON replies for the coordinator's routes."""

import asyncio
from collections.abc import Mapping

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

_MAX_BODY_BYTES = 8 * 2**20
_BODY_SECONDS = 10
_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}


async def read_body(request: Request) -> bytes:
    """Raises `HTTPException` for a body that is too large or too slow."""
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > _MAX_BODY_BYTES:
                    raise HTTPException(413, f"the body is over {_MAX_BODY_BYTES >> 20} MiB")
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"the body did not arrive within {_BODY_SECONDS} s") from None
    return bytes(body)


def json_reply(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """`content` may be JSON that is already encoded."""
    body = content if isinstance(content, bytes) else msgspec.json.encode(content)
    return Response(body, status, {**_HEADERS, **(headers or {})}, "application/json")
