"""The routes that show single requests: `/perf_metrics`, `/failures` and `/explain`."""

import asyncio
import heapq
import re
import time
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, TypeVar

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from coordinator.monitoring.explanation import as_fleet_id, describe, explain, find_records
from coordinator.net.server import json_reply
from coordinator.routing.router import Router
from ipc.request_log import RequestLogReader

# On a cluster's standby, this key of a request's scope holds a function that makes a call to the leader.
ASK_LEADER = "ask_leader"
_MAX_LIMIT = 1024
_LEADER_SECONDS = 2

T = TypeVar("T")


class RequestRoutes:
    def __init__(self, router: Router, requests: RequestLogReader, thread: Executor) -> None:
        self._router = router
        self._requests = requests
        self._thread = thread

    def routes(self) -> list[Route]:
        return [
            Route("/perf_metrics", self._perf_metrics),
            Route("/failures", self._failures),
            Route("/explain/{id:path}", self._explain),
        ]

    async def _perf_metrics(self, request: Request) -> Response:
        limit = _limit(request)
        return json_reply(await self._off_loop(lambda: self._router.timelines(limit)))

    async def _failures(self, request: Request) -> Response:
        limit = _limit(request)
        cause = request.query_params.get("cause")

        def newest() -> list[dict[str, Any]]:
            records = (record for record in self._requests.failures() if cause in (None, record.cause))
            return [describe(record) for record in heapq.nlargest(limit, records, key=lambda record: record.id)]

        return json_reply({"failures": await self._off_loop(newest)})

    async def _explain(self, request: Request) -> Response:
        text = request.path_params["id"]
        if not text:
            raise HTTPException(400, "name a request by its x-request-id or its x-fleet-request-id")
        records = await self._off_loop(lambda: find_records(self._requests.records(), text))
        request_id = records[0].id if records else as_fleet_id(text)
        routing = None if request_id is None else await self._routing(request, request_id)
        if not (records or routing):
            raise HTTPException(404, f"request {text[:200]!r} is not among those that this node has had recently")
        if not records and routing and "phases" in routing:  # The leader has explained a request of another node's.
            return json_reply(routing)
        return json_reply(explain(records, routing, time.time()))

    async def _routing(self, request: Request, request_id: int) -> dict[str, Any] | None:
        if not (ask_leader := request.scope.get(ASK_LEADER)):
            return self._router.explain(request_id)
        try:
            async with asyncio.timeout(_LEADER_SECONDS):
                answer = await ask_leader("GET", f"/explain/{request_id}")
        except OSError:
            return None
        return dict(msgspec.json.decode(answer.body)) if answer.status == 200 else None

    async def _off_loop(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(work))


def _limit(request: Request) -> int:
    limit = request.query_params.get("limit", "256")
    if not re.fullmatch(r"[0-9]{1,4}", limit) or not 1 <= int(limit) <= _MAX_LIMIT:
        raise HTTPException(400, f"`limit` must be a number from 1 to {_MAX_LIMIT}")
    return int(limit)
