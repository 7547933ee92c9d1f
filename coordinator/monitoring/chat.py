"""`POST /chat`, for the page's chat box, which a browser keeps from calling the public port itself.

The request goes to the public port like any client's, with the API key that the user typed and no other credential.
"""

import contextlib
from collections.abc import AsyncIterator

import aiohttp
import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import StreamingResponse

from coordinator.net import client
from coordinator.net.server import read_body

CHAT_PATH = "/chat"
API_KEY_HEADER = "x-fleet-api-key"
_PASSED_HEADERS = ("content-type", "x-fleet-request-id", "x-fleet-worker", "x-fleet-model")
# A stream that waits for its model gets keep-alive comments meanwhile.
_TIMEOUT = aiohttp.ClientTimeout(total=3600, sock_connect=5)


async def relay_chat(request: Request, public_url: str) -> StreamingResponse:
    body = await read_body(request)
    headers = {"content-type": "application/json"}
    if key := request.headers.get(API_KEY_HEADER):
        headers["authorization"] = f"Bearer {key}"
    async with contextlib.AsyncExitStack() as cleanup:
        # The address is the fleet's own listener on this machine, and its certificate is for the name that clients use.
        session = await cleanup.enter_async_context(client.open_session(tls=False))
        try:
            reply = await session.post(
                f"{public_url}/v1/chat/completions", data=body, headers=headers, timeout=_TIMEOUT, allow_redirects=False
            )
        except client.FAILURES as error:
            raise HTTPException(502, f"the public port did not answer: {client.describe(error)}") from None
        passed = {name: reply.headers[name] for name in _PASSED_HEADERS if name in reply.headers}
        # Whatever an engine sends must not run as a page of this origin.
        passed |= {"content-security-policy": "sandbox", "x-content-type-options": "nosniff"}
        return StreamingResponse(_chunks(reply, cleanup.pop_all()), reply.status, passed)


async def _chunks(reply: aiohttp.ClientResponse, cleanup: contextlib.AsyncExitStack) -> AsyncIterator[bytes]:
    async with cleanup, reply:
        try:
            async for chunk in reply.content.iter_any():
                yield chunk
        except client.FAILURES as error:
            message = f"The reply broke off: {client.describe(error)}"
            yield b"\n\ndata: %b\n\n" % msgspec.json.encode({"error": {"message": message}})
