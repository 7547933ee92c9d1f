"""Children that die or hang, under load from clients that never retry."""

import json
import os
import signal
import socket
import time

import psutil
import pytest

from tests.support.fleet import Fleet, wait_until
from tests.support.supervised_fleet import Traffic, is_running, replaced, rows, stand_in, stream, succeeds
from tests.support.tiny_model import write_tiny_model

HANG_TIMEOUT = 2
# Fails for as long as the file named by $0 exists, and otherwise runs an engine with a helper process.
FRAGILE = 'if [ -e "$0" ]; then echo "device $DEVICE is lost"; exit 1; fi; sleep 600 & "$@"'
STICKS_ON_SIGUSR1 = """
import signal

def spin(*_):
    while True:
        pass

signal.signal(signal.SIGUSR1, spin)
"""


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fleet")
    entry = stand_in(devices=[7], device_variable="DEVICE", liveness_timeout=HANG_TIMEOUT, stop_timeout=1)
    entry["command"] = ["sh", "-c", FRAGILE, str(directory / "broken"), *entry["command"]]
    config = {"model": str(write_tiny_model(directory / "tiny", weights=False)), "engine": "sim", "generators": 2}
    config |= {"engine_options": {"decode_tokens_per_second": 100}, "hang_timeout": HANG_TIMEOUT, "engines": [entry]}
    (directory / "sitecustomize.py").write_text(STICKS_ON_SIGUSR1)
    with Fleet(directory, config=config, env={"PYTHONPATH": str(directory)}) as fleet:
        fleet.config = config
        fleet.undisturbed = {prompt: stream(fleet.http, prompt, 10, config["model"]) for prompt in Traffic.PROMPTS}
        fleet.http.close()
        yield fleet


@pytest.fixture
def fleet(running):
    running.wait_ready()
    return running


def traffic(fleet):
    return Traffic(fleet, fleet.config["model"], lambda prompt, tokens: fleet.undisturbed[prompt])


def pid_of(fleet, name):
    return rows(fleet, name)[0]["pid"]


@pytest.mark.parametrize("name", ["coordinator", "proxy", "generator-0"])
def test_a_killed_child_is_restarted_and_no_request_fails(fleet, name):
    (before,) = rows(fleet, name)
    with traffic(fleet) as load:
        load.flows()
        os.kill(before["pid"], signal.SIGKILL)
        after = replaced(fleet, name, before["pid"])
    assert after["restarts"] == before["restarts"] + 1 and "SIGKILL" in after["detail"]
    fleet.wait_idle()


def test_a_frontend_that_someone_else_stops_is_replaced_while_it_drains(fleet):
    pid = pid_of(fleet, "frontend-0")
    idle = [socket.create_connection(("127.0.0.1", fleet.port)) for _ in range(30)]
    with traffic(fleet) as load:
        load.flows()
        os.kill(pid, signal.SIGHUP)  # It is meant for the supervisor.
        os.kill(pid, signal.SIGTERM)
        replaced(fleet, "frontend-0", pid)
        assert [row["state"] for row in rows(fleet, "frontend-0")] == ["ready", "draining"]
    for connection in idle:
        connection.close()


def test_connections_that_wait_on_a_dead_frontend_are_served_by_its_replacement(fleet):
    victim = psutil.Process(pid_of(fleet, "frontend-1"))
    victim.suspend()
    waiting = [socket.create_connection(("127.0.0.1", fleet.port), timeout=60) for _ in range(30)]
    for connection in waiting:
        connection.sendall(b"GET /v1/models HTTP/1.1\r\nhost: fleet\r\n\r\n")
    victim.kill()
    for connection in waiting:
        with connection:
            assert connection.recv(12) == b"HTTP/1.1 200"


def test_frozen_and_stuck_children_are_replaced(fleet):
    frozen = {name: pid_of(fleet, name) for name in ("coordinator", "generator-1")}
    # The engine's own process, below the shell that the supervisor started.
    shell = psutil.Process(pid_of(fleet, "words-0"))
    family, stuck = shell.children(), pid_of(fleet, "proxy")
    with traffic(fleet):
        for pid in (*frozen.values(), family[-1].pid):
            os.kill(pid, signal.SIGSTOP)
        os.kill(stuck, signal.SIGUSR1)
        for name, pid in {**frozen, "words-0": shell.pid, "proxy": stuck}.items():
            assert "hung" in replaced(fleet, name, pid)["detail"]
    assert not any(map(is_running, family))
    fleet.wait_idle()


def test_a_supervisor_that_was_stopped_kills_no_one_when_it_wakes(fleet):
    before, family = fleet.status()["processes"], fleet.tree()
    for process in family:
        process.suspend()
    time.sleep(HANG_TIMEOUT + 0.5)  # The outage itself, as when a machine is suspended.
    for process in family:
        process.resume()
    with traffic(fleet):
        assert json.loads(succeeds(fleet.ctl("status", "--json")))["ready"]
    assert [row["pid"] for row in fleet.status()["processes"]] == [row["pid"] for row in before]


def test_a_crash_loop_backs_off_and_shows_its_last_output_while_the_rest_serves(fleet):
    (fleet.directory / "broken").touch()
    shell, restarts = psutil.Process(pid_of(fleet, "words-0")), rows(fleet, "words-0")[0]["restarts"]
    family = shell.children()
    with traffic(fleet):
        shell.kill()
        wait_until(lambda: rows(fleet, "words-0")[0]["restarts"] >= restarts + 3, "a crash loop")
        wait_until(lambda: fleet.metric("fleet_process_backoff", role="engine") == 1, "the metric")
        assert "Last output of words-0:\n  device 7 is lost" in succeeds(fleet.ctl("status"))
    assert not any(map(is_running, family))
    assert "words-0: device 7 is lost" in fleet.log()
    (fleet.directory / "broken").unlink()
    replaced(fleet, "words-0", shell.pid)


def test_scaling_generators_loses_nothing(fleet):
    kept = pid_of(fleet, "generator-0")
    with traffic(fleet) as load:
        succeeds(fleet.ctl("scale", "--generators", 1))
        assert fleet.pids("generator") == [kept]
        load.flows()
        succeeds(fleet.ctl("scale", "--generators", 2))
    assert len(fleet.pids("generator")) == 2 and kept in fleet.pids("generator")
