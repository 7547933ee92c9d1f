"""Routes of the coordinator that the public port serves too, for workers and tools that look for them there."""

from collections.abc import Sequence

import aiohttp
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from yarl import URL

from frontends.api.errors import ApiError
from ipc.addresses import is_loopback
from ipc.rundir import COORDINATOR_SOCKET, RunDir
from ipc.settings.cluster import REGISTRATION_PATHS

_TIMEOUT = aiohttp.ClientTimeout(total=5)
_MAX_BODY_BYTES = 2**16


def routes(run_dir: RunDir, paths: Sequence[str]) -> list[Route]:
    async def forward(request: Request) -> Response:
        path = request.scope["path"]
        body = await request.body()
        if path in REGISTRATION_PATHS:
            _refuse_web_pages(request)
        if len(body) > _MAX_BODY_BYTES:
            raise ApiError(413, f"The request body is over the limit of {_MAX_BODY_BYTES} bytes.", code="too_large")
        url = URL.build(scheme="http", host="fleet", path=path, query=request.query_params.multi_items())
        connector = aiohttp.UnixConnector(run_dir.socket_path(COORDINATOR_SOCKET))
        try:
            async with (
                aiohttp.ClientSession(connector=connector, timeout=_TIMEOUT) as session,
                session.request(request.method, url, data=body) as reply,
            ):
                return Response(await reply.read(), reply.status, media_type=reply.content_type)
        except (aiohttp.ClientError, OSError):
            if path in REGISTRATION_PATHS:
                raise ApiError(502, "The coordinator does not answer.", retry_after=1) from None
            return JSONResponse({"is_ready": False})

    return [Route(path, forward, methods=["GET", "POST", "DELETE"]) for path in paths]


def _refuse_web_pages(request: Request) -> None:
    """Loopback is all that guards these routes, and a page in a browser on this machine can reach loopback."""
    from_browser = "sec-fetch-site" in request.headers or "referer" in request.headers
    if from_browser or not is_loopback(request.url.hostname or ""):
        raise ApiError(403, "Workers register from programs on this machine, under a loopback address.")
