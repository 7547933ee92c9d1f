"""A run directory that vanishes, and a supervisor that runs short of descriptors or disk space."""

import contextlib
import json
import os
import resource
import shutil
import signal
import socket
import subprocess
import time

import psutil
import pytest

from tests.support.cluster import wait_for_workers, workers_of
from tests.support.engine import Engine
from tests.support.fleet import FLEETCTL, Fleet, wait_until
from tests.support.supervised_fleet import Traffic, replaced, rows, stand_in, stream, succeeds
from tests.support.tiny_model import write_tiny_model

LIVENESS_TIMEOUT = 2
# Makes the first write to a file, which is that of the lock, fail as it does on a full disk.
FULL_DISK = """
import errno, os

def write(descriptor, data):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

os.write = write
"""


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    # Too deep for a socket's address, so each process reaches the directory through a descriptor.
    directory = tmp_path_factory.mktemp("fleet") / ("deep" * 20)
    model = str(write_tiny_model(directory.with_name("tiny"), weights=False))
    config = {"model": model, "engine": "sim", "generators": 1}
    config["engines"] = [stand_in("--gap", "0.02", liveness_timeout=LIVENESS_TIMEOUT)]
    with Fleet(directory, config=config) as fleet:
        fleet.model = model
        fleet.undisturbed = {prompt: stream(fleet.http, prompt, 10, model) for prompt in Traffic.PROMPTS}
        fleet.http.close()
        yield fleet


@pytest.fixture
def fleet(running):
    running.wait_ready()
    return running


def sockets_of(fleet):
    return sorted(path.name for path in fleet.run_dir.iterdir() if path.is_socket())


def test_a_deleted_run_directory_is_made_again_and_no_request_fails(fleet):
    sockets = sockets_of(fleet)
    engines = fleet.pids("engine")
    (generator,) = fleet.pids("generator")
    with Engine("added") as added:
        succeeds(fleet.ctl("workers", "add", added.url))
        workers = dict.fromkeys(workers_of(fleet), "healthy")
        wait_for_workers(fleet, workers)
        with Traffic(fleet), Traffic(fleet, fleet.model, lambda prompt, _: fleet.undisturbed[prompt]) as generated:
            generated.flows()
            shutil.rmtree(fleet.run_dir)
            succeeds(fleet.ctl("reload"))
            replaced(fleet, "generator-0", generator)
        wait_for_workers(fleet, workers)
    assert sockets_of(fleet) == sockets
    assert fleet.run_dir.stat().st_mode & 0o777 == 0o700
    assert fleet.pids("engine") == engines
    assert json.loads(succeeds(fleet.ctl("status", "--json")))["supervisor"]["pid"] == fleet.process.pid
    second = subprocess.run([FLEETCTL, "up", "-c", fleet.config_path], capture_output=True, text=True, timeout=60)
    assert f"already running in {fleet.run_dir} (pid {fleet.process.pid})" in second.stderr


def test_only_the_process_whose_socket_was_deleted_is_replaced(fleet):
    before = {row["name"]: row["pid"] for row in fleet.status()["processes"] if row["state"] == "ready"}
    for name in "proxy.sock", "supervisor.sock":
        (fleet.run_dir / name).unlink()
    after = {"proxy": replaced(fleet, "proxy", before["proxy"])["pid"]}
    status = json.loads(succeeds(fleet.ctl("status", "--json")))
    assert {row["name"]: row["pid"] for row in status["processes"] if row["state"] == "ready"} == before | after


def test_a_reload_is_refused_while_the_run_directory_cannot_be_made(fleet):
    frontends = fleet.pids("frontend")
    moved = fleet.run_dir.with_name("moved")
    supervisor = psutil.Process(fleet.process.pid)
    supervisor.suspend()
    fleet.run_dir.rename(moved)
    fleet.run_dir.write_text("in the way")
    supervisor.resume()
    with Traffic(fleet):
        wait_until(lambda: f"cannot use {fleet.run_dir} as the run directory" in fleet.log(), "the cause")
        fleet.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "goes on as before: the run directory has lost its files" in fleet.log(), "the refusal")
    assert fleet.pids("frontend") == frontends
    (coordinator,) = fleet.pids("coordinator")
    (generator,) = fleet.pids("generator")
    fleet.run_dir.unlink()
    replaced(fleet, "coordinator", coordinator)
    replaced(fleet, "generator-0", generator)
    succeeds(fleet.ctl("status"))


def test_a_lack_of_descriptors_is_the_supervisors_own_and_costs_no_engine(fleet):
    supervisor = psutil.Process(fleet.process.pid)
    limits = supervisor.rlimit(resource.RLIMIT_NOFILE)
    engine = rows(fleet, "words-0")[0]
    frontend = rows(fleet, "frontend-0")[0]
    logged = len(fleet.log())
    with contextlib.ExitStack() as stack:
        supervisor.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        stack.callback(supervisor.rlimit, resource.RLIMIT_NOFILE, limits)
        directory = os.open(fleet.run_dir, os.O_PATH)
        stack.callback(os.close, directory)
        stack.enter_context(socket.socket(socket.AF_UNIX)).connect(f"/proc/self/fd/{directory}/supervisor.sock")
        os.kill(frontend["pid"], signal.SIGKILL)
        fleet.process.send_signal(signal.SIGHUP)
        # The shortage itself, which lasts for longer than an engine may go without passing a probe.
        until = time.monotonic() + 2 * LIVENESS_TIMEOUT
        wait_until(lambda: time.monotonic() > until)
    replaced(fleet, "frontend-0", frontend["pid"])
    assert rows(fleet, "words-0")[0]["pid"] == engine["pid"]
    log = fleet.log()[logged:]
    assert log.count("supervisor: the supervisor is out of file descriptors (its limit is 3;") == 1
    assert "the change is refused, and the fleet goes on as before" in log
    assert "words-0" not in log
    assert "Traceback" not in log


def test_a_start_on_a_full_disk_fails_in_one_line(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FULL_DISK)
    with Fleet(tmp_path, env={"PYTHONPATH": str(tmp_path)}, wait=False) as fleet:
        assert fleet.process.wait(60) == 1
    assert (
        fleet.log() == f"Error: cannot use {fleet.run_dir} as the run directory: the supervisor is out of disk space\n"
    )


@pytest.mark.parametrize("words", [["logs"], ["restart"], ["models", "load"]], ids=" ".join)
def test_a_name_that_is_not_utf8_is_refused(fleet, words):
    result = fleet.ctl(*words, os.fsdecode(b"caf\xe9"))
    assert result.returncode == 2
    assert result.stderr.endswith("Error: 'caf\\xe9' is not valid UTF-8\n")


@pytest.mark.parametrize("words", [["check"], ["status"], ["upgrade", "--run-dir", "run"]], ids=" ".join)
def test_a_command_in_a_deleted_directory_fails_in_one_line(fleet, tmp_path, words):
    command = ["sh", "-c", 'rmdir "$PWD" && exec "$@"', "sh", fleet.program, *words]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert result.stderr == "Error: the current directory has been deleted; change to one that exists\n"
