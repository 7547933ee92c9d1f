"""Select/finish pairs per second of the coordinator's CPU time: `python -m fleet.bench.coordinator`.

It starts a real fleet before stub engines, and then takes the part of a frontend on the link.
"""

import contextlib
import random
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import click
import psutil

from fleet.cli.connect import coordinator_call
from ipc.link import Declare, Finish, Outcome, Select, Selected, ToFrontend, upgrade_request
from ipc.routing_key import RoutingKey, namespace, text_key
from ipc.rundir import COORDINATOR_SOCKET, RunDir
from ipc.wire import FrameReader, frame

_MODEL = "stub"
_PROMPT_BYTES = 1024
_SYSTEM_PROMPTS = 16  # Each prompt starts with one of these, and its second half is its own.
_IN_FLIGHT = 256
_START_SECONDS = 60


class _StubEngine(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"data": [{"id": "%b"}]}' % _MODEL.encode())

    def log_message(self, *_: object) -> None:
        pass


@contextlib.contextmanager
def _fleet(workers: int, policy: str) -> Iterator[tuple[RunDir, psutil.Process]]:
    with tempfile.TemporaryDirectory() as folder, ThreadingHTTPServer(("127.0.0.1", 0), _StubEngine) as engines:
        engines.socket.listen(workers)
        threading.Thread(target=engines.serve_forever, daemon=True).start()
        run_dir = RunDir(f"{folder}/run")
        command = [sys.executable, "-c", "from fleet.cli.main import main; main()", "up", f"--policy={policy}"]
        command += ["--http-workers=1", "--port=0", "--coordinator-port=0", f"--run-dir={run_dir.path}"]
        command += [f"--upstream=127.0.0.1:{engines.server_port}/{number}" for number in range(workers)]
        with open(f"{folder}/log", "w+") as log, subprocess.Popen(command, stdout=log, stderr=log) as fleet:
            try:
                deadline = time.monotonic() + _START_SECONDS
                while not (pid := _ready_coordinator(run_dir)):
                    if fleet.poll() is not None or time.monotonic() > deadline:
                        log.seek(0)
                        raise click.ClickException(f"the fleet did not start:\n{log.read()}")
                    time.sleep(0.2)
                yield run_dir, psutil.Process(pid)
            finally:
                fleet.terminate()
                engines.shutdown()


def _ready_coordinator(run_dir: RunDir) -> int | None:
    with contextlib.suppress(click.ClickException):
        status = coordinator_call(run_dir, "GET", "/status")
        if status["ready"] and all(worker["state"] == "healthy" for worker in status["workers"]):
            return next(int(process["pid"]) for process in status["processes"] if process["role"] == "coordinator")
    return None


def _keys(seed: int) -> Iterator[RoutingKey]:
    draw, half = random.Random(seed), _PROMPT_BYTES // 2
    openings, start = [draw.randbytes(half) for _ in range(_SYSTEM_PROMPTS)], namespace(_MODEL)
    while True:
        yield text_key(start, memoryview(draw.choice(openings) + draw.randbytes(half)))


def _frames(pairs: int, batch: int) -> list[bytes]:
    """Each has `batch` selections, and as many finishes of earlier ones."""
    keys, running, frames = _keys(batch), deque[int](), []
    for first in range(0, pairs, batch):
        messages: list[Select | Finish] = []
        for req_id in range(2**60 + first, 2**60 + first + batch):
            if len(running) >= _IN_FLIGHT:
                messages.append(Finish(running.popleft(), "any", Outcome.OK, 256, 128, 16))
            messages.append(Select(req_id, "any", 0, _MODEL, next(keys), stream=False))
            running.append(req_id)
        frames.append(frame(messages))
    return frames


def _measure(run_dir: RunDir, coordinator: psutil.Process, pairs: int, batch: int) -> float:
    frames, reader = _frames(pairs, batch), FrameReader[list[ToFrontend]](list[ToFrontend])
    with socket.socket(socket.AF_UNIX) as link:
        link.settimeout(30)
        link.connect(run_dir.socket_path(COORDINATOR_SOCKET))
        link.sendall(upgrade_request() + frame([Declare([])]))
        with link.makefile("rb", buffering=0) as head:
            while head.readline().strip():
                pass
        before = sum(coordinator.cpu_times()[:2])
        for data in frames:
            link.sendall(data)
            selected = 0
            while selected < batch:
                if not (received := link.recv(2**18)):
                    raise click.ClickException("the coordinator closed the link")
                selected += sum(type(answer) is Selected for answers in reader.feed(received) for answer in answers)
        return len(frames) * batch / (sum(coordinator.cpu_times()[:2]) - before)


@click.command()
@click.option("--workers", type=click.IntRange(1, 1024), default=8, show_default=True)
@click.option("--policy", default="cache_aware", show_default=True)
@click.option("--pairs", type=click.IntRange(10_000), default=100_000, show_default=True)
@click.option(
    "--batch", "batches", type=click.IntRange(1, 1024), multiple=True, default=(1, 8, 64), help="Selections to a frame."
)
def main(workers: int, policy: str, pairs: int, batches: tuple[int, ...]) -> None:
    """Measure select/finish pairs per second of the coordinator's CPU time, with 1 KB prompts."""
    with _fleet(workers, policy) as (run_dir, coordinator):
        for batch in batches:
            rate = _measure(run_dir, coordinator, pairs, batch)
            click.echo(f"{workers} workers, {policy}, {batch:4} to a frame: {rate:9,.0f} pairs/s ({1e6 / rate:.1f} us)")


if __name__ == "__main__":
    main()
