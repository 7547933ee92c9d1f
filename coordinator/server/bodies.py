"""Reads a request's body within bounds."""

import asyncio

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

_MAX_BYTES = 8 * 2**20
_SECONDS = 10


async def read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > _MAX_BYTES:
                    raise HTTPException(413, f"the body is over {_MAX_BYTES >> 20} MiB")
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"the body did not arrive within {_SECONDS} s") from None
    return bytes(body)
