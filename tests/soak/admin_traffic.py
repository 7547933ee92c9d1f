"""What operators, dashboards and other routers do on the admin port. Each scenario checks every reply."""

import msgpack

from tests.soak.api_traffic import CHAT, TOKENS, text_request
from tests.soak.caller import TIMEOUT_SECONDS
from tests.soak.site import KEY
from tests.support import engine
from tests.support.fleet import wait_until
from tests.support.http import Stream
from tests.support.standins import expected_text


def monitoring(user):
    assert user.admin.get("/health") == {"ready": True}
    assert b"<html" in user.admin.read("GET", "/")
    assert b"fleet_requests_total" in user.admin.read("GET", "/metrics")
    assert user.admin.get("/status")["ready"]
    assert "time" in user.admin.get("/history")["columns"]
    assert "events" in user.admin.get("/events")
    assert user.admin.post("/token/check") == {}
    assert user.admin.post("/token/check", status=401, headers={"authorization": "Bearer wrong"})["error"]


def single_requests(user):
    headers = {"x-fleet-api-key": KEY}
    reply = user.admin.read("POST", "/chat", text_request(CHAT, "stand-in", "Hello", stream=True), headers=headers)
    assert Stream(reply).text == expected_text("Hello", TOKENS)
    request_id = user.admin.headers["x-fleet-request-id"]
    assert user.admin.get(f"/explain/{request_id}")["selections"]
    assert user.admin.get("/perf_metrics?limit=5")
    assert len(user.admin.get("/failures?limit=5")["failures"]) <= 5


def reservation(user):
    def call(path, **fields):
        return msgpack.unpackb(user.admin.read("POST", path, msgpack.packb({"role": "any", **fields})))

    selected = call("/select", model="stand-in", routing_key={"num_tokens": 9, "block_hashes": [1]})
    for path in ("/first_token", "/renew", "/finish"):
        assert call(path, req_id=selected["req_id"]) == {}


def await_status(user, status, model, key):
    """A change reaches the frontends a moment after it is answered."""

    def has_status():
        reply = user.api.open("POST", CHAT, text_request(CHAT, model, "Hello"), {"authorization": f"Bearer {key}"})
        reply.read()
        return reply.status == status

    wait_until(has_status, f"the status {status} for {model}", TIMEOUT_SECONDS)


def keys(user):
    """The name repeats, because the ledger rightly keeps each name's usage."""
    key = user.admin.post("/keys", {"name": "guest", "max_in_flight": 2}, status=201)["key"]
    await_status(user, 200, "sim", key)
    assert "guest" in [entry["name"] for entry in user.admin.get("/keys")["keys"]]
    assert "usage" in user.admin.get("/usage")
    assert user.admin.delete("/keys/guest") == {}
    await_status(user, 401, "sim", key)
    assert user.admin.delete("/keys") == {}


def workers(user):
    name = f"added-{user.rng.getrandbits(32)}"
    user.admin.post("/workers", {"url": user.site.unlisted.url, "id": name}, status=201)
    await_status(user, 200, "added", KEY)
    assert name in [worker["id"] for worker in user.admin.get("/workers")["workers"]]
    assert user.admin.post(f"/workers/{name}/drain")["workers"][0]["state"] == "draining"
    assert user.admin.post(f"/workers/{name}/resume")["workers"][0]["state"] != "draining"
    assert user.admin.delete(f"/workers/{name}")["workers"][0]["id"] == name


def processes(user):
    assert user.admin.post("/models/on-demand/load") == {}
    reply = user.api.post(CHAT, text_request(CHAT, "on-demand", "Hello"))
    assert reply["choices"][0]["message"]["content"] == engine.expected_text("Hello", TOKENS)
    assert user.admin.post("/models/on-demand/unload") == {}
    assert user.admin.post("/processes/helper-0/restart") == {}
    assert 0 < len(user.admin.get("/processes/frontend/log?lines=5")["lines"]) <= 5


SCENARIOS = (monitoring, single_requests, reservation, keys)
# These take far more CPU time than the others, so only some rounds have them.
RARE_SCENARIOS = (workers, processes)
