"""The routes off the hot path."""

from collections.abc import Sequence

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route
from starlette.types import Lifespan

from frontends.api.errors import ApiError
from frontends.http import json_body
from frontends.http.headers import lines_of
from frontends.proxy.topology import TopologyView
from frontends.routes.handlers import reply_response


def create_app(topology: TopologyView, more_routes: Sequence[BaseRoute], lifespan: Lifespan[Starlette]) -> Starlette:
    async def health(_: Request) -> Response:
        ready = topology.current.ready
        return JSONResponse({"ready": ready}, 200 if ready else 503)

    async def models(_: Request) -> Response:
        listing = {"object": "list", "data": [msgspec.Raw(_card(topology, name)) for name in topology.names()]}
        return Response(msgspec.json.encode(listing), media_type="application/json")

    async def model(request: Request) -> Response:
        name = request.path_params["name"]
        served = topology.resolve(name)
        return Response(_card(topology, name or served.name), media_type="application/json")

    routes = [Route("/health", health), Route("/v1/models", models), Route("/v1/models/{name:path}", model)]
    handlers = {ApiError: _render_error, HTTPException: _render_error}
    app = Starlette(routes=[*routes, *more_routes], exception_handlers=handlers, lifespan=lifespan)
    app.router.redirect_slashes = False
    return app


def _card(topology: TopologyView, name: str) -> bytes:
    served = topology.aliases.get(name, name)
    card = topology.current.model_cards.get(served) or b'{"object":"model","created":0,"owned_by":"fleet"}'
    return json_body.edit(card, {"id": name})


async def _render_error(request: Request, error: Exception) -> Response:
    headers = b""
    if isinstance(error, HTTPException):
        headers = lines_of((name.lower().encode(), value.encode()) for name, value in (error.headers or {}).items())
        place = f"{request.method} {request.scope['path'][:200]}"
        hint = " To relay another of an engine's routes, add it to `relay.extra_routes`." * (error.status_code == 404)
        error = ApiError(error.status_code, f"{error.detail}: {place}.{hint}")
    assert isinstance(error, ApiError)
    return reply_response(error.reply(headers))
