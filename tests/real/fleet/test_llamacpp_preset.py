"""The llamacpp preset, with real servers."""

import pytest

from tests.support.fleet import Fleet, wait_until
from tests.support.llamacpp import MODEL, gguf_path, llama_server

pytestmark = pytest.mark.real


def test_the_preset_serves_and_scales_without_restarting_a_server(tmp_path):
    entry = {"preset": "llamacpp", "model": str(gguf_path()), "served_name": MODEL}
    entry |= {"command": [llama_server()], "instances": 2, "args": ["--ctx-size", 512, "--threads", 1]}
    config = {"policy": "round_robin", "engines": [entry]}

    def answers(count):
        wait_until(lambda: [w["state"] for w in fleet.status()["workers"]] == ["healthy"] * count, "the servers")
        body = {"model": MODEL, "prompt": "The capital of France is", "max_tokens": 2, "temperature": 0}
        replies = [fleet.http.post("/v1/completions", json=body) for _ in range(count)]
        return {reply.headers["x-fleet-worker"]: "Paris" in reply.json()["choices"][0]["text"] for reply in replies}

    with Fleet(tmp_path, config=config) as fleet:
        assert answers(2) == {"llamacpp-0": True, "llamacpp-1": True}
        before = fleet.pids("engine")
        entry["instances"] = 3
        fleet.write_config(config)
        assert fleet.ctl("reload").returncode == 0
        assert answers(3) == {"llamacpp-0": True, "llamacpp-1": True, "llamacpp-2": True}
        assert set(before) < set(fleet.pids("engine"))
