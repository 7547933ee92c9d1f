"""Image generation. Replies pass unchanged; the images that they link to are recorded on the way."""

import contextlib
import re
from collections.abc import AsyncIterator

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from frontends.api.endpoint import Endpoint
from frontends.jobs.owner import download, find_job
from frontends.proxy import inprocess
from frontends.proxy.proxy import Proxy
from frontends.routes.handlers import CallbackResponse, proxy_request_of, send_stream, to_endpoint
from frontends.store.database import StoreError
from frontends.store.store import Record, Store, is_valid_id

CONTENT = Endpoint("/v1/images/{id}/content")

# Matches `url` fields only: a link in an echoed prompt must not give its writer access to the image.
_LINK = re.compile(rb'"url"\s*:\s*"[^"]{0,1000}?/v1\\?/images\\?/([^"/\\]{1,200})\\?/content')
_LONGEST_LINK = 1300


class Images:
    def __init__(self, proxy: Proxy, store: Store) -> None:
        self._proxy = proxy
        self._store = store

    async def create(self, request: Request, endpoint: Endpoint) -> Response:
        proxy_request = to_endpoint(proxy_request_of(request), endpoint)

        async def write(send: Send) -> None:
            async with inprocess.relay(self._proxy, proxy_request) as reply:
                chunks = self._recording(reply, proxy_request.tenant) if reply.status == 200 else reply
                await send_stream(send, reply.status, reply.headers, chunks, reply.length)

        return CallbackResponse(write)

    async def content(self, request: Request) -> Response:
        return download(self._proxy, proxy_request_of(request), await find_job(self._store, "image", request), CONTENT)

    async def _recording(self, reply: inprocess.InProcessReply, tenant: str) -> AsyncIterator[bytes]:
        """Each link is stored before the client can see it. Inline images stream through and store nothing."""
        seen: set[str] = set()
        tail = b""
        async for chunk in reply:
            # A link may begin in the chunk before. Look there apart, since a chunk may be a whole large reply.
            links = _LINK.findall(tail + chunk[:_LONGEST_LINK]) + _LINK.findall(chunk)
            tail = (tail + chunk[-_LONGEST_LINK:])[-_LONGEST_LINK:]
            for name in {found.decode("latin-1") for found in links} - seen:
                seen.add(name)
                if reply.worker and is_valid_id(name):
                    await self._record(Record("image", tenant, name, b"{}", reply.worker, name))
            yield chunk

    async def _record(self, image: Record) -> None:
        with contextlib.suppress(StoreError):  # The reply still goes out; the download reports the fault.
            if not await self._store.add(image):  # Another worker has used the id; the link must give this image.
                if older := await self._store.get("image", image.tenant, image.id):
                    await self._store.delete(older)
                await self._store.add(image)
