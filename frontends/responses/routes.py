"""The routes of the Responses API."""

import asyncio
import contextlib
import secrets
import time
from functools import partial

from msgspec.json import encode
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from frontends.api.completions import CHAT
from frontends.api.errors import ApiError
from frontends.api.usage import UNREPORTED
from frontends.http.headers import without_prefixed
from frontends.http.messages import JSON_HEADERS
from frontends.proxy.proxy import Proxy
from frontends.proxy.topology import ModelNotListedYet
from frontends.responses.builder import ResponseBuilder
from frontends.responses.history import History
from frontends.responses.items import read_input, too_large, unsupported
from frontends.responses.request import chat_request, new_response, read_request
from frontends.responses.run import Run
from frontends.responses.runs import Runs
from frontends.routes.handlers import (
    Paging,
    json_response,
    listing,
    not_found,
    proxy_request_of,
)
from frontends.store.store import Record, Store

ROUTE = "/v1/responses"
# Background responses hold no connection, so nothing else bounds them.
_MAX_RUNS = 8192
_UNSUPPORTED_ROUTES = {
    "input_tokens": "Each response's `usage` has the count.",
    "compact": "Ask the model for a summary, and send that in place of the earlier turns.",
}


def routes(proxy: Proxy, store: Store, runs: Runs, max_body_bytes: int) -> list[Route]:
    api = _Responses(proxy, store, runs, max_body_bytes)
    return [
        Route(ROUTE, api.create, methods=["POST"]),
        *(Route(f"{ROUTE}/{name}", partial(_refuse, name), methods=["POST"]) for name in _UNSUPPORTED_ROUTES),
        Route(ROUTE + "/{id}", api.retrieve, methods=["GET"]),
        Route(ROUTE + "/{id}", api.delete, methods=["DELETE"]),
        Route(ROUTE + "/{id}/cancel", api.cancel, methods=["POST"]),
        Route(ROUTE + "/{id}/input_items", api.input_items, methods=["GET"]),
    ]


async def _refuse(name: str, _: Request) -> Response:
    message = f"{ROUTE}/{name} is not supported. {_UNSUPPORTED_ROUTES[name]}"
    raise ApiError(404, message, code="unsupported_route")


class _Responses:
    def __init__(self, proxy: Proxy, store: Store, runs: Runs, max_body_bytes: int) -> None:
        self._proxy = proxy
        self._store = store
        self._runs = runs
        self._max_body_bytes = max_body_bytes

    async def create(self, request: Request) -> Response:
        try:
            self._runs.start(await self._prepare(request))
        except ApiError as error:  # The proxy counts the requests that reach it.
            self._proxy.telemetry.meters[""].count(ROUTE, error.status, 0, UNREPORTED)
            raise
        return Response()  # Never sent: the run has taken the client over.

    async def retrieve(self, request: Request) -> Response:
        if request.query_params.get("stream", "").lower() == "true":
            raise unsupported("stream", "replaying the events of a stored response")
        return json_response(encode((await self._find(request)).read_body()))

    async def delete(self, request: Request) -> Response:
        record = await self._find(request)
        await self._store.delete(record)
        return json_response(encode({"id": record.id, "object": "response", "deleted": True}))

    async def cancel(self, request: Request) -> Response:
        record = await self._find(request)
        response = record.read_body()
        if not response["background"]:
            raise ApiError(
                400, "Only a response created with `background` can be cancelled; hang up to stop any other."
            )
        if record.running:
            await self._store.finish(record, encode(response | {"status": "cancelled"}))
            response = (await self._find(request)).read_body()  # It may have ended otherwise just before.
        return json_response(encode(response))

    async def input_items(self, request: Request) -> Response:
        paging = Paging.of(request, default_limit=20)
        items = (await self._find(request, with_input=True)).read_input()[:: 1 if paging.ascending else -1]
        if paging.after:
            # The last match, so that paging ends even if a client gave two items one id.
            places = [place for place, item in enumerate(items) if item["id"] == paging.after]
            if not places:
                raise not_found("item", paging.after, "after")
            items = items[places[-1] + 1 :]
        return listing(items[: paging.limit], len(items) > paging.limit)

    async def _find(self, request: Request, *, with_input: bool = False) -> Record:
        history = History(self._store, proxy_request_of(request).tenant)
        return await history.require(request.path_params["id"], with_input=with_input)

    def _model(self, name: str | None) -> str:
        """The model that a response names until a worker has answered. Raises `ApiError`."""
        with contextlib.suppress(ModelNotListedYet):
            return self._proxy.topology.resolve(name).name
        return name or ""

    async def _prepare(self, request: Request) -> Run:
        """The work that grows with the conversation is done on a thread, so that other streams go on."""
        proxy_request = proxy_request_of(request)
        asked, options = await asyncio.to_thread(read_request, proxy_request.body)
        if asked.background and len(self._runs) >= _MAX_RUNS:
            raise ApiError(429, "Too many background responses are running.", code="overloaded", retry_after=1)
        if proxy_request.rules:
            proxy_request.rules.check(asked.model, self._proxy.topology)
        model = self._model(asked.model)
        response_id = f"resp_{secrets.token_hex(16)}"
        limit = self._max_body_bytes
        history = History(self._store, proxy_request.tenant)
        given = await asyncio.to_thread(read_input, [] if asked.input is None else asked.input, response_id)
        items = await history.resolve_references(given, limit)
        parent, earlier = await history.up_to(asked.previous_response_id) if asked.previous_response_id else (None, [])
        chat, toolbox = await asyncio.to_thread(chat_request, asked, options, [*earlier, *items])
        body = encode(chat | {"model": asked.model or model})
        if len(body) > limit:
            raise too_large(limit)
        # The content type is replaced, because clients such as curl label their JSON as a form.
        headers = without_prefixed(proxy_request.headers, (b"content-type:",)) + JSON_HEADERS
        as_chat = replace(
            proxy_request, endpoint=CHAT, route=ROUTE, path=CHAT.path, query=b"", headers=headers, body=body
        )
        response = new_response(asked, response_id, model, time.time())
        record = None
        if asked.store:
            record = Record(
                "response", proxy_request.tenant, response_id, encode(response), parent=parent, input=encode(items)
            )
        builder = ResponseBuilder(response, toolbox, streaming=asked.stream)
        open_exchange = partial(self._proxy.open, as_chat)
        count_failure = partial(self._proxy.telemetry.count_refusal, replace(as_chat, path=ROUTE.encode(), body=b""))
        return Run(self._store, record, builder, open_exchange, request.scope["take_client"], count_failure)
