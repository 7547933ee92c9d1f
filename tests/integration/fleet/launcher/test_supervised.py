"""A preset's processes, run by a real fleet, with stand-ins in place of the engine."""

import sys

from tests.support.fleet import Fleet
from tests.support.launcher_layouts import DOCS
from tests.support.standins import MODEL, expected_text

LIGHTLLM = """
import signal, sys
from tests.support.standins import LightllmMaster, LightllmNode

mode, port = (sys.argv[sys.argv.index(flag) + 1] for flag in ("--run_mode", "--port"))
server = LightllmMaster() if mode == "pd_master" else LightllmNode(mode)
server.port = int(port)
with server:
    signal.pause()
"""


def test_lightllm_nodes_run_beside_their_master_and_get_no_requests(tmp_path):
    entry = {"preset": "lightllm", "model": MODEL, "command": [sys.executable, "-c", LIGHTLLM]}
    entry["working_dir"] = str(DOCS.parent)
    # The stand-ins listen on loopback, whatever `host` says.
    nodes = [{**entry, "role": role, "host": "0.0.0.0"} for role in ("prefill", "decode")]
    config = {"engines": [{**entry, "role": "master"}, *nodes]}
    with Fleet(tmp_path, config=config, env={"CUDA_VISIBLE_DEVICES": "0,1"}) as fleet:
        assert len(fleet.pids("engine")) == 3
        assert [worker["id"] for worker in fleet.status()["workers"]] == ["lightllm-master-0"]
        reply = fleet.http.post("/v1/completions", json={"model": MODEL, "prompt": "a", "max_tokens": 2})
        assert reply.json()["choices"][0]["text"] == expected_text("a", 2)
