"""The routes of the Responses API."""

import contextlib
import secrets
import time
from functools import partial

from msgspec import Struct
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
from frontends.memory.budget import Claim
from frontends.memory.offload import offload, offload_bytes
from frontends.proxy.proxy import Proxy
from frontends.proxy.request import ProxyRequest
from frontends.proxy.topology import ModelNotListedYet
from frontends.responses.builder import ResponseBuilder
from frontends.responses.history import History
from frontends.responses.items import unsupported
from frontends.responses.run import Run
from frontends.responses.runs import Runs
from frontends.responses.translation import Needs, Translated, read_new_response, translate
from frontends.routes.handlers import (
    Paging,
    json_response,
    listing,
    not_found,
    proxy_request_of,
)
from frontends.store.store import WRITE_COPIES, Record, Store, read_json

ROUTE = "/v1/responses"
# Background responses hold no connection, so the limit on descriptors does not bound them.
_MAX_RUNS = 8192
# A run holds the new response as a record, as fields, and in up to three events that wait for the stream to begin.
_RESPONSE_COPIES = 5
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
        record = await self._find(request)
        await _read_summary(request, record)  # A damaged record is an error, and no reply.
        return json_response(record.body)

    async def delete(self, request: Request) -> Response:
        record = await self._find(request)
        await self._store.delete(record)
        return json_response(encode({"id": record.id, "object": "response", "deleted": True}))

    async def cancel(self, request: Request) -> Response:
        record = await self._find(request)
        if not (await _read_summary(request, record)).background:
            raise ApiError(
                400, "Only a response created with `background` can be cancelled; hang up to stop any other."
            )
        if record.running:
            await self._store.finish(record, encode(read_new_response(record.body) | {"status": "cancelled"}))
            record = await self._find(request)  # It may have ended otherwise just before.
        return json_response(record.body)

    async def input_items(self, request: Request) -> Response:
        paging = Paging.of(request, default_limit=20)
        record = await self._find(request, with_input=True)
        claim = proxy_request_of(request).claim
        return json_response(await offload_bytes(partial(_page_of_input, record, paging), claim, record.input))

    async def _find(self, request: Request, *, with_input: bool = False) -> Record:
        proxy_request = proxy_request_of(request)
        history = History(self._store, proxy_request.tenant, proxy_request.claim)
        return await history.require(request.path_params["id"], with_input=with_input)

    def _model(self, request: ProxyRequest, name: str | None) -> str:
        """The model that a response names until a worker has answered. Raises `ApiError`."""
        if request.rules:
            request.rules.check(name, self._proxy.topology)
        with contextlib.suppress(ModelNotListedYet):
            return self._proxy.topology.resolve(name).name
        return name or ""

    async def _prepare(self, request: Request) -> Run:
        proxy_request = proxy_request_of(request)
        response_id = f"resp_{secrets.token_hex(16)}"
        translated, parent, (body, new_response, items) = await self._translate(proxy_request, response_id)
        response = read_new_response(new_response) | {"model": self._model(proxy_request, translated.model)}
        if response["background"] and len(self._runs) >= _MAX_RUNS:
            raise ApiError(429, "Too many background responses are running.", code="overloaded", retry_after=1)
        proxy_request.claim.shrink(len(proxy_request.body))  # It is freed when the handler returns.
        # The store copies the input whenever it writes the record, so also at the run's end.
        proxy_request.claim.require(_RESPONSE_COPIES * len(new_response) + WRITE_COPIES * len(items))
        record = None
        if response["store"]:
            record = Record("response", proxy_request.tenant, response_id, encode(response), parent=parent, input=items)
        builder = ResponseBuilder(response, translated.tools, streaming=translated.stream)
        claim = proxy_request.claim.transfer()
        as_chat = _as_chat(proxy_request, body, claim)
        open_exchange = partial(self._proxy.open, as_chat)
        count_failure = partial(self._proxy.telemetry.count_refusal, replace(as_chat, path=ROUTE.encode(), body=b""))
        return Run(self._store, record, builder, open_exchange, request.scope["take_client"], count_failure, claim)

    async def _translate(self, request: ProxyRequest, response_id: str) -> tuple[Translated, int | None, list[bytes]]:
        """What `translate` gives, with the serial of the response that this one continues."""
        work = partial(translate, request.body, response_id, time.time(), self._max_body_bytes)
        result, bulk = await offload(partial(work, None), Needs | Translated, request.claim, request.body)
        if isinstance(result, Translated):
            return result, None, bulk
        self._model(request, result.model)
        history_claim = Claim(request.claim.budget)
        try:
            stored = await History(self._store, request.tenant, history_claim).read(result)
            documents = (request.body, *stored.documents)
            result, bulk = await offload(partial(work, stored), Translated, request.claim, *documents)
        finally:
            history_claim.release()
        assert isinstance(result, Translated)
        return result, stored.turns[-1].serial if stored.turns else None, bulk


def _as_chat(request: ProxyRequest, body: bytes, claim: Claim) -> ProxyRequest:
    # The content type is replaced, because clients such as curl label their JSON as a form.
    headers = without_prefixed(request.headers, (b"content-type:",)) + JSON_HEADERS
    return replace(
        request, endpoint=CHAT, route=ROUTE, path=CHAT.path, query=b"", headers=headers, body=body, claim=claim
    )


class _Summary(Struct):
    background: bool


async def _read_summary(request: Request, record: Record) -> _Summary:
    claim = proxy_request_of(request).claim
    summary, _ = await offload(lambda: (read_json(record.body, _Summary), []), _Summary, claim, record.body)
    return summary


def _page_of_input(record: Record, paging: Paging) -> bytes:
    items = record.read_input()[:: 1 if paging.ascending else -1]
    if paging.after:
        # The last match, so that paging ends even if a client gave two items one id.
        places = [place for place, item in enumerate(items) if item["id"] == paging.after]
        if not places:
            raise not_found("item", paging.after, "after")
        items = items[places[-1] + 1 :]
    return listing(items[: paging.limit], len(items) > paging.limit)
