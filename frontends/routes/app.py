"""The routes off the hot path."""

from collections.abc import Sequence
from functools import partial

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route
from starlette.types import Lifespan

from frontends.api.errors import ApiError
from frontends.api.messages.endpoint import MESSAGES
from frontends.api.messages.models import anthropic_card
from frontends.http import json_body
from frontends.http.headers import lines_of
from frontends.proxy.stats import Telemetry
from frontends.proxy.topology import TopologyView
from frontends.routes.handlers import proxy_request_of, reply_response

_DEFAULT_CARD = b'{"object":"model","created":0,"owned_by":"fleet"}'


def create_app(
    topology: TopologyView, telemetry: Telemetry, more_routes: Sequence[BaseRoute], lifespan: Lifespan[Starlette]
) -> Starlette:
    async def health(_: Request) -> Response:
        ready = topology.current.ready
        return JSONResponse({"ready": ready}, 200 if ready else 503)

    async def models(request: Request) -> Response:
        rules = proxy_request_of(request).rules
        names = [name for name in topology.names() if not rules or rules.may_ask_for(name, topology)]
        listing: dict[str, object] = {"object": "list", "data": [msgspec.Raw(card(request, name)) for name in names]}
        if _is_anthropic(request):
            listing |= {"first_id": next(iter(names), None), "last_id": next(reversed(names), None), "has_more": False}
        return Response(msgspec.json.encode(listing), media_type="application/json")

    async def model(request: Request) -> Response:
        name = request.path_params["name"]
        if rules := proxy_request_of(request).rules:
            rules.check(name, topology)
        served = topology.resolve(name)
        return Response(card(request, name or served.name), media_type="application/json")

    def card(request: Request, name: str) -> bytes:
        served = topology.resolve(name)
        engine_card = topology.current.model_cards.get(served.name) or _DEFAULT_CARD
        openai_card = json_body.edit(engine_card, {"id": name, "state": served.status.state})
        return anthropic_card(openai_card) if _is_anthropic(request) else openai_card

    routes = [Route("/health", health), Route("/v1/models", models), Route("/v1/models/{name:path}", model)]
    handlers = dict.fromkeys((ApiError, HTTPException), partial(_render_error, telemetry))
    app = Starlette(routes=[*routes, *more_routes], exception_handlers=handlers, lifespan=lifespan)
    app.router.redirect_slashes = False
    return app


def _is_anthropic(request: Request) -> bool:
    """Both APIs have /v1/models, and only Anthropic's clients send this header."""
    return "anthropic-version" in request.headers


async def _render_error(telemetry: Telemetry, request: Request, error: Exception) -> Response:
    headers = b""
    if isinstance(error, HTTPException):
        headers = lines_of((name.lower().encode(), value.encode()) for name, value in (error.headers or {}).items())
        place = f"{request.method} {request.scope['path'][:200]}"
        hint = " To relay another of an engine's routes, add it to `relay.extra_routes`." * (error.status_code == 404)
        error = ApiError(error.status_code, f"{error.detail}: {place}.{hint}")
    assert isinstance(error, ApiError)
    reply = error.reply(headers)
    telemetry.count_refusal(proxy_request_of(request), reply)
    return reply_response(MESSAGES.error_reply(reply) if _is_anthropic(request) else reply)
