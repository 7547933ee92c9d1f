"""What loading on demand costs: `python -m tests.benchmarks.models [cold|idle]`."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import click
import httpx
import psutil
import yaml

from tests.benchmarks.gateway import cpu_seconds, free_ports
from tests.benchmarks.report import report

_FLEETCTL = str(Path(sys.executable).with_name("fleetctl"))
_STAND_IN = [sys.executable, "-P", str(Path(__file__).parents[1] / "support/engine.py"), "--model", "m", "--port"]
_BODY = {"model": "m", "prompt": "The capital of France is", "max_tokens": 1}
_POLL_SECONDS = 0.005


@contextmanager
def _running(command: list[str]) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.terminate()


def _until_ok(client: httpx.Client, port: int) -> None:
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if client.get(f"http://127.0.0.1:{port}/health").status_code == 200:
                return
        time.sleep(_POLL_SECONDS)
    raise click.ClickException(f"nothing became ready on port {port}")


@contextmanager
def _fleet(client: httpx.Client, engines: list[dict[str, Any]]) -> Iterator[tuple[psutil.Process, int, Path]]:
    (port,) = free_ports(1)
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "fleet.yaml")
        places = {"port": port, "coordinator_port": 0, "run_dir": "run", "state_dir": "state"}
        config.write_text(yaml.safe_dump({**places, "engines": engines}))
        with _running([_FLEETCTL, "up", "-c", str(config)]) as process:
            _until_ok(client, port)
            yield psutil.Process(process.pid), port, config


def _seconds_to_answer(client: httpx.Client, port: int) -> float:
    began = time.monotonic()
    client.post(f"http://127.0.0.1:{port}/v1/completions", json=_BODY).raise_for_status()
    return time.monotonic() - began


def _cold(client: httpx.Client, name: str, command: list[str], rounds: int) -> None:
    """`command` lacks only its port."""
    entry = {"name": "m", "command": [*command, "{port}"], "models": ["m"], "min_replicas": 0}
    own = []
    extra = []
    with _fleet(client, [entry]) as (_, port, config):
        for _ in range(rounds):
            (engine_port,) = free_ports(1)
            began = time.monotonic()
            with _running([*command, str(engine_port)]):
                _until_ok(client, engine_port)
                _seconds_to_answer(client, engine_port)
                own.append(time.monotonic() - began)
            extra.append(_seconds_to_answer(client, port) - own[-1])
            subprocess.run([_FLEETCTL, "models", "unload", "m", "-c", config], check=True, capture_output=True)
    median = statistics.median
    report("cold", engine=name, own_seconds=median(own), extra_seconds=median(extra), most_extra_seconds=max(extra))


def _cpu_seconds(tree: list[psutil.Process]) -> float:
    return sum(cpu_seconds(process.pid) for process in tree)


def _idle(client: httpx.Client, seconds: float) -> None:
    """Both fleets run at the same time, each with one loaded model."""
    loaded: dict[str, Any] = {"name": "m", "command": [*_STAND_IN, "{port}"], "models": ["m"]}
    preset = {"preset": "llamacpp", "command": ["true"], "min_replicas": 0}
    unloaded = [{**preset, "model": f"org/model-{number}"} for number in range(100)]
    with ExitStack() as stack:
        trees = []
        for engines in [loaded], [loaded, *unloaded]:
            supervisor, port, _ = stack.enter_context(_fleet(client, engines))
            _until_ok(client, port)
            time.sleep(5)
            trees.append([supervisor, *(one for one in supervisor.children() if "--model" not in one.cmdline())])
        before = [_cpu_seconds(tree) for tree in trees]
        time.sleep(seconds)
        few, many = (_cpu_seconds(tree) - start for tree, start in zip(trees, before, strict=True))
        small, large = (sum(process.memory_full_info().pss for process in tree) for tree in trees)
    report("idle", core_share=few / seconds, cpu_ratio=many / few, megabytes=small / 2**20, memory_ratio=large / small)


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(["cold", "idle"]))
@click.option("--gguf", type=click.Path(exists=True), help="Also start llama-server, from PATH, on this model.")
@click.option("--rounds", default=7, show_default=True)
@click.option("--seconds", default=30.0, show_default=True, help="For how long the idle fleets are watched.")
def main(parts: tuple[str, ...], gguf: str | None, rounds: int, seconds: float) -> None:
    with httpx.Client(timeout=120, trust_env=False, verify=False) as client:
        if "cold" in (parts or ["cold"]):
            _cold(client, "stand-in", [*_STAND_IN[:-1], "--load-seconds", "1", "--port"], rounds)
            if gguf:
                _cold(client, "llama.cpp", ["llama-server", "--model", gguf, "--alias", "m", "--port"], rounds)
        if "idle" in (parts or ["idle"]):
            _idle(client, seconds)


if __name__ == "__main__":
    main()
