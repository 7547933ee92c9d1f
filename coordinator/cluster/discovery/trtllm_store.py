"""TensorRT-LLM's key-value store over HTTP, for workers whose `cluster_uri` is this fleet."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from coordinator.cluster.last_known import LastKnown
from coordinator.net.server import json_reply, read_body

_MAX_KEYS = 4096
_SWEEP_SECONDS = 1.0
_Ttl = Annotated[int, Meta(ge=-1, le=10**9)]


class _Set(Struct):
    key: Annotated[str, Meta(min_length=1, max_length=1024)]
    value: Annotated[str, Meta(max_length=4096)] = ""
    ttl: _Ttl = -1
    overwrite_if_exists: bool = False


class _Query(Struct):
    key: str = ""
    ttl: _Ttl = -1
    key_prefix: str = ""
    keys_only: bool = False


class TrtllmStore:
    """A `Feed` whose keys are written over HTTP, and expire unless they are renewed."""

    def __init__(self, known: LastKnown, on_change: Callable[[], None]) -> None:
        self._known = known
        self._on_change = on_change
        # A key's value and its time to live, the oldest first. A new coordinator gives each its full time again.
        self._items = known.get("registrations", dict[str, tuple[str, int]]) or {}
        self._expiries = {key: _expiry(ttl) for key, (_, ttl) in self._items.items()}
        self.problem = ""
        self.tried = asyncio.Event()

    def under(self, prefix: str) -> dict[str, str]:
        return {key: value for key, (value, _) in self._items.items() if key.startswith(prefix)}

    async def run(self) -> None:
        self.tried.set()
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            for key in [key for key, expiry in self._expiries.items() if expiry <= time.monotonic()]:
                self._delete(key)

    def routes(self) -> list[Route]:
        def get_prefix(query: _Query) -> dict[str, str]:
            return {key: "" if query.keys_only else value for key, value in self.under(query.key_prefix).items()}

        return [
            Route("/set", self._set, methods=["POST"]),
            Route("/get", _queried(lambda query: self._items.get(query.key, (None,))[0])),
            Route("/expire", _queried(self._expire)),
            Route("/delete", _queried(lambda query: self._delete(query.key)), methods=["DELETE"]),
            Route("/get_prefix", _queried(get_prefix)),
        ]

    async def _set(self, request: Request) -> Response:
        _need_unix_socket(request)
        try:
            item = msgspec.json.decode(await read_body(request), type=_Set)
        except (ValueError, RecursionError) as error:
            raise HTTPException(400, str(error)[:300]) from None
        if item.key in self._items and not item.overwrite_if_exists:
            return _result(False)
        if item.key not in self._items and len(self._items) >= _MAX_KEYS:
            raise HTTPException(507, f"the store holds {_MAX_KEYS} keys, which is its limit")
        self._items[item.key] = item.value, item.ttl
        self._expiries[item.key] = _expiry(item.ttl)
        self._changed()
        return _result(True)

    def _expire(self, query: _Query) -> bool:
        if query.key in self._items:
            self._expiries[query.key] = _expiry(query.ttl)
        return query.key in self._items

    def _delete(self, key: str) -> bool:
        if key not in self._items:
            return False
        del self._items[key], self._expiries[key]
        self._changed()
        return True

    def _changed(self) -> None:
        self._known.put("registrations", self._items)
        self._on_change()


def _expiry(ttl: int) -> float:
    return math.inf if ttl < 0 else time.monotonic() + ttl


def _result(result: object) -> Response:
    return json_reply({"result": result}, 200 if result else 400)


def _need_unix_socket(request: Request) -> None:
    """Takes only calls that frontends relay. On the TCP port, any web page could send the GET that expires a worker."""
    if request.client:
        raise HTTPException(404, "workers register on the fleet's public port")


def _queried(answer: Callable[[_Query], object]) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        _need_unix_socket(request)
        try:
            query = msgspec.convert(dict(request.query_params), _Query, strict=False)
        except ValueError as error:
            raise HTTPException(400, str(error)[:300]) from None
        return _result(answer(query))

    return endpoint
