"""Models that are loaded by their requests, and that share a budget."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
from tokenizers import Tokenizer

from fleet.generator.engines.sim import continuation
from tests.support.cluster import complete, kill_coordinator, streamed_text
from tests.support.engine import expected_text
from tests.support.fleet import Fleet, wait_until
from tests.support.supervised_fleet import (
    Traffic,
    model_entry,
    model_state,
    replicas_of,
    succeeds,
    wait_for_state,
)
from tests.support.tiny_encoder import write_tiny_encoder


def on_demand(name, *arguments, **entry):
    return model_entry(name, *arguments, min_replicas=0, **entry)


def listed_states(fleet):
    return {card["id"]: card["state"] for card in fleet.http.get("/v1/models").json()["data"]}


def test_a_hundred_requests_start_a_model_once_and_it_stops_when_it_is_idle(tmp_path):
    # The limits on other waits are far below the time that the model takes to load.
    impatient = {"timeouts": {"worker_wait": 0.1}, "limits": {"queue_size": 0, "queue_timeout": 0.1}}
    config = {"engines": [on_demand("a", "--load-seconds", "1", idle_timeout=1), on_demand("b")], **impatient}
    with Fleet(tmp_path, config=config) as fleet, ThreadPoolExecutor(100) as pool:
        assert fleet.admin.get("/health").status_code == 200
        assert listed_states(fleet) == {"a": "unloaded", "b": "unloaded"}
        assert not fleet.pids("engine")
        frontends = fleet.pids("frontend")

        replies = list(pool.map(lambda number: complete(fleet, f"prompt {number}", model="a"), range(100)))
        assert {reply.headers["x-fleet-model"] for reply in replies} == {"a"}
        assert fleet.log().count("listening on http://127.0.0.1") == 2  # the fleet, and one engine

        wait_for_state(fleet, "a", "unloaded")
        wait_until(lambda: all(row["role"] != "engine" for row in fleet.status()["processes"]), "its process to end")
        kill_coordinator(fleet)
        complete(fleet, model="a")
        assert fleet.pids("frontend") == frontends
        assert model_state(fleet, "b")["state"] == "unloaded"


class EngineCount(threading.Thread):
    """Watches for the most engines that are ever alive at once."""

    def __init__(self, fleet):
        super().__init__()
        self.most = 0
        self._fleet = fleet
        self._over = threading.Event()

    def run(self):
        while not self._over.wait(0.02):
            try:
                children = psutil.Process(self._fleet.process.pid).children()
                self.most = max(self.most, sum("--model" in child.cmdline() for child in children))
            except psutil.NoSuchProcess:
                continue

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._over.set()
        self.join()


def test_the_model_that_was_idle_longest_makes_room_and_no_request_is_cut(tmp_path):
    entries = [on_demand(name, "--gap", "0.02", memory="1GiB") for name in "abc"]
    config = {"engines": entries, "memory_budget": "2GiB", "drain_timeout": 0.1}
    with Fleet(tmp_path, config=config) as fleet, EngineCount(fleet) as engines:
        # Use is sampled, so the second request for `a` goes on well past the last sample that has `b`.
        for name, tokens in ("a", 4), ("b", 4), ("a", 100), ("c", 4):
            complete(fleet, tokens=tokens, model=name)
            fleet.wait_idle()
        assert listed_states(fleet) == {"a": "ready", "b": "unloaded", "c": "ready"}

        body = {"model": "a", "prompt": "a long one", "max_tokens": 150, "stream": True}
        with fleet.http.stream("POST", "/v1/completions", json=body) as long_reply:
            worker = long_reply.headers["x-fleet-worker"]
            with ThreadPoolExecutor() as pool:
                unloading = pool.submit(fleet.ctl, "models", "unload", "a")
                assert streamed_text(long_reply.iter_lines()) == expected_text("a long one", 150)
            succeeds(unloading.result())
        assert fleet.metric("fleet_resumptions_total") == 0
        assert worker not in replicas_of(fleet, "a")
    assert engines.most == 2


def test_two_busy_models_that_do_not_fit_together_take_turns(tmp_path):
    entries = [on_demand(name, "--gap", "0.005", devices=[0]) for name in "ab"]
    with Fleet(tmp_path, config={"engines": entries}) as fleet, EngineCount(fleet) as engines:
        with Traffic(fleet, "a") as first, Traffic(fleet, "b") as second:
            wait_until(lambda: fleet.log().count("needs the room") >= 2, "a turn for each", 60)
        assert engines.most == 1
        assert first.done + second.done > 20 * fleet.log().count("needs the room")


def test_embedded_models_are_added_loaded_and_scaled_beside_the_same_frontends(tmp_path, model_dir):
    chat = {"preset": "embedded", "model": str(model_dir), "served_name": "chat", "engine": "sim"}
    encoder = str(write_tiny_encoder(tmp_path / "encoder"))
    embed = {"preset": "embedded", "model": encoder, "served_name": "embed", "min_replicas": 0}
    tokenizer = Tokenizer.from_file(str(model_dir / "tokenizer.json"))
    expected = tokenizer.decode(continuation(model_dir, tokenizer.encode("hello").ids, 4))
    with Fleet(tmp_path, config={"engines": [model_entry("a")]}) as fleet:
        kept = fleet.pids("frontend") + fleet.pids("coordinator") + fleet.pids("engine")
        refused = fleet.ctl("scale", "--generators", 2)
        assert refused.returncode == 1 and "which model" in refused.stderr

        fleet.write_config({"engines": [model_entry("a"), chat, embed], "aliases": {"talk": "chat"}})
        succeeds(fleet.ctl("models", "apply"))
        reply = fleet.http.post("/v1/completions", json={"model": "talk", "prompt": "hello", "max_tokens": 4})
        assert (reply.json()["choices"][0]["text"], reply.headers["x-fleet-model"]) == (expected, "chat")
        assert listed_states(fleet) == {"a": "ready", "chat": "ready", "embed": "unloaded", "talk": "ready"}
        assert len(fleet.openai().embeddings.create(model="embed", input=["one", "two"]).data) == 2

        fleet.config_path.write_text("not: [valid")  # No command below reads the settings.
        succeeds(fleet.ctl("scale", "chat=2"))
        assert list(replicas_of(fleet, "chat")) == ["chat-0", "chat-1"]
        succeeds(fleet.ctl("scale", "chat=0"))
        stopped = fleet.http.post("/v1/completions", json={"model": "chat", "prompt": "hello"})
        assert (stopped.status_code, stopped.json()["error"]["code"]) == (503, "model_stopped")
        succeeds(fleet.ctl("models", "load", "chat"))
        assert list(replicas_of(fleet, "chat")) == ["chat-0"]
        assert "did you mean embed?" in fleet.ctl("models", "load", "embedd").stderr
        assert "has places for 1 replicas" in fleet.ctl("scale", "embed=2").stderr

        listing = json.loads(succeeds(fleet.ctl("models", "--json")))["models"]
        assert [model["name"] for model in listing] == ["a", "chat", "embed"]
        assert "embed: 1/1 (0-1)" in succeeds(fleet.ctl("status"))
        assert fleet.metric("fleet_model_state", model="embed", state="ready") == 1
        assert fleet.pids("frontend") + fleet.pids("coordinator") + fleet.pids("engine") == kept


def test_the_count_follows_the_load_up_and_down(tmp_path):
    entry = model_entry("a", "--serial", "--gap", "0.01", min_replicas=1, max_replicas=2, idle_timeout=1)
    with Fleet(tmp_path, config={"engines": [entry]}) as fleet:
        with Traffic(fleet, "a"):
            wait_until(lambda: len(replicas_of(fleet, "a")) == 2, "a second replica")
        wait_until(lambda: len(fleet.pids("engine")) == len(fleet.status()["workers"]) == 1, "the second to stop")
        complete(fleet, model="a")
