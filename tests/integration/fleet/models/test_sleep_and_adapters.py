"""Sleep and LoRA adapters, on the stand-ins for vLLM and SGLang."""

import sys

import httpx
import pytest

from tests.support.fleet import Fleet, wait_until
from tests.support.paths import ROOT
from tests.support.standins import MODEL
from tests.support.supervised_fleet import model_entry, model_state, succeeds, wait_for_state

SERVER = """
import signal, sys
from tests.support import standins

server = getattr(standins, sys.argv[1])()
server.port = int(sys.argv[sys.argv.index("--port") + 1])
with server:
    signal.pause()
"""


def ask(fleet, model):
    reply = fleet.http.post("/v1/completions", json={"model": model, "prompt": "a", "max_tokens": 2})
    assert reply.status_code == 200, reply.text
    assert reply.headers["x-fleet-model"] == model


@pytest.mark.parametrize("preset", ["vllm", "sglang"])
def test_an_engine_sleeps_to_make_room_and_loads_its_adapters_on_demand(tmp_path, preset):
    entry = {
        "preset": preset,
        "model": MODEL,
        "command": [sys.executable, "-c", SERVER, preset.title()],
        "working_dir": str(ROOT),
        "args": ["--max-lora-rank", "8", "--lora-target-modules", "all"],
        "min_replicas": 0,
        "sleep": True,
        "adapters": {"sql": "org/sql-lora"},
    }
    config = {"engines": [entry, model_entry("other", min_replicas=0, devices=[0])]}
    with Fleet(tmp_path, config=config, env={"CUDA_VISIBLE_DEVICES": "0"}) as fleet:

        def engine_lists():
            (url,) = (worker["url"] for worker in fleet.status()["workers"])
            return [card["id"] for card in httpx.get(f"{url}/v1/models", trust_env=False).json()["data"]]

        ask(fleet, "sql")
        assert engine_lists() == [MODEL, "sql"]
        (pid,) = fleet.pids("engine")

        ask(fleet, "other")
        assert model_state(fleet, MODEL)["state"] == "sleeping"
        ask(fleet, MODEL)
        assert fleet.pids("engine") == [pid]

        entry["adapters"]["chess"] = "org/chess-lora"
        fleet.write_config(config)
        succeeds(fleet.ctl("models", "apply"))
        ask(fleet, "chess")
        succeeds(fleet.ctl("models", "unload", "sql"))
        wait_for_state(fleet, "sql", "unloaded")
        wait_until(lambda: engine_lists() == [MODEL, "chess"], "the engine to drop the adapter")
        assert fleet.pids("engine") == [pid]
