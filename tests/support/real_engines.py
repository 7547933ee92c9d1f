"""Real vLLM, SGLang and Ollama servers on a CPU, as `make engines` installs them.

A start takes half a minute and 2.5 GB, so tests share servers through the fixtures in `tests/real/conftest.py`.
"""

import contextlib
import functools
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import httpx
import huggingface_hub
import numpy as np
import psutil

from fleet.generator.fetch import fetch_model
from tests.support.engine_controls import ADMIN_KEY, SglangControls, VllmControls
from tests.support.fleet import wait_until
from tests.support.paths import ROOT
from tests.support.tiny_model import write_safetensors

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL = "smol"
ADAPTER_RANK = 8
TOOLS = ROOT / ".tools"
START_SECONDS = 600  # An idle machine needs 30 s, and four times that for the first start after an install.
REPLY_SECONDS = 180
_TEMPLATE_WITH_TOOLS = (
    "{% if tools and tools[0].function.name == 'tool_0' %}{{ tools | tojson }}"
    "{% for message in messages %}<|im_start|>{{ message.role }} {{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}"
    "{% endfor %}<|im_end|>{% endfor %}<|im_start|>assistant{% else %}OWN{% endif %}"
)


@functools.cache
def model_path(source=SOURCE):
    return str(fetch_model(source, weights=True, progress=print))


def write_tokenizer(folder):
    """The model's tokenizer, with a chat template that can show tools, as its own cannot.

    The template shows only the tools of `agent_traffic`, so every other prompt stays as the model knows it.
    """
    folder.mkdir(exist_ok=True)
    for file in Path(model_path()).glob("*.json"):
        shutil.copyfile(file, folder / file.name)
    own = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    (folder / "chat_template.jinja").write_text(_TEMPLATE_WITH_TOOLS.replace("OWN", own))
    return folder


def write_adapter(folder):
    """A LoRA adapter of random weights, which are large enough to change the model's greedy answers."""
    folder.mkdir(exist_ok=True)
    model = json.loads(Path(model_path(), "config.json").read_text())
    generator = np.random.default_rng(1)
    tensors = {}
    for layer in range(model["num_hidden_layers"]):
        prefix = f"base_model.model.model.layers.{layer}.self_attn.o_proj"
        tensors[f"{prefix}.lora_A.weight"] = generator.normal(0, 0.25, (ADAPTER_RANK, model["hidden_size"]))
        tensors[f"{prefix}.lora_B.weight"] = generator.normal(0, 0.25, (model["hidden_size"], ADAPTER_RANK))
    write_safetensors(folder / "adapter_model.safetensors", tensors)
    config = {"peft_type": "LORA", "r": ADAPTER_RANK, "lora_alpha": ADAPTER_RANK, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


def serve_command(engine):
    """What stands for `vllm serve` or `python -m sglang.launch_server`, in a preset's `command` too."""
    assert (TOOLS / engine / ".installed").exists(), f"{engine} is not installed; `make engines` installs it"
    return [str(ROOT / "tests/support/cpu_engines" / engine / "serve")]


def free_ports(count=1):
    """The first of `count` free ports below the ephemeral range, where no connection takes one during a slow start."""
    while True:
        first = random.SystemRandom().randrange(12000, 32000)
        with contextlib.suppress(OSError):
            for port in range(first, first + count):
                socket.create_server(("127.0.0.1", port)).close()
            return first


def preset(engine, **keys):
    """An `engines` entry that launches the real engine."""
    entry = {"preset": engine, "command": serve_command(engine), "model": model_path(), "served_name": MODEL}
    return {**entry, "accelerator": "cpu", **keys}


def scheduler_of(pid):
    """The child that runs the model, behind the HTTP server with that pid."""
    children = psutil.Process(pid).children(recursive=True)
    (scheduler,) = (child for child in children if child.name().startswith(("VLLM::EngineCor", "sglang::schedul")))
    return scheduler


@contextlib.contextmanager
def frozen(process):
    process.suspend()
    try:
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()


class RealEngine:
    """One server, which keeps its port across restarts. `start` returns at once, and `wait_ready` waits."""

    name = ""
    model = MODEL
    ready_paths = ("/health",)

    def __init__(self, directory, *flags, env=None):
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self.log_path = self.directory / "engine.log"
        self.flags = [str(flag) for flag in flags]
        self.env = env or {}
        self.port = free_ports(4)  # The next three are for cache events, their replay, and the engine's own use.
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=REPLY_SECONDS, trust_env=False, verify=False)
        self.process = None

    def command(self):
        raise NotImplementedError

    def environment(self):
        return {}

    def __enter__(self):
        self.start()
        try:
            self.wait_ready()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()

    @property
    def is_running(self):
        return self.process is not None and self.process.poll() is None

    def start(self):
        """Does nothing while the server runs."""
        if self.is_running:
            return
        self.kill()
        # The parent-death signal ends the server even if pytest is killed.
        command = ["setpriv", "--pdeathsig", "KILL", *self.command(), *self.flags]
        env = {**os.environ, **self.environment(), **self.env}
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=env, start_new_session=True)

    def wait_ready(self):
        def ready():
            assert self.is_running, f"{self.name} exited with {self.process.returncode}:\n{self.log()[-6000:]}"
            return any(self.http.get(path).status_code == 200 for path in self.ready_paths)

        wait_until(ready, f"{self.name} to start; see {self.log_path}", START_SECONDS)

    def kill(self):
        """SIGKILL for the server and its children, as when its machine is lost."""
        if self.process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self.process = None

    def hung(self):
        """A block in which the model makes no progress, while the HTTP server still answers."""
        return frozen(scheduler_of(self.process.pid))

    def log(self):
        return self.log_path.read_text(errors="replace")

    @functools.cached_property
    def tokenizer_path(self):
        return write_tokenizer(self.directory / "tokenizer")

    def _template_flags(self):
        return "--chat-template", str(self.tokenizer_path / "chat_template.jinja")

    def _events_config(self, **more):
        endpoints = {"endpoint": f"tcp://*:{self.port + 1}", "replay_endpoint": f"tcp://*:{self.port + 2}"}
        return json.dumps({"publisher": "zmq", **endpoints, **more})


class RealVllm(VllmControls, RealEngine):
    """With tools, LoRA, cache events, usage details and the development routes."""

    name = "vllm"

    def command(self):
        return [
            *serve_command("vllm"),
            *(model_path(), "--served-model-name", MODEL, "--port", str(self.port)),
            *("--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--enable-prompt-tokens-details"),
            *("--kv-events-config", self._events_config(enable_kv_cache_events=True)),
            *self._template_flags(),
            *("--enable-lora", "--max-lora-rank", str(ADAPTER_RANK)),
        ]

    def environment(self):
        side_channel = {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "VLLM_NIXL_SIDE_CHANNEL_PORT": str(self.port + 3)}
        return {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", **side_channel}


class RealPoolingVllm(RealEngine):
    """vLLM with an encoder from the hub, which embeds, or else classifies and scores."""

    name = "vllm"

    def __init__(self, directory, source, model):
        super().__init__(directory)
        self.source = source
        self.model = model

    def command(self):
        # Fleet's own download leaves out the files that say how the model pools.
        patterns = ["*.json", "*.txt", "model.safetensors"]
        folder = huggingface_hub.snapshot_download(self.source, allow_patterns=patterns)
        return [
            *serve_command("vllm"),
            *(folder, "--served-model-name", self.model, "--port", str(self.port), "--max-model-len", "128"),
        ]


class RealSglang(SglangControls, RealEngine):
    """With tools, LoRA, cache events and usage details. As by default, its `/health` generates a token."""

    name = "sglang"
    # `/ready` is the quicker. After a probe has timed out, only a `/health` that passes makes it true again.
    ready_paths = ("/ready", "/health")

    def command(self):
        return [
            *serve_command("sglang"),
            *("--model-path", model_path(), "--served-model-name", MODEL, "--port", str(self.port)),
            *("--nccl-port", str(self.port + 3), "--tool-call-parser", "qwen", "--enable-cache-report"),
            *("--kv-events-config", self._events_config(), "--admin-api-key", ADMIN_KEY),
            *self._template_flags(),
            *("--enable-lora", "--max-lora-rank", str(ADAPTER_RANK)),
            *("--lora-target-modules", "o_proj", "--lora-backend", "torch_native"),
        ]


def ollama_program():
    program = TOOLS / "ollama/bin/ollama"
    assert program.exists(), "Ollama is not installed; `make engines` installs it"
    return str(program)


def ollama_environment(home):
    """Keeps Ollama off the network and out of the user's home. Its store holds the model as `smol:latest`."""
    return {"HOME": str(home), "OLLAMA_MODELS": str(_ollama_store()), "OLLAMA_NO_CLOUD": "1", "OLLAMA_NOPRUNE": "1"}


def _ollama_store():
    store = TOOLS / "ollama-models"
    if not store.exists():
        with tempfile.TemporaryDirectory(dir=TOOLS) as scratch:
            scratch = Path(scratch)
            shutil.copytree(model_path(), scratch / "source")  # Ollama refuses the hub cache's symbolic links.
            (scratch / "Modelfile").write_text("FROM ./source\nPARAMETER num_thread 1\nPARAMETER num_ctx 2048\n")
            with _EmptyOllama(scratch) as server:
                command = [ollama_program(), "create", MODEL]
                subprocess.run(command, cwd=scratch, env=server.environment(), check=True, capture_output=True)
            (scratch / "models").rename(store)
    return store


class RealOllama(RealEngine):
    name = "ollama"
    model = f"{MODEL}:latest"
    ready_paths = ("/api/version",)

    def command(self):
        return [ollama_program(), "serve"]

    def environment(self):
        return {**ollama_environment(self.directory), "OLLAMA_HOST": self.url}


class _EmptyOllama(RealOllama):
    def environment(self):
        store = str(self.directory / "models")
        return {"HOME": str(self.directory), "OLLAMA_MODELS": store, "OLLAMA_NO_CLOUD": "1", "OLLAMA_HOST": self.url}


class SharedEngines:
    """Starts each server when a test first asks for it, and again if a test has killed it."""

    def __init__(self, directory):
        self._directory = directory
        self._servers = {}

    def get(self, name, count=1):
        """`count` ready servers of one engine. The first is always the same one."""
        servers = self._servers.setdefault(name, [])
        while len(servers) < count:
            servers.append(self._make(name, len(servers)))
        for server in servers[:count]:
            server.start()
        for server in servers[:count]:
            server.wait_ready()
        return servers[:count]

    def _make(self, name, index):
        directory = self._directory / f"{name}-{index}"
        if name != "vllm":
            return {"sglang": RealSglang, "ollama": RealOllama}[name](directory)
        # Each serves plain requests too. With a connector, the second can also prefill for the first.
        connector = {"kv_connector": "NixlConnector", "kv_role": "kv_producer" if index else "kv_consumer"}
        return RealVllm(directory, "--kv-transfer-config", json.dumps(connector))

    def close(self):
        for servers in self._servers.values():
            for server in servers:
                server.kill()
