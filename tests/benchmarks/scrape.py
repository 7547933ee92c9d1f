"""How long a selection takes while the coordinator's monitoring routes are read, in a fleet of 100 models.

A real fleet serves one model on each of 100 stand-in engines, and each of its frontends has served every model.
This process then links to the coordinator as one more frontend, and asks for a worker about once a millisecond.
Another process reads each route in turn. The selections that overlap no read are the baseline.
"""

# mypy: allow-untyped-calls

import contextlib
import http.client
import itertools
import selectors
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from http.server import ThreadingHTTPServer
from pathlib import Path

import click

from ipc.link import Finish, Selected
from ipc.rundir import COORDINATOR_SOCKET, RunDir
from tests.benchmarks.gateway import cpu_seconds
from tests.benchmarks.report import report
from tests.support.coordinator_process import Link
from tests.support.engine import Engine, Visit
from tests.support.fleet import Fleet, wait_until
from tests.support.http import COMPLETIONS, completion

MODELS = [f"organisation/model-{number}" for number in range(100)]
# The page polls all but the first.
ROUTES = ("/metrics", "/status", "/history", "/events", "/failures")
_PAUSE_SECONDS = 0.05  # between two reads
_SELECTION_GAP_SECONDS = 0.001

Span = tuple[float, float]  # a start and an end, on the monotonic clock that all processes share


@click.group(invoke_without_command=True, help=__doc__)
@click.option("--seconds", default=20.0, show_default=True)
@click.pass_context
def main(context: click.Context, seconds: float) -> None:
    if context.invoked_subcommand:
        return
    with _helper("engines") as engines, tempfile.TemporaryDirectory() as directory:
        assert engines.stdout
        config = {"upstreams": engines.stdout.readline().split()}
        # A `Fleet` prints its log when it stops.
        with contextlib.redirect_stdout(sys.stderr), Fleet(Path(directory), config=config) as fleet:
            _serve_every_model(fleet)
            costs = {route: _cost(fleet, route) for route in ROUTES}
            with _helper("read", fleet.admin_port, seconds) as reader:
                selections = list(_select(fleet, reader))
                assert reader.stdout
                reads = [(route, float(start), float(end)) for route, start, end in map(str.split, reader.stdout)]
    for route in ROUTES:
        spans = [(start, end) for name, start, end in reads if name == route]
        during = [selection for selection in selections if _overlaps(selection, spans)]
        report("scrape", route=route, reads=len(spans), **costs[route], **_delays(during))
    spans = [(start, end) for _, start, end in reads]
    report("scrape", route="none", **_delays([each for each in selections if not _overlaps(each, spans)]))


@main.command(hidden=True)
def engines() -> None:
    """They share one thread that accepts, since a thread for each would wake 5,000 times a second in all."""
    with selectors.DefaultSelector() as listeners:
        urls = []
        for model in MODELS:
            server = ThreadingHTTPServer(("127.0.0.1", 0), Visit)
            server.engine = Engine(model)  # type: ignore[attr-defined]
            listeners.register(server, selectors.EVENT_READ, server)
            urls.append(f"http://127.0.0.1:{server.server_port}")
        click.echo(" ".join(urls))
        while True:
            for ready, _ in listeners.select():
                ready.data.handle_request()


@main.command(hidden=True)
@click.argument("port", type=int)
@click.argument("seconds", type=float)
def read(port: int, seconds: float) -> None:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    lines = []
    deadline = time.monotonic() + seconds
    for route in itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.cycle(ROUTES)):
        time.sleep(_PAUSE_SECONDS)
        start = time.monotonic()
        connection.request("GET", route)
        reply = connection.getresponse()
        reply.read()
        assert reply.status == 200
        lines.append(f"{route} {start} {time.monotonic()}")
    click.echo("\n".join(lines))


@contextlib.contextmanager
def _helper(*arguments: object) -> Iterator[subprocess.Popen[str]]:
    command = [sys.executable, "-m", __spec__.name, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def _serve_every_model(fleet: Fleet) -> None:
    wait_until(lambda: len(fleet.status()["models"]) == len(MODELS), "every model to be listed")
    for model in MODELS:
        frontends: set[str] = set()
        while len(frontends) < 2:
            body = completion(model=model, stream=True, max_tokens=4)
            reply = fleet.http.post(COMPLETIONS, json=body, headers={"connection": "close"}).raise_for_status()
            frontends.add(reply.headers["x-fleet-frontend"])


def _cost(fleet: Fleet, route: str, reads: int = 10) -> dict[str, float]:
    (pid,) = fleet.pids("coordinator")
    before = cpu_seconds(pid)
    sizes = [len(fleet.admin.get(route).content) for _ in range(reads)]
    return {"kilobytes": max(sizes) / 1000, "cpu_ms": (cpu_seconds(pid) - before) / reads * 1000}


def _select(fleet: Fleet, reader: subprocess.Popen[str]) -> Iterator[Span]:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(RunDir(fleet.run_dir).socket_path(COORDINATOR_SOCKET))
        link = Link(connection)
        link.sync()
        for req_id in itertools.takewhile(lambda _: reader.poll() is None, itertools.count(1)):
            start = time.monotonic()
            answer = link.select(req_id, model=MODELS[req_id % len(MODELS)])
            yield start, time.monotonic()
            assert isinstance(answer, Selected)
            link.send(Finish(req_id, "any"))
            time.sleep(_SELECTION_GAP_SECONDS)


def _overlaps(span: Span, others: list[Span]) -> bool:
    return any(start < span[1] and span[0] < end for start, end in others)


def _delays(selections: list[Span]) -> dict[str, float]:
    delays = sorted((end - start) * 1000 for start, end in selections) or [0.0]
    return {
        "selections": len(selections),
        "median_ms": statistics.median(delays),
        "p99_ms": delays[len(delays) * 99 // 100],
        "max_ms": delays[-1],
        "over_5_ms": sum(delay > 5 for delay in delays),
    }


if __name__ == "__main__":
    main()
