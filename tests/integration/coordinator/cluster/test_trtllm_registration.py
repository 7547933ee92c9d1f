"""TensorRT-LLM's workers register over HTTP with a fleet that runs on TensorRT-LLM's own YAML."""

import json

import pytest

from tests.support.cluster import kill_coordinator, wait_for_workers
from tests.support.fleet import Fleet, wait_until
from tests.support.standins import Trtllm
from tests.support.standins.model import MODEL

PREFIX = "/trtllm-disagg/lab/workers/"


def record(worker, role, life):
    name = f"{'GENERATION' if role else 'CONTEXT'}-127.0.0.1:{worker.port}-{life}-311-042"
    return {"worker_id": name, "host": "127.0.0.1", "port": worker.port, "role": role}


def register(fleet, worker, role, life=1, ttl=600):
    value = record(worker, role, life)
    body = {"key": PREFIX + value["worker_id"], "value": json.dumps(value), "ttl": ttl, "expire_time": -1}
    assert fleet.http.post("/set", json=body).json() == {"result": True}
    return body["key"]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    fleet = Fleet(tmp_path_factory.mktemp("fleet"), wait=False)
    discovery = {"cluster_uri": fleet.url, "cluster_name": "lab", "minimal_instances": {"context_servers": 2}}
    fleet.write_config({"disagg_cluster": discovery, "api_keys": ["client-key"]})
    with fleet:
        wait_until(lambda: fleet.http.get("/get_prefix").status_code == 400, "the store")
        yield fleet


def test_workers_come_reach_the_floor_restart_and_leave(fleet):
    key = {"authorization": "Bearer client-key"}
    with Trtllm("prefill") as first, Trtllm("prefill") as second, Trtllm("decode") as decode:
        names = [f"127.0.0.1:{worker.port}" for worker in (first, second, decode)]
        register(fleet, first, 0)
        old_key = register(fleet, decode, 1)
        wait_for_workers(fleet, dict.fromkeys(names[::2], "healthy"))
        assert "1 of the 2 prefill workers" in fleet.status()["summary"]
        assert fleet.http.get("/health").status_code == 503
        second_key = register(fleet, second, 0)
        fleet.wait_ready()
        assert fleet.http.get("/cluster_info").status_code == 401
        assert fleet.http.get("/cluster_info", headers=key).json() == {
            "is_ready": True,
            "server_lists": {"context": names[:2], "generation": names[2:]},
            "current_workers": {
                "context_servers": [record(first, 0, 1), record(second, 0, 1)],
                "generation_servers": [record(decode, 1, 1)],
            },
            "minimal_instances": {"context_servers": 2, "generation_servers": 1},
        }

        register(fleet, decode, 1, life=2)
        assert fleet.http.get("/expire", params={"key": old_key, "ttl": 1}).status_code == 200
        wait_until(lambda: fleet.http.get("/get", params={"key": old_key}).status_code == 400, "the old key to expire")
        wait_until(lambda: old_key.encode() not in (fleet.run_dir / "discovered.msgpack").read_bytes(), "its saving")
        kill_coordinator(fleet)
        wait_for_workers(fleet, dict.fromkeys(names, "healthy"))
        reply = fleet.http.post("/v1/completions", json={"model": MODEL, "prompt": "hi", "max_tokens": 4}, headers=key)
        assert reply.status_code == 200 and decode.requests[-1].transferred

        assert fleet.http.delete("/delete", params={"key": second_key}).json() == {"result": True}
        wait_until(lambda: fleet.http.get("/health").status_code == 503, "the fleet to fall below its floor")


def test_the_store_answers_as_trtllms_does(fleet):
    def answer(reply):
        return reply.status_code, reply.json()["result"]

    http, item = fleet.http, {"key": "a b&c", "value": "1"}
    assert answer(http.post("/set", json=item)) == (200, True)
    assert answer(http.post("/set", json=item | {"value": "2"})) == (400, False)
    assert answer(http.post("/set", json=item | {"value": "3", "overwrite_if_exists": True})) == (200, True)
    assert answer(http.get("/get", params={"key": "a b&c"})) == (200, "3")
    assert answer(http.get("/get_prefix", params={"key_prefix": "a", "keys_only": 1})) == (200, {"a b&c": ""})
    assert answer(http.get("/get_prefix", params={"key_prefix": "z", "keys_only": 0})) == (400, {})
    assert answer(http.get("/expire", params={"key": "z", "ttl": 5})) == (400, False)
    assert answer(http.delete("/delete", params={"key": "z"})) == (400, False)
    assert http.post("/set", content=b"{").status_code == 400
    assert http.get("/expire", params={"key": "a", "ttl": "soon"}).status_code == 400


def test_no_web_page_can_register_or_expire_a_worker(fleet):
    item = {"key": "page", "value": "1"}
    assert fleet.http.post("/set", json=item, headers={"sec-fetch-site": "cross-site"}).status_code == 403
    assert fleet.http.post("/set", json=item, headers={"host": "rebound.example"}).status_code == 403
    assert fleet.admin.get("/expire", params={"key": "page", "ttl": 0}).status_code == 404
