"""Real engines that are loaded on demand. The fleet's memory budget holds only one of the chat models at a time."""

import pytest

from tests.support.fleet import Fleet, wait_until
from tests.support.llamacpp import gguf_path, llama_server
from tests.support.real_engines import ADAPTER_RANK, START_SECONDS, model_path, preset
from tests.support.supervised_fleet import model_state, replicas_of, succeeds

pytestmark = [pytest.mark.real, pytest.mark.timeout(1200)]

ON_DEMAND = {"min_replicas": 0, "memory": "3GiB"}


def completion(fleet, model):
    body = {"model": model, "prompt": "The capital of France is", "max_tokens": 3, "temperature": 0}
    reply = fleet.http.post("/v1/completions", json=body, timeout=START_SECONDS)
    assert (reply.status_code, reply.headers["x-fleet-model"]) == (200, model), reply.text
    return reply.json()["choices"][0]["text"]


def check_adapters(fleet, base):
    assert "Paris" in completion(fleet, base)
    assert completion(fleet, "tuned") != completion(fleet, base)
    refused = fleet.http.post("/v1/completions", json={"model": "missing", "prompt": "a"})
    assert refused.status_code == 503 and "could not load it" in refused.text
    succeeds(fleet.ctl("models", "unload", "tuned"))
    (url,) = (worker["url"] for worker in fleet.status()["workers"] if base in worker["models"])
    wait_until(lambda: "tuned" not in fleet.http.get(f"{url}/v1/models").text, "the engine to drop the adapter")


def test_llamacpp_vllm_and_embedded_models_share_one_budget(tmp_path, adapter_path):
    adapters = {"tuned": adapter_path, "missing": str(tmp_path / "missing")}
    llamacpp = {"preset": "llamacpp", "command": [llama_server()], "model": str(gguf_path())}
    entries = [
        preset("vllm", served_name="vllm", sleep=True, adapters=adapters, args=["--max-lora-rank", ADAPTER_RANK]),
        llamacpp | {"served_name": "llamacpp", "args": ["--ctx-size", 512, "--threads", 1]},
        {"preset": "embedded", "model": model_path(), "served_name": "embedded"},
    ]
    small = {"preset": "embedded", "min_replicas": 0, "memory": "300MiB"}
    encoders = [
        small | {"model": "sentence-transformers/all-MiniLM-L6-v2", "served_name": "embed"},
        small | {"model": "cross-encoder/ms-marco-MiniLM-L6-v2", "served_name": "rerank"},
    ]
    config = {"memory_budget": "4GiB", "engines": [entry | ON_DEMAND for entry in entries] + encoders}
    with Fleet(tmp_path, config=config) as fleet:
        assert len(fleet.openai().embeddings.create(model="embed", input="a tide").data[0].embedding) == 384
        ranking = {"model": "rerank", "query": "tides", "documents": ["Bread needs yeast.", "Tides follow the moon."]}
        assert fleet.http.post("/v1/rerank", json=ranking).json()["results"][0]["index"] == 1
        check_adapters(fleet, "vllm")
        vllm = replicas_of(fleet, "vllm")

        for model in "llamacpp", "embedded":
            assert "Paris" in completion(fleet, model)
        states = {name: model_state(fleet, name)["state"] for name in ("vllm", "llamacpp", "embed", "rerank")}
        assert states == {"vllm": "sleeping", "llamacpp": "unloaded", "embed": "ready", "rerank": "ready"}

        assert "Paris" in completion(fleet, "vllm")
        assert replicas_of(fleet, "vllm") == vllm
        assert model_state(fleet, "embedded")["state"] == "unloaded"


def test_sglang_loads_and_unloads_adapters(tmp_path, adapter_path):
    lora = ["--max-lora-rank", ADAPTER_RANK, "--lora-target-modules", "o_proj", "--lora-backend", "torch_native"]
    adapters = {"tuned": adapter_path, "missing": str(tmp_path / "missing")}
    entry = preset("sglang", served_name="sglang", min_replicas=0, adapters=adapters, args=lora, stop_timeout=2)
    with Fleet(tmp_path, config={"engines": [entry]}) as fleet:
        check_adapters(fleet, "sglang")
