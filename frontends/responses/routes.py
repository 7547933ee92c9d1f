"""The routes of the Responses API."""

import asyncio
import secrets
import time
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from msgspec.json import encode
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Send

from frontends.api.errors import ApiError
from frontends.api.usage import UNREPORTED
from frontends.http.headers import pairs
from frontends.proxy import inprocess
from frontends.proxy.ports import CHAT, JSON_HEADERS, SSE_HEADERS, ProxyRequest
from frontends.responses.history import History
from frontends.responses.items import chat_messages, read_input, too_large, unsupported
from frontends.responses.request import CreateRequest, new_response, read_request
from frontends.responses.run import Run
from frontends.responses.runs import Runs
from frontends.routes.handlers import (
    CallbackResponse,
    Paging,
    json_response,
    listing,
    not_found,
    proxy_request_of,
    send_stream,
)
from frontends.store.store import Record, Store

if TYPE_CHECKING:
    from frontends.process.wiring import Services

ROUTE = "/v1/responses"
# Background responses hold no connection, so nothing else bounds them.
_MAX_RUNS = 8192


def routes(services: "Services", store: Store, runs: Runs) -> list[Route]:
    api = _Responses(services, store, runs)
    return [
        Route(ROUTE, api.create, methods=["POST"]),
        Route(ROUTE + "/{id}", api.retrieve, methods=["GET"]),
        Route(ROUTE + "/{id}", api.delete, methods=["DELETE"]),
        Route(ROUTE + "/{id}/cancel", api.cancel, methods=["POST"]),
        Route(ROUTE + "/{id}/input_items", api.input_items, methods=["GET"]),
    ]


class _Responses:
    def __init__(self, services: "Services", store: Store, runs: Runs) -> None:
        self._services = services
        self._store = store
        self._runs = runs

    async def create(self, request: Request) -> Response:
        try:
            asked, run = await self._prepare(proxy_request_of(request))
        except ApiError as error:  # The lifecycle counts the requests that reach it.
            self._services.meters[""].count(ROUTE, error.status, 0, UNREPORTED)
            raise
        queued = run.response | {"status": "queued"}

        async def write_events(send: Send) -> None:
            try:
                await send_stream(
                    send, 200, SSE_HEADERS + b"x-accel-buffering: no\r\n" + run.worker_header, run.events()
                )
            finally:
                run.client_left()

        self._runs.start(run)
        try:
            await run.answerable.wait()
        except BaseException:
            run.client_left()
            raise
        if run.refusal:
            return json_response(run.refusal.body, run.refusal.status, run.refusal.headers)
        if asked.stream:
            return CallbackResponse(write_events)
        return json_response(
            encode(queued if asked.background else run.response), 200, JSON_HEADERS + run.worker_header
        )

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

    async def _prepare(self, call: ProxyRequest) -> tuple[CreateRequest, Run]:
        """The work that grows with the conversation is done on a thread, so that other streams go on."""
        asked, chat = await asyncio.to_thread(read_request, call.body)
        if asked.background and len(self._runs) >= _MAX_RUNS:
            raise ApiError(429, "Too many background responses are running.", code="overloaded", retry_after=1)
        model = self._services.view.resolve(asked.model).name
        response_id = f"resp_{secrets.token_hex(16)}"
        limit = self._services.settings.http.max_body_bytes
        history = History(self._store, call.tenant)
        given = await asyncio.to_thread(read_input, [] if asked.input is None else asked.input, response_id)
        items = await history.resolve_references(given, limit)
        parent, earlier = await history.up_to(asked.previous_response_id) if asked.previous_response_id else (None, [])
        messages = await asyncio.to_thread(chat_messages, asked.instructions, [*earlier, *items])
        body = encode(chat | {"model": model, "messages": messages})
        if len(body) > limit:
            raise too_large(limit)
        # Clients such as curl call their JSON a form, and this body is ours.
        headers = b"".join(b"%b: %b\r\n" % pair for pair in pairs(call.headers) if pair[0] != b"content-type")
        chat_call = replace(call, path=CHAT, query=b"", headers=headers + JSON_HEADERS, body=body)
        response = new_response(asked, response_id, model, time.time())
        record = None
        if asked.store:
            record = Record("response", call.tenant, response_id, encode(response), parent=parent, input=encode(items))
        relay = partial(inprocess.relay, self._services, chat_call, ROUTE)
        return asked, Run(self._store, record, response, relay, stream=asked.stream)
