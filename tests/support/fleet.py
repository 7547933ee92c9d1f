"""Runs the real `fleetctl up` for a test, on free ports, and makes sure that nothing outlives it."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import openai
import psutil
import yaml

FLEETCTL = str(Path(sys.executable).with_name("fleetctl"))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, what="the condition", timeout=30, interval=0.05):
    """Returns the first true value of `condition()`. A server that is not there yet counts as false."""
    deadline = time.monotonic() + timeout
    while True:
        with contextlib.suppress(httpx.TransportError):
            if value := condition():
                return value
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(interval)


class Fleet:
    """`with Fleet(tmp_path, "--upstream", url, config={...}) as fleet:` starts two frontends and waits for them."""

    program = FLEETCTL
    prefix = ()  # a command that runs `fleetctl up`, such as `ip netns exec NAME`

    def __init__(self, directory, *flags, config=None, env=None, wait=True):
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self.run_dir = self.directory / "run"
        self.config_path = self.directory / "fleet.yaml"
        self.log_path = self.directory / "fleet.log"
        self.port, self.admin_port = free_port(), free_port()
        self.url, self.admin_url = f"http://127.0.0.1:{self.port}", f"http://127.0.0.1:{self.admin_port}"
        self.flags, self.env, self.wait = [str(flag) for flag in flags], {**os.environ, **(env or {})}, wait
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False, verify=False)
        self.admin = httpx.Client(base_url=self.admin_url, timeout=10, trust_env=False, verify=False)
        self.write_config(config or {})

    def write_config(self, config):
        places = {"port": self.port, "coordinator_port": self.admin_port, "run_dir": str(self.run_dir)}
        base = {"http_workers": 2, **places, "state_dir": str(self.directory / "state")}
        self.config_path.write_text(yaml.safe_dump({**base, **config}))

    def __enter__(self):
        with self.log_path.open("ab") as log:
            command = [*self.prefix, self.program, "up", "-c", str(self.config_path), *self.flags]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=self.env, start_new_session=True)
        try:
            if self.wait:
                self.wait_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        family = self.tree()
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(15)
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        self.http.close()
        self.admin.close()
        print(self.log()[-8000:])

    def wait_ready(self, timeout=90):
        def ready():
            assert self.process.poll() is None, f"fleetctl up exited with {self.process.returncode}:\n{self.log()}"
            status = self.status()
            # A replaced frontend lingers for as long as a client keeps an idle connection to it.
            states = {(p["role"], p["state"]) for p in status["processes"]} - {("frontend", "draining")}
            return status["ready"] and all(state == "ready" for _, state in states)

        wait_until(ready, "the fleet to be ready", timeout)

    def wait_idle(self):
        wait_until(lambda: all(worker["in_flight"] == 0 for worker in self.status()["workers"]), "zero load")

    def tree(self):
        try:
            root = psutil.Process(self.process.pid)
            return [root, *root.children(recursive=True)]
        except psutil.NoSuchProcess:
            return []

    def log(self):
        return self.log_path.read_text(errors="replace")

    def status(self):
        return self.admin.get("/status").json()

    def pids(self, role):
        return [p["pid"] for p in self.status()["processes"] if p["role"] == role and p["state"] == "ready"]

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        wanted = [f"{label}={json.dumps(str(value))}" for label, value in labels.items()]
        samples = (line.rpartition(" ") for line in self.admin.get("/metrics").text.splitlines())
        return sum(
            float(value)
            for series, _, value in samples
            if series.partition("{")[0] == name and all(pair in series for pair in wanted)
        )

    def ctl(self, *arguments, timeout=90):
        command = [self.program, *map(str, arguments), "--run-dir", str(self.run_dir)]
        return subprocess.run(command, capture_output=True, text=True, env=self.env, timeout=timeout, check=False)

    def anthropic(self, api_key="unused"):
        import anthropic  # Takes a second, which only its own tests should pay.

        return anthropic.Anthropic(base_url=self.url, api_key=api_key, max_retries=0, timeout=60)

    def openai(self, api_key="unused"):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0, timeout=60)
