"""The ollama preset, with real servers, and a registry of our own to pull from."""

import contextlib
import http.server
import os
import re
import signal
import ssl
import threading
from pathlib import Path

import pytest
import trustme

from tests.support.fleet import Fleet, wait_until
from tests.support.llamacpp import gguf_path
from tests.support.real_engines import ollama_environment, ollama_program
from tests.support.supervised_fleet import replaced

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]


class Registry(http.server.BaseHTTPRequestHandler):
    """Serves the models of an Ollama models folder, as Ollama's registry does."""

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        *_, model, kind, name = self.path.split("/")
        self.server.requests.append(kind)
        if kind == "manifests":
            path = self.server.store / "manifests/registry.ollama.ai/library" / model / name
        else:
            path = self.server.store / "blobs" / name.replace(":", "-")
        if not path.exists():
            self.send_error(404)
            return
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("range", ""))
        first, last = map(int, span.groups()) if span else (0, path.stat().st_size - 1)
        self.send_response(206 if span else 200)
        self.send_header("content-length", str(last + 1 - first))
        self.send_header("location", self.path)
        self.end_headers()
        if self.command == "GET":
            # Ollama asks once only to learn the location, and hangs up.
            with path.open("rb") as file, contextlib.suppress(OSError):
                self.connection.sendfile(file, first, last + 1 - first)

    def log_message(self, *_):
        pass


@pytest.fixture
def registry(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Registry) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.store = Path(ollama_environment(tmp_path)["OLLAMA_MODELS"])
        server.requests = []
        server.library = f"127.0.0.1:{server.server_port}/library"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def entry(home, **keys):
    """An entry whose models folder is the default one, under an empty home."""
    env = {"HOME": str(home), "SSL_CERT_FILE": str(home / "ca.pem")}
    return {"preset": "ollama", "command": [ollama_program(), "serve"], "accelerator": "cpu", "env": env, **keys}


def wait_healthy(fleet, count):
    fleet.wait_ready(300)
    wait_until(lambda: [w["state"] for w in fleet.status()["workers"]] == ["healthy"] * count, "the servers", 300)


def ask(fleet, model):
    body = {"model": model, "prompt": "The capital of France is", "max_tokens": 8, "temperature": 0}
    reply = fleet.http.post("/v1/completions", json=body, timeout=300)
    assert reply.status_code == 200, reply.text
    assert "Paris" in reply.json()["choices"][0]["text"]
    return reply.headers["x-fleet-worker"]


def test_a_model_is_pulled_once_and_served_under_its_name(tmp_path, registry):
    pulled = entry(tmp_path, model=f"{registry.library}/smol", served_name="chat", instances=2)
    with Fleet(tmp_path, config={"policy": "round_robin", "engines": [pulled]}, wait=False) as fleet:
        wait_healthy(fleet, 2)
        assert [model["id"] for model in fleet.http.get("/v1/models").json()["data"]] == ["chat"]
        assert {ask(fleet, "chat"), ask(fleet, "chat")} == {"ollama-0", "ollama-1"}
        assert registry.requests.count("manifests") == 1
        assert "Ollama cloud disabled: true" in fleet.log()


def test_a_file_is_imported_once_and_outlives_a_kill(tmp_path):
    model = tmp_path / "my model.gguf"
    model.symlink_to(gguf_path())
    with Fleet(
        tmp_path, config={"engines": [entry(tmp_path, model=model.name, served_name="s:1")]}, wait=False
    ) as fleet:
        wait_healthy(fleet, 1)
        ask(fleet, "s:1")
        [pid] = fleet.pids("engine")
        os.kill(pid, signal.SIGKILL)
        replaced(fleet, "ollama-0", pid)
        ask(fleet, "s:1")
        assert fleet.log().count("ollama create") == 1


def test_a_model_that_cannot_be_pulled_stops_the_start_with_the_cause(tmp_path, registry):
    with Fleet(
        tmp_path, config={"engines": [entry(tmp_path, model=f"{registry.library}/absent")]}, wait=False
    ) as fleet:
        assert fleet.process.wait(120) == 1
    assert re.search(r"`ollama pull \S+/absent` failed: .*does not exist", fleet.log())
