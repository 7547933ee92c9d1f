"""`/select`, `/first_token`, `/finish` and `/renew` in msgpack, for callers that are not frontends.

Their reservations belong to no connection, so each has a lease instead.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal, TypeVar

import msgpack
import msgspec
from msgspec import Meta, Struct
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from coordinator.core.coordinator import Coordinator
from coordinator.net.server import read_body
from ipc.generation.messages import PROXY_SOCKET
from ipc.link import Finish, Outcome, Refused, Select, Selected
from ipc.routing_key import RoutingKey
from ipc.snowflake import IdGenerator
from ipc.workers import DECODE, PREFILL, Role

LEASE_SECONDS = 180
_MEDIA_TYPE = "application/msgpack"
_ROLES: dict[str, Role] = {"any": "any", "context": PREFILL, "ctx": PREFILL, "generation": DECODE, "gen": DECODE}

_RoleName = Literal["any", "context", "ctx", "generation", "gen"]
_Unsigned = Annotated[int, Meta(ge=0)]  # msgpack itself ends at 64 bits
T = TypeVar("T")


class _Key(Struct):
    num_tokens: Annotated[int, Meta(ge=0, lt=2**40)] | None = None
    block_hashes: list[_Unsigned] | None = None
    conversation_id: Annotated[str, Meta(max_length=4096)] | None = None


class _Select(Struct):
    role: _RoleName
    routing_key: _Key | None
    model: str | None = None
    req_id: _Unsigned | None = None
    exclude_server: str | None = None


class _Reservation(Struct):
    role: _RoleName
    req_id: _Unsigned
    success: bool = True


class ReservationRoutes:
    """Passes these calls to the router, all in one session."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._router = coordinator.router
        self._session = self._router.open(self._deliver, lease=LEASE_SECONDS)
        self._waiting: dict[tuple[int, Role], asyncio.Future[Selected | Refused | None]] = {}
        child = coordinator.child
        self._proxy_url = f"ipc://{child.run_dir.path / PROXY_SOCKET}"
        self._ids = IdGenerator(child.boot.node, child.boot.shard, child.counters.id_high_water)

    def routes(self) -> list[Route]:
        return [
            _route("/select", _Select, self._select),
            _route("/first_token", _Reservation, self._first_token),
            _route("/finish", _Reservation, self._finish),
            _route("/renew", _Reservation, self._renew),
        ]

    async def _select(self, call: _Select, request: Request) -> dict[str, Any]:
        await self._coordinator.gate.opened.wait()
        key = call.routing_key or _Key()
        select = Select(
            self._ids.next_id() if call.req_id is None else call.req_id,
            _ROLES[call.role],
            0,
            self._model(call.model),
            RoutingKey(key.num_tokens or 0, key.block_hashes or [], key.conversation_id),
            exclude=(call.exclude_server,) if call.exclude_server else (),
        )
        self._end_wait(select.req_id, select.role)
        answer = self._router.select(self._session, select, time.monotonic()) or await self._wait(select, request)
        if isinstance(answer, Refused):
            retry = {"retry-after": str(answer.retry_after)} if answer.retry_after else None
            raise HTTPException(answer.reason.status, answer.message, retry)
        record = self._coordinator.registry.records.get(answer.worker)
        spec = record.worker.spec if record else None
        info = {
            "url": spec and (spec.url or self._proxy_url),
            "dp_rank": spec and spec.dp_rank,
            "kind": spec and spec.kind,
            "role": spec and spec.role,
            "match_length": answer.cached_tokens,
            "num_tokens": select.key.num_tokens,
        }
        return {"server": answer.worker, "req_id": select.req_id, "info": info}

    def _model(self, name: str | None) -> str:
        known = self._coordinator.topology.model_cards
        if not known:
            raise HTTPException(503, self._coordinator.readiness.summary)
        if name is None and len(known) == 1:
            return next(iter(known))
        if name is None:
            raise HTTPException(400, f"`model` is needed, as there are several: {', '.join(known)}")
        if (model := self._coordinator.settings.aliases.get(name, name)) not in known:
            raise HTTPException(503, f"no worker serves {name[:200]!r}; the models are: {', '.join(known)}")
        return model

    async def _wait(self, select: Select, request: Request) -> Selected | Refused:
        """Waits in the admission queue, which bounds the wait. A caller that hangs up leaves the queue."""
        name = select.req_id, select.role
        waiter = self._waiting[name] = asyncio.Future[Selected | Refused | None]()

        def hung_up(watch: "asyncio.Task[Any]") -> None:
            if self._waiting.get(name) is waiter:
                self._release(*name, Outcome.CANCELLED)

        watch = asyncio.ensure_future(request.receive())
        watch.add_done_callback(hung_up)
        try:
            if answer := await waiter:
                return answer
            raise HTTPException(409, "a later call finished or replaced this selection while it waited")
        finally:
            watch.cancel()

    def _deliver(self, answer: Selected | Refused) -> None:
        self._end_wait(answer.req_id, answer.role, answer)

    def _end_wait(self, req_id: int, role: Role, answer: Selected | Refused | None = None) -> None:
        if (waiter := self._waiting.pop((req_id, role), None)) and not waiter.done():
            waiter.set_result(answer)

    def _release(self, req_id: int, role: Role, outcome: Outcome) -> None:
        self._end_wait(req_id, role)
        self._router.finish(self._session, Finish(req_id, role, outcome), time.monotonic())

    async def _first_token(self, call: _Reservation, request: Request) -> dict[str, Any]:
        self._router.first_token(self._session, call.req_id, _ROLES[call.role], time.monotonic())
        return {}

    async def _finish(self, call: _Reservation, request: Request) -> dict[str, Any]:
        # `success: false` covers a 4xx and a hang-up too, so it does not count against the worker's health.
        self._release(call.req_id, _ROLES[call.role], Outcome.OK if call.success else Outcome.CANCELLED)
        return {}

    async def _renew(self, call: _Reservation, request: Request) -> dict[str, Any]:
        if not self._router.renew(self._session, call.req_id, _ROLES[call.role], time.monotonic()):
            raise HTTPException(503, f"there is no reservation {call.req_id} in the role {call.role}")
        return {}


def _route(path: str, body_type: type[T], handler: Callable[[T, Request], Awaitable[dict[str, Any]]]) -> Route:
    async def endpoint(request: Request) -> Response:
        try:
            try:
                call = msgspec.convert(msgpack.unpackb(await read_body(request), strict_map_key=False), body_type)
            except (ValueError, TypeError, RecursionError) as error:
                raise HTTPException(
                    400, f"malformed msgpack body: {str(error)[:300] or type(error).__name__}"
                ) from None
            return Response(msgpack.packb(await handler(call, request)), media_type=_MEDIA_TYPE)
        except HTTPException as error:
            body = msgpack.packb({"error": error.detail})
            return Response(body, error.status_code, error.headers, _MEDIA_TYPE)

    return Route(path, endpoint, methods=["POST"])
