"""Plug-ins that lie beside the config file."""

from tests.support.fleet import Fleet, wait_until
from tests.support.supervised_fleet import succeeds
from tests.support.tiny_model import write_tiny_model

POLICY = """
class Last:
    def choose(self, request, workers, now):
        return max(workers, key=lambda worker: worker.id)
"""


def test_a_policy_and_an_engine_beside_the_config_file_are_found(tmp_path):
    (tmp_path / "team_policy.py").write_text(POLICY)
    (tmp_path / "team_engine.py").write_text("from fleet.generator.engines.sim import SimEngine as Mine\n")
    # A file there must not take the place of an installed module.
    (tmp_path / "zmq.py").write_text("raise SystemExit('shadowed')")
    model = str(write_tiny_model(tmp_path / "tiny", weights=False))
    config = {"model": model, "generators": 2, "engine": "team_engine:Mine"}
    with Fleet(tmp_path, config=config) as fleet:
        fleet.write_config(config | {"policy": "team_policy:Last"})
        succeeds(fleet.ctl("reload"))
        wait_until(lambda: [w["state"] for w in fleet.status()["workers"]] == ["healthy"] * 2, "both generators")
        replies = [fleet.http.post("/v1/completions", json={"prompt": f"{n}", "max_tokens": 1}) for n in range(6)]
        assert [reply.status_code for reply in replies] == [200] * 6
        assert {reply.headers["x-fleet-worker"] for reply in replies} == {"generator-1"}
        assert not fleet.status().get("warnings")
