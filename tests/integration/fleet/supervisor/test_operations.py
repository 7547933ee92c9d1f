"""`fleetctl restart`, `fleetctl logs`, versions, and the admin routes for them."""

import os
import re
import signal
import subprocess

import pytest
from tokenizers import Tokenizer

from fleet.generator.engines.sim import continuation
from tests.support.cluster import streamed_text
from tests.support.engine import expected_text
from tests.support.fleet import Fleet, wait_until
from tests.support.supervised_fleet import Traffic, model_entry, model_state, replaced, rows, stand_in, succeeds

TOKEN = {"authorization": "Bearer the-admin-token"}


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "present"
    path.touch()
    return path


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, model_dir, weights):
    engines = [
        stand_in("--model", "listed", "--gap", "0.02", "--load-seconds", "0.5", name="only"),
        model_entry("pair", "--exit-unless", str(weights), replicas=2),
        stand_in("--model", "org/rare", name="rare", models=["org/rare"], min_replicas=0),
    ]
    config = {"engines": engines, "model": str(model_dir), "engine": "sim", "generators": 1}
    config |= {"admin_token": "the-admin-token"}
    with Fleet(tmp_path_factory.mktemp("operations"), config=config) as fleet:
        yield fleet


def pid_of(fleet, name):
    return wait_until(lambda: next((row["pid"] for row in rows(fleet, name) if row["state"] == "ready"), None))


def log_with(fleet, name, text):
    return wait_until(lambda: text in (log := succeeds(fleet.ctl("logs", name))) and log, f"{text!r} in the log")


def test_each_of_fleets_processes_shows_its_build(fleet):
    versions = {row["name"]: row["version"] for row in fleet.status()["processes"]}
    own = versions["coordinator"]
    assert re.fullmatch(r"[0-9.]+\+[0-9a-f]{8}", own)
    assert {versions[name] for name in ("frontend-0", "frontend-1", "proxy", "generator-0")} == {own}
    assert versions["only-0"] is None
    shown = {line.split()[0]: line for line in succeeds(fleet.ctl("status")).splitlines() if " ready " in line}
    assert own in shown["proxy"] and "unknown" in shown["only-0"]


def test_an_only_replica_finishes_its_stream_and_new_requests_wait_for_its_successor(fleet):
    before = pid_of(fleet, "only-0")
    body = {"model": "listed", "prompt": "a long one", "max_tokens": 80, "stream": True}
    with Traffic(fleet, "listed") as traffic:
        traffic.flows()
        with fleet.http.stream("POST", "/v1/completions", json=body) as long_reply:
            assert fleet.admin.post("/processes/listed/restart", headers=TOKEN, timeout=60).json() == {}
            assert streamed_text(long_reply.iter_lines()) == expected_text("a long one", 80)
    assert pid_of(fleet, "only-0") != before
    assert fleet.metric("fleet_resumptions_total") == fleet.metric("fleet_retries_total") == 0


def test_fleets_own_processes_restart_with_no_request_lost(fleet, model_dir):
    tokenizer = Tokenizer.from_file(str(model_dir / "tokenizer.json"))

    def generated_text(prompt, count):
        return tokenizer.decode(continuation(model_dir, tokenizer.encode(prompt).ids, count))

    with Traffic(fleet, str(model_dir), generated_text, tokens=60) as traffic:
        for name in "frontend-1", "proxy", "generator-0":
            traffic.flows()
            before = pid_of(fleet, name)
            assert succeeds(fleet.ctl("restart", name)) == f"{name} has restarted.\n"
            assert pid_of(fleet, name) != before
        before = pid_of(fleet, "coordinator")
        assert fleet.admin.post("/processes/coordinator/restart", headers=TOKEN).status_code == 202
        replaced(fleet, "coordinator", before)
    assert fleet.status()["recent_restarts"] == []


def test_a_restart_that_fails_gives_the_cause_and_spares_the_other_replica(fleet, weights):
    spared = pid_of(fleet, "pair-1")
    weights.unlink()
    result = fleet.ctl("restart", "pair")
    weights.touch()
    assert result.returncode == 1 and "pair-0 exited with code 1" in result.stderr and "out of memory" in result.stderr
    assert pid_of(fleet, "pair-1") == spared
    assert "pair-0: out of memory while loading" in succeeds(fleet.ctl("logs", "pair"))


def test_a_log_is_followed_through_a_crash_and_says_why_it_ended(fleet, tmp_path):
    output = tmp_path / "followed"
    # A shell starts a background job with SIGINT ignored, and the job's children inherit that.
    command = ["env", "--default-signal=INT", fleet.program, "logs", "pair-1", "-f", "--run-dir", fleet.run_dir]
    with output.open("w") as file, subprocess.Popen(command, stdout=file) as follower:
        try:
            wait_until(lambda: "pair-1 is ready" in output.read_text(), "the earlier lines")
            os.kill(pid_of(fleet, "pair-1"), signal.SIGKILL)
            wait_until(lambda: len(re.findall("listening on|is ready", output.read_text())) == 4, "the new lines")
        finally:
            follower.send_signal(signal.SIGINT)
    assert follower.returncode == 0
    lines = output.read_text().splitlines()
    events = [match[0] for line in lines if (match := re.search("listening on|is ready|killed by SIGKILL", line))]
    start = {"listening on", "is ready"}  # The engine's line may be read after its first probe.
    assert (set(events[:2]), events[2], set(events[3:])) == (start, "killed by SIGKILL", start)
    assert all("pair-1" in line for line in lines)
    assert succeeds(fleet.ctl("logs", "pair-1", "-n", 2)).splitlines() == lines[-2:]
    assert fleet.admin.get("/processes/pair-1/log?lines=3", headers=TOKEN).json() == {"lines": lines[-3:]}


def test_a_model_is_loaded_and_unloaded_by_its_routes_and_its_log_stays(fleet):
    assert fleet.admin.post("/models/org/rare/load", headers=TOKEN).json() == {}
    pid_of(fleet, "rare-0")
    assert fleet.admin.post("/models/org/rare/unload", headers=TOKEN).json() == {}
    wait_until(lambda: model_state(fleet, "org/rare")["state"] == "unloaded")
    assert "rare-0: listening on" in log_with(fleet, "org/rare", "rare-0 has stopped")


@pytest.mark.parametrize(
    ("method", "path", "status", "cause"),
    [
        ("POST", "/processes/onyl-0/restart", 404, "did you mean only-0"),
        ("POST", "/processes/supervisor/restart", 409, "fleetctl upgrade"),
        ("POST", "/processes/rare/restart", 409, "not running"),
        ("POST", "/models/nothing/load", 404, "no model or entry"),
        ("GET", "/processes/..%2Ffleet/log", 404, "no process"),
        ("GET", "/processes/proxy/log?lines=0", 400, "from 1 to 10000"),
    ],
)
def test_the_routes_need_the_token_and_name_a_refusals_cause(fleet, method, path, status, cause):
    assert fleet.admin.request(method, path).status_code == 401
    reply = fleet.admin.request(method, path, headers=TOKEN)
    assert reply.status_code == status and cause in reply.json()["error"]


def test_logs_outlast_the_fleet_and_the_entry(tmp_path):
    with Fleet(tmp_path, config={"engines": [model_entry("old")]}):
        pass
    with Fleet(tmp_path, config={"engines": [model_entry("new")]}) as fleet:
        assert "old-0 has stopped" in succeeds(fleet.ctl("logs", "old-0"))
        lines = fleet.admin.get("/processes/supervisor/log").json()["lines"]
        assert sum("supervisor: listening on" in line for line in lines) == 2
        unknown = fleet.ctl("logs", "nothing")
        assert unknown.returncode == 1 and "no process, model or entry called 'nothing'" in unknown.stderr
