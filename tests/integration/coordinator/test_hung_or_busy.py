"""Whole fleets whose engines hang, pause, break or compute for long. Each model has its own engines."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import free_cluster_port, wait_for_role, workers_of
from tests.support.fleet import Fleet, free_port, wait_until
from tests.support.paths import ROOT
from tests.support.supervised_fleet import replaced, rows

PROGRAM = [sys.executable, "-P", str(ROOT / "tests/support/troubled_engine.py")]
LIVENESS_TIMEOUT = 10
# Longer than it takes to find an engine hung and to move its requests, and longer than `LIVENESS_TIMEOUT`.
WORK_SECONDS = 14


def entry(model, *flags, **keys):
    return {"name": model, "command": [*PROGRAM, "{port}", model, *flags], "liveness_timeout": LIVENESS_TIMEOUT, **keys}


def ask(fleet, model, prompt):
    return fleet.http.post("/v1/completions", json={"model": model, "prompt": prompt})


def times_asked(fleet, model, action):
    return fleet.log().count(f"{model} was asked to {action}")


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    engines = [
        entry("spins", "--one-thread", replicas=2),
        entry("waits", "--one-thread", replicas=2, liveness_timeout=60),
        entry("hangs", "--owner", "vllm"),
        entry("pauses", "--owner", "vllm"),
        entry("breaks"),
        entry("both-break", replicas=2),
        entry("refuses", "--no-chat"),
        entry("no-health", "--health", "404"),
    ]
    with Fleet(tmp_path_factory.mktemp("fleet"), config={"engines": engines}) as fleet:
        wait_until(lambda: set(workers_of(fleet).values()) == {"healthy"}, "every engine")
        yield fleet


def test_a_one_thread_engine_is_neither_cut_off_nor_asked_twice(fleet):
    with ThreadPoolExecutor() as pool:
        spinning = pool.submit(ask, fleet, "spins", f"spin {WORK_SECONDS}")
        waiting = pool.submit(ask, fleet, "waits", f"sleep {WORK_SECONDS}")
        wait_until(lambda: list(workers_of(fleet).values()).count("unhealthy") == 2, "new requests to avoid both")
    assert spinning.result().status_code == 200
    assert waiting.result().status_code == 200
    assert times_asked(fleet, "spins", "spin") == 1
    assert times_asked(fleet, "waits", "sleep") == 1
    assert not any(process["restarts"] for process in fleet.status()["processes"] if "spins" in process["name"])


def test_a_hung_engine_is_restarted_and_a_paused_one_only_leaves(fleet):
    (hung,) = rows(fleet, "hangs-0")
    (paused,) = rows(fleet, "pauses-0")
    ask(fleet, "pauses", "pause")
    ask(fleet, "hangs", "hang")
    wait_until(lambda: workers_of(fleet)["hangs-0"] == workers_of(fleet)["pauses-0"] == "unhealthy", "both to leave")
    assert "/health_generate got no answer" in replaced(fleet, "hangs-0", hung["pid"])["detail"]
    assert ask(fleet, "hangs", "").status_code == 200
    assert rows(fleet, "pauses-0")[0]["pid"] == paused["pid"]
    assert workers_of(fleet)["pauses-0"] == "unhealthy"


def test_an_engine_that_fails_every_request_is_restarted_unless_the_requests_are_to_blame(fleet):
    (broken,) = rows(fleet, "breaks-0")
    replicas = {name: rows(fleet, name)[0]["pid"] for name in ("both-break-0", "both-break-1")}
    for _ in range(5):
        ask(fleet, "refuses", "refuse")
        ask(fleet, "both-break", "break")
        ask(fleet, "breaks", "break")
    warning = "breaks-0 fails every request, and no other worker can take them"
    wait_until(lambda: warning in fleet.status()["warnings"], "a warning")
    assert "it answers every request with a 500" in replaced(fleet, "breaks-0", broken["pid"])["detail"]
    assert ask(fleet, "breaks", "").status_code == 200
    for name, pid in replicas.items():
        replaced(fleet, name, pid)
    assert warning not in fleet.status()["warnings"]
    assert rows(fleet, "refuses-0")[0]["restarts"] == 0


def test_an_engine_with_no_health_route_serves(fleet):
    assert ask(fleet, "no-health", "").status_code == 200


def test_the_log_has_an_engines_requests_but_not_its_probes(fleet):
    ask(fleet, "no-health", "")
    wait_until(lambda: "POST /v1/completions" in fleet.log(), "the request's line")
    assert '"GET /health' not in fleet.log()
    assert '"GET /v1/models' not in fleet.log()


def test_an_engine_that_is_not_ready_shows_its_answer(tmp_path):
    with Fleet(tmp_path, config={"engines": [entry("loads", "--health", "503")]}, wait=False) as fleet:
        wait_until(lambda: [row["detail"] for row in rows(fleet, "loads-0")] == ["GET /health answered 503"], "a cause")


def test_one_thread_engines_of_another_node_and_on_loopback_are_not_asked_twice(tmp_path):
    cluster_port = free_cluster_port()
    ports = free_port(), free_port()
    with (tmp_path / "upstreams.log").open("wb") as log:
        commands = ([*PROGRAM, str(port), "local", "--one-thread"] for port in ports)
        upstreams = [subprocess.Popen(command, stdout=log, stderr=subprocess.DEVNULL) for command in commands]
    leader_config = {"cluster": {"port": cluster_port}, "upstreams": [f"127.0.0.1:{port}" for port in ports]}
    standby_config = {
        "cluster": {"coordinator_url": f"127.0.0.1:{cluster_port}"},
        "engines": [entry("spins", "--one-thread", replicas=2, liveness_timeout=WORK_SECONDS - 2)],
    }
    try:
        with (
            Fleet(tmp_path / "leader", config=leader_config) as leader,
            Fleet(tmp_path / "standby", config=standby_config) as standby,
            ThreadPoolExecutor() as pool,
        ):
            wait_for_role(standby, "standby")
            wait_until(lambda: list(workers_of(leader).values()) == ["healthy"] * 4, "four workers")
            replies = pool.map(lambda model: ask(leader, model, f"spin {WORK_SECONDS}"), ["local", "spins"])
            assert [reply.status_code for reply in replies] == [200, 200]
            assert times_asked(standby, "spins", "spin") == 1
            assert (tmp_path / "upstreams.log").read_text() == "local was asked to spin\n"
    finally:
        for upstream in upstreams:
            upstream.kill()
            upstream.wait()
