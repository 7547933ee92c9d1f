"""A fleet with one frontend and a model of every kind."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import click
import httpx
import yaml

from tests.benchmarks.gateway import free_ports

_FLEETCTL = str(Path(sys.executable).with_name("fleetctl"))
_IDLE_SECONDS = 90
_ENGINES = "tests.benchmarks.memory.engines"
_TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FAST = {"prefill_tokens_per_second": 10**8, "decode_tokens_per_second": 10**4}
_TEXT = {"model": _TEXT_MODEL, "engine_options": _FAST}
_GENERATORS: dict[str, dict[str, Any]] = {
    "text": _TEXT | {"engine": "sim", "max_context": 2**17},
    "scores": _TEXT | {"engine": f"{_ENGINES}:ScoringEngine", "max_context": 300},
    "embed": {"model": "sentence-transformers/all-MiniLM-L6-v2", "engine": f"{_ENGINES}:WideEncoder"},
    "rerank": {"model": "cross-encoder/ms-marco-MiniLM-L6-v2", "engine": f"{_ENGINES}:WideEncoder"},
    "image": {"model": "./image", "engine": f"{_ENGINES}:BlankRenderer"},
    "video": {"model": "./video", "engine": f"{_ENGINES}:BlankRenderer"},
}
_PIPELINES = {"image": "StableDiffusionPipeline", "video": "CogVideoXPipeline"}
# For each model of HTTP engines: the section of the settings that lists them, and which engine they claim to be.
_UPSTREAMS = [
    ("http", "upstreams", "vllm"),
    ("probe", "upstreams", "vllm"),
    ("vllm-pair", "prefill", "vllm"),
    ("vllm-pair", "decode", "vllm"),
    ("sglang-pair", "prefill", "sglang"),
    ("sglang-pair", "decode", "sglang"),
]


class Rig(NamedTuple):
    port: int
    admin: httpx.Client
    log: Path

    def frontend_pid(self) -> int:
        processes = self.admin.get("/status").json()["processes"]
        return int(next(each["pid"] for each in processes if each["role"] == "frontend"))

    def wait_until_idle(self, but: int = 0) -> None:
        """Returns once every worker is healthy, and they have no more than `but` requests."""
        deadline = time.monotonic() + _IDLE_SECONDS
        while time.monotonic() < deadline:
            with contextlib.suppress(httpx.TransportError):
                status = self.admin.get("/status").json()
                is_ready = status["ready"] and all(each["state"] == "ready" for each in status["processes"])
                is_healthy = all(each["state"] == "healthy" for each in status["workers"])
                if is_ready and is_healthy and sum(each["in_flight"] for each in status["workers"]) <= but:
                    return
            time.sleep(0.05)
        raise click.ClickException(f"the fleet did not become idle:\n{self.log.read_text()[-2000:]}")


@contextlib.contextmanager
def _running(*command: object, log: Path) -> Iterator[None]:
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
    with log.open("ab") as output:
        arguments = [str(each) for each in command]
        with subprocess.Popen(arguments, stdout=output, stderr=output, env=environment, cwd=log.parent) as process:
            try:
                yield
            finally:
                process.terminate()


@contextlib.contextmanager
def running_rig(budget: int, models: Collection[str]) -> Iterator[Rig]:
    """Of the generators, it starts only those of `models`."""
    port, admin_port, *upstream_ports = free_ports(2 + len(_UPSTREAMS))
    config: dict[str, Any] = {
        "http_workers": 1,
        "port": port,
        "coordinator_port": admin_port,
        "run_dir": "run",
        "state_dir": "state",
        "drain_timeout": 1,
        "http": {"body_budget_bytes": budget},
        "engines": [
            {"preset": "embedded", "served_name": name, **entry}
            for name, entry in _GENERATORS.items()
            if name in models
        ],
    }
    servers = []
    for (model, section, engine), upstream_port in zip(_UPSTREAMS, upstream_ports, strict=True):
        upstream = {"url": f"http://127.0.0.1:{upstream_port}", "models": [model], "engine": engine}
        config.setdefault(section, []).append(upstream)
        servers.append(f"{section}:{upstream_port}")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fleet-bench-")))
        for name, pipeline in _PIPELINES.items():
            (folder / name).mkdir()
            (folder / name / "model_index.json").write_text(json.dumps({"_class_name": pipeline}))
        (folder / "fleet.yaml").write_text(yaml.safe_dump(config))
        log = folder / "log"
        stack.enter_context(_running(sys.executable, "-m", "tests.benchmarks.memory.upstream", *servers, log=log))
        stack.enter_context(_running(_FLEETCTL, "up", "-c", "fleet.yaml", log=log))
        admin = stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{admin_port}", trust_env=False))
        rig = Rig(port, admin, log)
        rig.wait_until_idle()
        yield rig
