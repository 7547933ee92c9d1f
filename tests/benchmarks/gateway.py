"""Runs a gateway, ours or a peer's, from a command template, for as long as a benchmark needs it."""

import asyncio
import contextlib
import shlex
import socket
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import aiohttp
import psutil

MODEL = "bench-model"
_STOP_SECONDS = 10


class GatewayError(Exception):
    pass


def fleet_template(frontends: int) -> str:
    return (
        f"{shlex.quote(str(Path(sys.executable).with_name('fleetctl')))} up --http-workers {frontends} --port {{port}} "
        "--coordinator-port {admin} --run-dir {dir}/run --state-dir {dir}/state {upstream_flags}"
    )


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class Gateway:
    """The template's fields: {port}, {admin} (a second port), {dir} (a scratch folder), {urls}, {upstream_flags}.

    It is ready once it answers `ready_request`, a route and a body.
    """

    ready_request: tuple[str, object] = ("/v1/completions", {"model": MODEL, "prompt": "ready?", "max_tokens": 1})

    def __init__(
        self, template: str, upstreams: Sequence[str], api_key: str | None = None, start_seconds: float = 90
    ) -> None:
        self._template = template
        self._upstreams = upstreams
        self._start_seconds = start_seconds
        self._headers = {"authorization": f"Bearer {api_key}"} if api_key else None
        self.port, self.admin_port = free_ports(2)
        self.url = f"http://127.0.0.1:{self.port}"
        self.admin_url = f"http://127.0.0.1:{self.admin_port}"

    async def __aenter__(self) -> Self:
        async with contextlib.AsyncExitStack() as stack:
            self.directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fleet-bench-")))
            log = stack.enter_context((self.directory / "log").open("wb"))
            try:
                self._process = psutil.Popen(self._command(), stdout=log, stderr=log, start_new_session=True)
            except (OSError, ValueError, LookupError) as error:
                raise GatewayError(f"cannot run {self._template!r}: {error!r}") from None
            stack.push_async_callback(self._stop)
            await self._wait_until_ready()
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    def processes(self) -> list[psutil.Process]:
        try:
            return [self._process, *self._process.children(recursive=True)]
        except psutil.NoSuchProcess:
            return []

    def cpu_seconds(self) -> float:
        return sum(cpu_seconds(process.pid) for process in self.processes())

    def _command(self) -> list[str]:
        return shlex.split(
            self._template.format(
                port=self.port,
                admin=self.admin_port,
                dir=shlex.quote(str(self.directory)),
                urls=" ".join(self._upstreams),
                upstream_flags=" ".join(f"--upstream {url}" for url in self._upstreams),
            )
        )

    async def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + self._start_seconds
        route, body = self.ready_request
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(5), headers=self._headers) as session:
            while time.monotonic() < deadline and self._process.poll() is None:
                with contextlib.suppress(aiohttp.ClientError, OSError):
                    async with session.post(self.url + route, json=body) as reply:
                        await reply.read()
                        if reply.status == 200:
                            return
                await asyncio.sleep(0.1)
        output = (self.directory / "log").read_text(errors="replace")[-2000:]
        raise GatewayError(f"{self._template!r} never served a request:\n{output}")

    async def _stop(self) -> None:
        family = self.processes()
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process.terminate()
        _, left = await asyncio.to_thread(psutil.wait_procs, family, _STOP_SECONDS)
        for process in left:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def cpu_seconds(pid: int) -> float:
    """From the scheduler, which counts nanoseconds where `times` counts ticks."""
    return sum(int(stat.read_text().split()[0]) for stat in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9
