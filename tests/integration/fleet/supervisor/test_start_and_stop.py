import json
import os
import re
import resource
import signal
import socket
import subprocess
import sys
import threading

import httpx
import psutil
import pytest

from tests.support.engine import Engine, expected_text
from tests.support.fleet import FLEETCTL, Fleet, wait_until
from tests.support.supervised_fleet import is_running, stand_in, stream, succeeds
from tests.support.tiny_model import write_tiny_model

# Starts grandchildren that ignore SIGTERM: one in its group, and one that leaves its session and its parent.
STUBBORN = (
    'trap \'\' TERM; sleep 600 & (setsid sh -c \'echo $$ >> "$0"; exec sleep 600\' "$0" &); echo $! >> "$0"; wait'
)
SIGNALS_ITSELF = """
import os, signal, sys

def on_event(event, details):
    if event == "import" and details[0] == "fleet.cli.options" and "SEND" in os.environ:
        for name in ("SIGHUP", os.environ.pop("SEND")):
            os.kill(os.getpid(), signal.Signals[name])

sys.addaudithook(on_event)
"""


def fleetctl(*arguments, **options):
    return subprocess.run([FLEETCTL, *map(str, arguments)], capture_output=True, text=True, timeout=90, **options)


def stubborn_engine(pid_file):
    command = ["sh", "-c", STUBBORN, str(pid_file)]
    return {"name": "stubborn", "command": command, "routed": False, "probe": "none", "stop_timeout": 0.2}


def grandchildren(pid_file):
    wait_until(lambda: pid_file.exists() and len(pid_file.read_text().split()) == 2, "the grandchildren")
    return [psutil.Process(int(pid)) for pid in pid_file.read_text().split()]


def test_a_fleet_on_defaults_prints_a_curl_line_that_works_and_leaves_nothing(tmp_path):
    write_tiny_model(tmp_path / "tiny", weights=False)
    env = {**os.environ, "XDG_RUNTIME_DIR": str(tmp_path), "FLEET_COORDINATOR_PORT": "0", "FLEET_ENGINE": "sim"}
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with open(tmp_path / "out", "w") as out:
        command = ["sh", "-c", 'ulimit -Sn 256; exec "$@"', "sh", FLEETCTL, "up", "--port", "0", "--model", "tiny"]
        process = psutil.Popen(command, stdout=out, stderr=out, env=env, cwd=tmp_path)
    try:
        curl = wait_until(
            lambda: re.search(r"curl http://127.0.0.1:(\d+).*", (tmp_path / "out").read_text()), "curl", 90
        )
        answer = subprocess.run(f"{curl[0]} --noproxy '*'", shell=True, capture_output=True, timeout=60)
        assert json.loads(answer.stdout)["choices"][0]["message"]["content"]
        run_dir, family = tmp_path / "fleet" / curl[1], process.children(recursive=True)
        assert run_dir.stat().st_mode & 0o777 == 0o700
        assert family[-1].rlimit(resource.RLIMIT_NOFILE)[0] == min(hard, 2**20)

        env["FLEET_PORT"] = curl[1]
        assert re.search(r"generator-0 +any +healthy +0 +tiny", succeeds(fleetctl("status", env=env)))
        succeeds(fleetctl("down", env=env))
        assert process.wait(5) == 0
        assert not any(map(is_running, family))
        assert [path.name for path in run_dir.iterdir()] == ["lock"]
        assert f"no fleet of this user is running on port {curl[1]}" in fleetctl("status", env=env).stderr
    finally:
        if is_running(process):
            process.kill()


def test_a_second_fleet_is_refused_and_sigterm_drains_the_first(tmp_path):
    engines = [stubborn_engine(tmp_path / "pids")]
    with Engine() as engine, Fleet(tmp_path, "--upstream", engine.url, config={"engines": engines}) as fleet:
        family = fleet.tree() + grandchildren(tmp_path / "pids")
        for flags, cause in (
            (["--port", 0, "--coordinator-port", 0], f"already running in {fleet.run_dir} (pid {fleet.process.pid})"),
            (["--run-dir", tmp_path / "other"], f"127.0.0.1:{fleet.port}: the port is already in use"),
        ):
            second = fleetctl("up", "-c", fleet.config_path, *flags)
            assert (second.returncode, cause in second.stderr) == (1, True), second.stderr
        assert json.loads(succeeds(fleet.ctl("status", "--json")))["ready"]

        release, texts = threading.Event(), []
        engine.scripts.append(lambda visit: release.wait(60) and visit.generate())
        client = threading.Thread(target=lambda: texts.append(stream(fleet.http, "last", 5)))
        client.start()
        wait_until(lambda: engine.running, "the request to arrive")
        fleet.process.send_signal(signal.SIGTERM)
        wait_until(lambda: fleet.admin.get("/health").status_code == 503, "health to fail")
        wait_until(lambda: refuses(fleet.port), "new connections to be refused")
        release.set()
        client.join()
        assert texts == [expected_text("last", 5)]
        assert fleet.process.wait(30) == 0
        assert not any(map(is_running, family))
        assert not [path for path in fleet.run_dir.iterdir() if path.is_socket()]


def refuses(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def test_no_descendant_survives_a_killed_supervisor_and_the_next_start_binds(tmp_path):
    config = {"engines": [stand_in(), stubborn_engine(tmp_path / "pids")]}
    fleet = Fleet(tmp_path, config=config)
    with fleet:
        guardian = next(process for process in fleet.tree() if process.name() == "fleet-guardian")
        guardian.kill()
        wait_until(lambda: "the guardian was killed" in fleet.log(), "a new guardian")
        family = fleet.tree() + grandchildren(tmp_path / "pids")
        psutil.Process(fleet.pids("frontend")[0]).suspend()  # It cannot notice that its channel has closed.
        fleet.process.kill()
        successor = Fleet(tmp_path, "--port", fleet.port, "--coordinator-port", fleet.admin_port, wait=False)
        successor.write_config({"engines": [stand_in()]})
        with successor:
            wait_until(lambda: not any(map(is_running, family)), "every descendant to end")
            wait_until(lambda: fleet.admin.get("/health").status_code == 200, "the new fleet", 90)
            assert stream(fleet.http, "again", 3) == expected_text("again", 3)


def test_no_descendant_survives_when_the_guardian_is_killed_with_the_supervisor(tmp_path):
    config = {"http_workers": 1, "engines": [stand_in(), stubborn_engine(tmp_path / "pids")]}
    with Fleet(tmp_path, config=config) as fleet:
        family = fleet.tree() + grandchildren(tmp_path / "pids")
        guardian = next(process for process in family if process.name() == "fleet-guardian")
        guardian.suspend()
        fleet.process.kill()
        guardian.kill()
        wait_until(lambda: not any(map(is_running, family)), "every descendant to end")


@pytest.mark.parametrize(("number", "children"), [(signal.SIGINT, 2), (signal.SIGTERM, 5), (signal.SIGKILL, 4)])
def test_an_interrupted_start_leaves_no_process(tmp_path, number, children):
    with Fleet(tmp_path, config={"engines": [stand_in("--load-seconds", "600")]}, wait=False) as fleet:
        wait_until(lambda: len(fleet.tree()) > children, "the start to get that far")
        family = fleet.tree()
        fleet.process.send_signal(number)
        assert fleet.process.wait(30) == (-number if number == signal.SIGKILL else 0)
        wait_until(lambda: not any(map(is_running, family)), "every descendant to end")
        assert "Traceback" not in fleet.log()


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_signal_in_the_midst_of_its_imports_is_a_clean_stop(tmp_path, name):
    (tmp_path / "sitecustomize.py").write_text(SIGNALS_ITSELF)
    with Fleet(tmp_path, "--generators", 0, env={"PYTHONPATH": str(tmp_path), "SEND": name}, wait=False) as fleet:
        assert fleet.process.wait(30) == 0
        assert f"stopping ({name}" in fleet.log()


def test_a_stalled_download_blocks_neither_status_nor_a_stop(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as hub:
        hub.settimeout(60)
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
        }
        with (
            Fleet(tmp_path, "--model", "some/model", env={**env, "no_proxy": "*"}, wait=False) as fleet,
            hub.accept()[0],
        ):
            report = json.loads(succeeds(fleet.ctl("status", "--json")))
            assert (report["ready"], report["summary"]) == (False, "looking up some/model")
            assert "the coordinator does not answer" in report["warnings"][0]
            family = fleet.tree()
            fleet.process.terminate()
            assert fleet.process.wait(30) == 0
            assert not any(map(is_running, family))


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"command": ["./{name}", "{port}"]}, "e-0 cannot start: ./e-0: No such file or directory"),
        ({"command": ["sh", "-c", "echo out of memory; exit 7", "{port}"]}, "e-0 exited with code 7\n  out of memory"),
        ({"command": ["sh", "-c", "sleep 600", "{port}"], "start_timeout": 0.3}, "e-0 was not ready within 0.3 s"),
    ],
)
def test_a_child_that_cannot_boot_ends_up_with_the_cause(tmp_path, entry, cause):
    with Fleet(tmp_path, config={"engines": [{"name": "e", **entry}]}, wait=False) as fleet:
        assert fleet.process.wait(60) == 1
        assert f"Error: {cause}" in fleet.log()
        assert [path.name for path in fleet.run_dir.iterdir()] == ["lock"]


def test_a_fleet_whose_standard_streams_are_closed_does_not_reuse_their_numbers(tmp_path):
    fleet = Fleet(tmp_path, "--generators", 0, wait=False)
    fleet.prefix = ("sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh")
    with fleet:
        wait_until((fleet.run_dir / "supervisor.sock").exists, "the start")
        assert {os.readlink(f"/proc/{fleet.process.pid}/fd/{number}") for number in range(3)} == {os.devnull}


def test_a_shared_directory_is_not_taken_as_the_run_directory(tmp_path):
    tmp_path.chmod(0o1777)
    result = fleetctl("up", "--run-dir", tmp_path, "--port", 0, "--coordinator-port", 0, "--generators", 0)
    assert result.returncode == 1 and "must be private" in result.stderr
    assert tmp_path.stat().st_mode & 0o7777 == 0o1777


def test_a_log_that_no_one_reads_does_not_stop_the_supervisor(tmp_path):
    noise = f"import time; print(('x' * 999 + '\\n') * 8000); open({str(tmp_path / 'said')!r}, 'w'); time.sleep(600)"
    talker = {"name": "talker", "command": [sys.executable, "-c", noise], "routed": False, "probe": "none"}
    fleet = Fleet(tmp_path, config={"engines": [stand_in(), talker]})
    with subprocess.Popen([FLEETCTL, "up", "-c", fleet.config_path], stdout=-1, stderr=subprocess.STDOUT) as process:
        try:
            wait_until((tmp_path / "said").exists, "the output to be taken", 90)
            wait_until(lambda: httpx.get(f"{fleet.admin_url}/health").status_code == 200, "health", 90)
            assert fleet.metric("fleet_log_lines_dropped_total", role="supervisor") > 1000
            process.stdout.read(2**20)
            process.terminate()
            assert b"lines were dropped while nothing read the log" in process.communicate(timeout=30)[0]
        finally:
            process.kill()
