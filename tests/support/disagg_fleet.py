"""Puts stand-ins behind a running fleet. Each deployment has its own model, so tests share a fleet but no state."""

import contextlib
import itertools
import json
import socket
from functools import partial
from urllib.parse import quote

import httpx

from tests.support.fleet import wait_until
from tests.support.standins import Sglang, Trtllm, Vllm

# Each dialect's stand-in, and the options of its workers.
DIALECTS = {
    "nixl": (Vllm, {}),
    "mooncake": (partial(Vllm, connector="mooncake"), {"kv_connector": "mooncake"}),
    "sglang": (Sglang, {}),
    "context_first": (partial(Trtllm, auth_key="k"), {"internal_auth_key": "k"}),
    "generation_first": (
        partial(Trtllm, auth_key="k"),
        {"internal_auth_key": "k", "schedule_style": "generation_first"},
    ),
}
AT_ONCE = ("sglang", "generation_first")
MODES = ("remote", "local", "fallback")
_MODELS = itertools.count()


def events_of(text):
    """A whole stream's events, parsed. It must end in exactly one `[DONE]`."""
    *events, last = [event.removeprefix("data: ") for event in text.strip().split("\n\n")]
    assert last == "[DONE]", text
    return [json.loads(event) for event in events]


def transfer_id(seen):
    body = seen.body
    params = body.get("kv_transfer_params") or body.get("disaggregated_params") or {}
    named = body.get("bootstrap_room") or params.get("transfer_id") or params.get("disagg_request_id")
    return named or seen.headers["x-request-id"]


def fail_next(servers, *faults):
    """Whichever of them gets the next request fails it."""
    shared = list(faults)
    for server in servers:
        server.faults = shared


def outcomes(deployment, reply):
    """What the coordinator was told of each leg, in order."""
    path = f"/explain/{reply.headers['x-fleet-request-id']}"
    deployment.wait_load(0, 0)
    return [(leg["role"], leg["outcome"]) for leg in deployment.fleet.admin.get(path).json()["selections"]]


class Deployment(contextlib.ExitStack):
    def __init__(self, fleet):
        super().__init__()
        self.fleet, self.model, self.ids = fleet, f"model-{next(_MODELS)}", {}
        self.prefills, self.decodes = [], []
        transport = httpx.HTTPTransport(uds=str(fleet.run_dir / "coordinator.sock"), verify=False)
        self._admin = self.enter_context(httpx.Client(transport=transport, base_url="http://coordinator"))

    def add(self, server, suffix="", **options):
        server.model = self.model
        self.enter_context(server)
        if getattr(server, "connector", None) == "mooncake" and server.role == "prefill":
            options["bootstrap_port"] = server.bootstrap_port
        reply = self._admin.post("/workers", json={"url": server.url + suffix, "role": server.role, **options})
        assert reply.status_code == 201, reply.text
        self.ids[server] = server.url.removeprefix("http://") + suffix
        self.callback(self._admin.delete, f"/workers/{quote(self.ids[server])}")
        (self.prefills if server.role == "prefill" else self.decodes).append(server)
        return server

    def start(self, dialect, prefills=1, decodes=1):
        make, options = DIALECTS[dialect]
        for role in ["prefill"] * prefills + ["decode"] * decodes:
            self.add(make(role), **options)
        return self.ready()

    def ready(self, workers=None):
        wanted = ["healthy"] * (workers or len(self.ids))
        wait_until(lambda: [worker["state"] for worker in self.workers()] == wanted, "healthy workers")
        # The topology is on its way to the frontends by now, in order with any selection's answer.
        wait_until(lambda: self.model in self.fleet.http.get("/v1/models").text, "the frontend to know the model")
        return self

    def workers(self):
        return [worker for worker in self.fleet.status()["workers"] if self.model in worker["models"]]

    def worker(self, server):
        return next(worker for worker in self.workers() if worker["id"] == self.ids[server])

    def wait_load(self, prefill, decode):
        def load(role):
            return sum(worker["in_flight"] for worker in self.workers() if worker["role"] == role)

        wait_until(lambda: (load("context"), load("generation")) == (prefill, decode), f"a load of {prefill, decode}")

    def wait_prefills(self, **modes):
        def counted():
            found = {mode: self.fleet.metric("fleet_prefills_total", model=self.model, mode=mode) for mode in MODES}
            return {mode: count for mode, count in found.items() if count}

        wait_until(lambda: counted() == modes, f"prefills to count as {modes}", timeout=10)

    def post(self, path="/v1/completions", headers=None, **body):
        return self.fleet.http.post(path, json={"model": self.model, **body}, headers=headers)

    def open(self, **body):
        """Sends a completion request and reads nothing. Closing the socket hangs up."""
        payload = json.dumps({"model": self.model, **body}).encode()
        client = self.enter_context(socket.create_connection(("127.0.0.1", self.fleet.port)))
        client.sendall(
            b"POST /v1/completions HTTP/1.1\r\nhost: f\r\ncontent-length: %d\r\n\r\n%b" % (len(payload), payload)
        )
        return client

    def complete(self, stream=False, chat=False, **body):
        """The text of each choice, in order, and the usage."""
        if "seed" not in body:
            body["temperature"] = 0  # A sampled stream may be given a seed, which would change the text.
        if chat:
            body["messages"] = [{"role": "user", "content": body.pop("prompt")}]
        if stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        reply = self.post("/v1/chat/completions" if chat else "/v1/completions", **body)
        assert reply.status_code == 200, reply.text
        documents = events_of(reply.text) if stream else [reply.json()]
        assert len({document["id"] for document in documents}) == 1
        texts, self.finish_reasons = {}, []
        for choice in (choice for document in documents for choice in document["choices"]):
            text = choice["delta" if stream else "message"].get("content", "") if chat else choice["text"]
            texts[choice["index"]] = texts.get(choice["index"], "") + text
            self.finish_reasons += [choice["finish_reason"]] if choice["finish_reason"] else []
        [usage] = [document["usage"] for document in documents if document.get("usage")]
        return [texts[index] for index in range(len(texts))], usage
