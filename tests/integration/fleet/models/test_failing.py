"""One model's failure stops no other."""

from concurrent.futures import ThreadPoolExecutor

from tests.support.cluster import complete
from tests.support.engine import MODEL
from tests.support.fleet import Fleet, wait_until
from tests.support.supervised_fleet import model_entry, stand_in, succeeds, wait_for_state
from tests.support.tiny_model import write_tiny_model


def error_of(fleet, model):
    reply = fleet.http.post("/v1/completions", json={"model": model, "prompt": "hello"})
    return reply.status_code, reply.json().get("error", {}).get("message")


def test_a_failing_model_answers_with_its_cause_and_is_tried_again_while_the_rest_serve(tmp_path):
    mended = tmp_path / "mended"
    entries = [
        model_entry("good"),
        model_entry("bad", "--exit-unless", str(mended), "--load-seconds", "0.5"),
        model_entry("cold", "--exit-unless", str(mended), min_replicas=0),
        {"name": "absent", "command": ["no-such-program", "{port}"], "models": ["absent"]},
        {"preset": "embedded", "model": str(tmp_path / "later"), "served_name": "later", "engine": "sim"},
    ]
    with Fleet(tmp_path, config={"engines": entries}, wait=False) as fleet:
        wait_until(lambda: fleet.admin.get("/health").status_code == 200)
        for model in "bad", "cold":
            cause = (
                f"The model '{model}' cannot run: {model}-0 exited with code 1: out of memory while loading the weights"
            )
            assert error_of(fleet, model) == (503, cause)
        assert "no-such-program: No such file" in error_of(fleet, "absent")[1]
        assert "later" in error_of(fleet, "later")[1]
        assert any(warning.startswith("bad has failed") for warning in fleet.status()["warnings"])
        complete(fleet, model="good")
        succeeds(fleet.ctl("reload"))

        mended.touch()
        write_tiny_model(tmp_path / "later")
        for model in "bad", "cold", "later":
            wait_until(lambda: error_of(fleet, model)[0] == 200, f"{model} to be tried again", 60, 0.25)  # noqa: B023


def test_a_fleet_in_which_every_model_fails_exits_with_each_cause(tmp_path):
    entries = [model_entry(name, "--exit-unless", "/nowhere") for name in "ab"]
    with Fleet(tmp_path, config={"engines": entries}, wait=False) as fleet:
        assert fleet.process.wait(60) == 1
        ending = fleet.log().rpartition("the fleet cannot start")[2]
        assert "a-0 exited with code 1" in ending and "b-0 exited with code 1" in ending


def test_a_request_waits_for_an_engine_that_has_not_named_its_model_yet(tmp_path):
    config = {"engines": [model_entry("a"), stand_in("--load-seconds", "3")], "timeouts": {"worker_wait": 0.1}}
    with Fleet(tmp_path, config=config, wait=False) as fleet, ThreadPoolExecutor() as pool:
        wait_until(lambda: fleet.http.get("/v1/models").json()["data"])
        wait_for_state(fleet, "a", "ready")
        misspelt = pool.submit(error_of, fleet, "wrods")
        response = pool.submit(fleet.openai().responses.create, model=MODEL, input="hello", max_output_tokens=16)
        complete(fleet)
        assert response.result().model == MODEL
        assert misspelt.result()[0] == 404
