"""The routes that show the fleet: health, status, metrics, and the page with what it reads."""

import asyncio
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from coordinator.core.coordinator import Coordinator
from coordinator.monitoring import exposition, text_format
from coordinator.monitoring.chat import CHAT_PATH, relay_chat
from coordinator.monitoring.energy import read_energy
from coordinator.monitoring.history import Point
from coordinator.monitoring.page import page
from coordinator.monitoring.persistent_counter import PersistentCounter, Reading
from coordinator.monitoring.processes import measure_all
from coordinator.monitoring.recorder import Recorder
from coordinator.monitoring.request_routes import RequestRoutes
from coordinator.monitoring.snapshot import Snapshot
from coordinator.monitoring.status import status_document
from coordinator.monitoring.traffic import Totals
from coordinator.net.server import json_reply
from ipc.counters import CounterReader
from ipc.request_log import RequestLogReader
from ipc.rundir import CPU_FILE, ENERGY_FILE

ClusterStatus = Callable[[], dict[str, Any] | None]

_ENERGY_SECONDS = 30
# How long the event loop waits for the interpreter while the thread below has it. The default is 5 ms.
_SWITCH_SECONDS = 0.0001


class MonitoringRoutes:
    """Summing counters, reading `/proc` and rendering happen on a thread, so that selections go on."""

    def __init__(self, coordinator: Coordinator, cluster_status: ClusterStatus) -> None:
        self._coordinator = coordinator
        self._cluster_status = cluster_status
        self._counters = CounterReader(coordinator.child.boot.counters_fd)
        self._cpu = PersistentCounter(coordinator.child.run_dir.path / CPU_FILE)
        self._energy = PersistentCounter(coordinator.child.run_dir.path / ENERGY_FILE)
        self._thread = ThreadPoolExecutor(1, "monitoring")
        self._requests = RequestLogReader(coordinator.child.boot.counters_fd)
        self._recorder = Recorder(coordinator, self._counters, self._requests, self._thread)
        sys.setswitchinterval(_SWITCH_SECONDS)
        if read_energy():
            self._follow_energy()

    def routes(self) -> list[Route]:
        return [
            Route("/", self._page),
            Route("/health", self._health),
            Route("/status", self._status),
            Route("/metrics", self._metrics),
            Route("/history", self._history),
            Route("/events", self._events),
            Route(CHAT_PATH, self._chat, methods=["POST"]),
            Route("/token/check", self._check_token, methods=["POST"]),
            *RequestRoutes(self._coordinator.router, self._requests, self._thread).routes(),
        ]

    async def _page(self, request: Request) -> Response:
        return page()

    async def _health(self, request: Request) -> Response:
        # No cause is given, since anyone may ask and causes name the engines.
        ready = self._coordinator.state.ready
        return json_reply({"ready": ready}, 200 if ready else 503)

    async def _status(self, request: Request) -> Response:
        return json_reply(await self._off_loop(self._render_status))

    async def _metrics(self, request: Request) -> Response:
        return Response(await self._off_loop(self._render_metrics), media_type=text_format.CONTENT_TYPE)

    async def _history(self, request: Request) -> Response:
        try:
            since = float(request.query_params.get("since", "0"))
        except ValueError:
            raise HTTPException(400, "`since` must be a Unix time") from None
        points = [point for point in self._recorder.points if point.time > since]
        return json_reply({"columns": Point.__struct_fields__, "points": points})

    async def _events(self, request: Request) -> Response:
        return json_reply({"events": self._recorder.events[::-1]})

    async def _chat(self, request: Request) -> Response:
        return await relay_chat(request, self._coordinator.settings.public_url)

    async def _check_token(self, request: Request) -> Response:
        """Changes nothing. The access rules let a POST get here only with the admin token."""
        return json_reply({})

    async def _off_loop(self, render: Callable[[Snapshot], bytes]) -> bytes:
        snapshot = Snapshot.of(self._coordinator, self._cluster_status())
        return await asyncio.wrap_future(self._thread.submit(render, snapshot))

    def _totals(self, snapshot: Snapshot) -> Totals:
        return self._counters.read({p.shard for p in snapshot.process_table.processes if p.pid and p.shard is not None})

    def _render_status(self, snapshot: Snapshot) -> bytes:
        usages = measure_all(snapshot.process_table.processes)
        return msgspec.json.encode(status_document(snapshot, self._totals(snapshot), usages, self._recorder.recent()))

    def _render_metrics(self, snapshot: Snapshot) -> bytes:
        usages = measure_all(snapshot.process_table.processes)
        cpu_seconds = self._cpu.advance(
            Reading(process.name, f"{process.name}/{process.pid}", usage.cpu_seconds)
            for process, usage in zip(snapshot.process_table.processes, usages, strict=True)
            if usage
        )
        joules = self._energy.advance(read_energy())
        return exposition.render(snapshot, self._totals(snapshot), usages, cpu_seconds, joules)

    def _follow_energy(self) -> None:
        self._thread.submit(lambda: self._energy.advance(read_energy()))
        asyncio.get_running_loop().call_later(_ENERGY_SECONDS, self._follow_energy)
