"""Two real fleets with no etcd: one joins the other's coordinator."""

import contextlib
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import msgpack
import pytest
from tokenizers import Tokenizer

from fleet.generator.engines.sim import continuation
from ipc.snowflake import Snowflake
from tests.support.cluster import (
    cluster_of,
    complete,
    free_cluster_port,
    kill_coordinator,
    steady_load,
    wait_for_role,
    wait_for_workers,
    workers_of,
)
from tests.support.engine import MODEL, Engine
from tests.support.fleet import Fleet, wait_until
from tests.support.tiny_model import write_tiny_model

SECRET = "the same on every node"


class Pair:
    """The host has a prefill generator and the only word of an engine. The guest has the decode generator."""

    def __init__(self, directory, stack):
        self.model, self.port = write_tiny_model(directory / "model"), free_cluster_port()
        self.engine = stack.enter_context(Engine())
        shared = {"model": str(self.model), "engine": "sim", "generators": 0, "limits": {"max_in_flight": 3}}
        shared["http_workers"] = 1
        host = {
            "cluster": {"port": self.port, "secret": SECRET},
            "prefill_generators": 1,
            "upstreams": [{"url": self.engine.url, "id": "engine", "api_key": "engine-key"}],
        }
        guest = {"cluster": {"secret": SECRET}, "decode_generators": 1}
        self.host = stack.enter_context(Fleet(directory / "host", config=shared | host, wait=False))
        joining = "--coordinator-url", f"127.0.0.1:{self.port}"
        self.guest = stack.enter_context(Fleet(directory / "guest", *joining, config=shared | guest))
        self.host.wait_ready()
        self.wait_whole()

    def wait_whole(self):
        for fleet in self.host, self.guest:
            wait_for_workers(fleet, dict.fromkeys(["engine", "node-0/prefill-0", "node-1/decode-0"], "healthy"))
        wait_for_role(self.guest, "standby", degraded=False)

    def generate(self, fleet, prompt):
        reply = fleet.http.post("/v1/completions", json={"model": str(self.model), "prompt": prompt, "max_tokens": 5})
        tokenizer = Tokenizer.from_file(str(self.model / "tokenizer.json"))
        assert reply.status_code == 200, reply.text
        expected = tokenizer.decode(continuation(self.model, tokenizer.encode(prompt).ids, 5))
        assert reply.json()["choices"][0]["text"] == expected
        return reply


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Pair(tmp_path_factory.mktemp("pair"), stack)


def test_each_node_has_its_own_ids_and_reaches_the_others_engine_with_its_key(pair):
    for node, fleet in enumerate((pair.host, pair.guest)):
        assert Snowflake.parse(int(complete(fleet).headers["x-fleet-request-id"])).node == node
        assert pair.engine.seen[-1].headers["authorization"] == "Bearer engine-key"
    assert "node-1 follows node-0; 2 of 2 nodes linked" in pair.guest.ctl("status").stdout


def test_kv_moves_between_nodes_and_the_leader_learns_what_a_remote_generator_holds(pair):
    prompt = "a long prompt " * 40
    assert pair.generate(pair.host, prompt).headers["x-fleet-worker"] == "node-1/decode-0"
    wait_until(lambda: pair.guest.metric("fleet_kv_transfer_bytes_total", transport="tcp") > 0, "KV to move")
    request_id = pair.generate(pair.guest, prompt).headers["x-fleet-request-id"]
    assert "node-1/decode-0" in pair.guest.admin.get(f"/explain/{request_id}").text

    def indexed():
        return next(w["index_entries"] for w in pair.host.status()["workers"] if w["id"] == "node-1/decode-0")

    # A new coordinator has routed nothing, so only the generator's events can have told it.
    kill_coordinator(pair.host)
    pair.wait_whole()
    wait_until(indexed, "the cache events to be replayed")


def test_a_limit_holds_across_nodes_and_a_standby_shows_the_leaders_load(pair):
    pair.engine.reset()
    release, slots = [], threading.Semaphore(3)

    def held(visit):
        """Counts itself out before it replies, since the reply lets the next request in."""
        within_limit = slots.acquire(blocking=False)
        wait_until(lambda: release)
        slots.release()
        visit.generate() if within_limit else visit.send_json({"error": "over the limit"}, 400)

    pair.engine.default_script = held
    with ThreadPoolExecutor(8) as pool:
        replies = [pool.submit(complete, fleet) for fleet in (pair.host, pair.guest) * 4]
        wait_until(lambda: pair.guest.status()["queued"] == 5 and pair.engine.running == 3, "five to queue")
        assert sum(worker["in_flight"] for worker in pair.guest.status()["workers"]) == 3
        # Sums over all nodes count each worker once.
        assert [fleet.metric("fleet_worker_in_flight") for fleet in (pair.host, pair.guest)] == [3, 0]
        assert [fleet.metric("fleet_cluster_deciding") for fleet in (pair.host, pair.guest)] == [1, 0]
        release.append(True)
        assert len([reply.result() for reply in replies]) == 8
    pair.engine.reset()
    pair.guest.wait_idle()


def test_a_standby_passes_admin_changes_and_reservations_to_the_leader(pair):
    assert pair.guest.admin.post("/workers/engine/drain").status_code == 403
    assert pair.guest.ctl("workers", "drain", "engine").returncode == 0
    assert workers_of(pair.host)["engine"] == "draining"
    assert pair.guest.ctl("workers", "resume", "engine").returncode == 0
    with httpx.Client(transport=httpx.HTTPTransport(uds=str(pair.guest.run_dir / "coordinator.sock"))) as private:
        body = msgpack.packb({"role": "any", "routing_key": None, "model": MODEL})
        chosen = msgpack.unpackb(private.post("http://fleet/select", content=body).content)
        assert pair.host.metric("fleet_worker_in_flight", worker=chosen["server"]) == 1
        private.post("http://fleet/finish", content=msgpack.packb({"role": "any", "req_id": chosen["req_id"]}))
    pair.host.wait_idle()


def test_no_request_fails_when_either_coordinator_is_killed(pair):
    fleets = pair.host, pair.guest
    engine = [lambda fleet=fleet: complete(fleet) for fleet in fleets]
    with steady_load(*engine, *(lambda fleet=fleet: pair.generate(fleet, "hello") for fleet in fleets)):
        for fleet in fleets:
            kill_coordinator(fleet)
            pair.wait_whole()
    pair.guest.wait_idle()


def test_the_node_port_says_nothing_without_the_clusters_certificate(pair):
    context = ssl.create_default_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    connection = context.wrap_socket(socket.create_connection(("127.0.0.1", pair.port), 10))
    with connection, contextlib.suppress(ssl.SSLError, ConnectionError):
        assert connection.recv(1) == b""  # An admitted peer would get a beat.


@pytest.mark.parametrize(
    ("port", "secret", "cause"),
    [("port", "not the same as the others", "another cluster secret"), ("admin", SECRET, "not its `cluster.port`")],
)
def test_a_wrong_secret_or_port_ends_up_with_the_cause(pair, tmp_path, port, secret, cause):
    url = f"http://127.0.0.1:{pair.port if port == 'port' else pair.host.admin_port}"
    with Fleet(tmp_path, "--coordinator-url", url, config={"cluster": {"secret": secret}}, wait=False) as stranger:
        assert stranger.process.wait(60) != 0
        assert cause in stranger.log() and "Traceback" not in stranger.log()


def test_an_id_is_freed_only_on_purpose_and_never_while_its_node_runs(pair):
    refused = pair.guest.ctl("nodes", "release", 1)
    assert refused.returncode != 0 and "is running" in refused.stderr
    assert cluster_of(pair.guest)["node"] == 1
    assert pair.guest.ctl("down").returncode == 0
    wait_for_workers(pair.host, {"engine": "healthy", "node-0/prefill-0": "healthy"})
    assert [node["state"] for node in pair.host.admin.get("/nodes").json()["nodes"]] == ["leader", "away"]
    assert pair.host.ctl("nodes", "release", 1).returncode == 0
    assert [node["id"] for node in pair.host.admin.get("/nodes").json()["nodes"]] == [0]
