"""Restart, load, unload and a process's log. This node's supervisor does the work, as it does for `fleetctl`."""

import asyncio
import contextlib
import re
from concurrent.futures import ThreadPoolExecutor

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from coordinator.core.coordinator import Coordinator
from coordinator.net.server import json_reply
from ipc import control
from ipc.log_files import LogReader
from ipc.rundir import SUPERVISOR_SOCKET
from ipc.wire import FrameReader, frame

_DEFAULT_LINES = 200
_MAX_LINES = 10_000
_DISK_SECONDS = 5


class ProcessRoutes:
    """Each change answers once it has had its effect."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._thread = ThreadPoolExecutor(1, "logs")  # Its own, so that a stuck disk holds up only logs.

    def routes(self) -> list[Route]:
        # A model's name may hold slashes.
        return [
            Route("/processes/{name:path}/restart", self._restart, methods=["POST"]),
            Route("/processes/{name:path}/log", self._log),
            Route("/models/{name:path}/load", self._load, methods=["POST"]),
            Route("/models/{name:path}/unload", self._unload, methods=["POST"]),
        ]

    async def _restart(self, request: Request) -> Response:
        name = request.path_params["name"]
        # This process cannot outlast its own restart, so it answers once that has begun.
        is_own = name == self._coordinator.child.boot.name
        await self._call(control.RestartProcess(name, wait=not is_own))
        return json_reply({}, 202 if is_own else 200)

    async def _load(self, request: Request) -> Response:
        await self._call(control.LoadModel(request.path_params["name"]))
        return json_reply({})

    async def _unload(self, request: Request) -> Response:
        await self._call(control.UnloadModel(request.path_params["name"]))
        return json_reply({})

    async def _log(self, request: Request) -> Response:
        count = request.query_params.get("lines", str(_DEFAULT_LINES))
        if not re.fullmatch(r"[0-9]{1,5}", count) or not 1 <= int(count) <= _MAX_LINES:
            raise HTTPException(400, f"`lines` must be a number from 1 to {_MAX_LINES}")
        logs = (await self._call(control.FindLogs(request.path_params["name"]))).logs
        assert logs
        reading = asyncio.wrap_future(self._thread.submit(_last_lines, logs, int(count)))
        try:
            lines = await asyncio.wait_for(reading, _DISK_SECONDS)
        except OSError as error:
            cause = error.strerror or f"the disk did not answer within {_DISK_SECONDS} s"
            raise HTTPException(503, f"the log cannot be read: {cause}") from None
        return json_reply({"lines": lines} | ({"warning": logs.problem} if logs.problem else {}))

    async def _call(self, call: control.ControlRequest) -> control.ControlResult:
        if self._coordinator.process_table.supervisor is None:
            raise HTTPException(501, control.EARLIER_RELEASE)
        try:
            result = await _ask(self._coordinator.child.run_dir.socket_path(SUPERVISOR_SOCKET), call)
        except OSError:
            raise HTTPException(503, "the supervisor did not answer") from None
        if result.error:
            raise HTTPException(404 if result.is_unknown_name else 409, result.error)
        return result


async def _ask(path: str, call: control.ControlRequest) -> control.ControlResult:
    frames = FrameReader[control.ControlReply](control.ControlReply)
    reader, writer = await asyncio.open_unix_connection(path)
    with contextlib.closing(writer):
        writer.write(frame(call))
        while data := await asyncio.wait_for(reader.read(2**16), control.SILENCE_SECONDS):
            for answer in frames.feed(data):
                if isinstance(answer, control.ControlResult):
                    return answer
    raise ConnectionResetError


def _last_lines(logs: control.FoundLogs, count: int) -> list[str]:
    with contextlib.closing(LogReader(logs.directory, logs.names)) as reader:
        return reader.read(count)
