"""`fleetctl upgrade` between builds of this code, under load from clients that never retry."""

import contextlib
import os
import signal
import socket
import subprocess

import psutil
import pytest

from fleet.supervisor.system.run_directory import try_lock
from ipc.control import ControlReply, ControlResult, Status
from ipc.wire import FrameReader, frame
from tests.support.cluster import (
    cluster_of,
    free_cluster_port,
    streamed_text,
    wait_for_role,
    wait_for_workers,
    workers_of,
)
from tests.support.engine import Engine
from tests.support.fleet import Fleet, wait_until
from tests.support.releases import Installation
from tests.support.supervised_fleet import Traffic, is_running, model_entry, replaced, replicas_of, rows, succeeds
from tests.support.upgraded_fleet import UpgradedFleet

# Holds the new supervisor between its exec and its imports, for as long as a file exists.
PAUSE = """
import os, sys, time
if "take-over" in sys.argv:
    open({path!r}, "w").close()
    while os.path.exists({path!r}):
        time.sleep(0.01)
import asyncio
"""


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    spare = model_entry("spare", min_replicas=0, max_replicas=2)
    with UpgradedFleet(tmp_path_factory.mktemp("fleet"), engines=[spare], drain_timeout=3) as fleet:
        yield fleet


@pytest.fixture
def fleet(running):
    running.wait_ready()
    return running


@contextlib.contextmanager
def between_supervisors(fleet):
    """Starts an upgrade, and yields its command once the old supervisor's code has gone."""
    marker = fleet.directory / "paused"
    command = [fleet.program, "upgrade", "--run-dir", fleet.run_dir]
    with (
        fleet.build.edited("fleet/supervisor/__main__.py", "\nimport asyncio\n", PAUSE.format(path=str(marker))),
        subprocess.Popen(command, env=fleet.env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as caller,
    ):
        try:
            yield caller, lambda: wait_until(marker.exists, "the exec", 90), marker.unlink
        finally:
            marker.unlink(missing_ok=True)
            caller.kill()


def test_an_upgrade_to_the_next_wire_version_loses_no_request_state_or_output(fleet):
    with Engine("added") as added:
        succeeds(fleet.ctl("workers", "add", added.url))
        succeeds(fleet.ctl("scale", "spare=1"))
        fleet.wait_ready()
        workers = set(workers_of(fleet))
        version = fleet.status()["supervisor"]["version"]
        descriptors, _ = fleet.supervisor_footprint()
        name = psutil.Process(fleet.process.pid).name()
        fleet.config_path.write_text("an upgrade: [does not read this")
        fleet.install_other_build()
        with Traffic(fleet) as relayed, fleet.generated_traffic() as generated:
            generated.flows()
            fleet.upgrade()
        fleet.write_config(fleet.config)
        assert set(workers_of(fleet)) == workers
    succeeds(fleet.ctl("workers", "remove", added.url.removeprefix("http://")))
    assert fleet.status()["supervisor"]["version"] not in (None, version)
    assert len(replicas_of(fleet, "spare")) == 1
    sent = relayed.done + generated.done
    wait_until(lambda: fleet.metric("fleet_requests_total") == sent, "both builds' requests to be counted")
    assert fleet.check_that_no_output_is_lost() > 50
    wait_until(lambda: fleet.supervisor_footprint()[0] <= descriptors, "the supervisor to hold no more descriptors")
    supervisor = psutil.Process(fleet.process.pid)
    assert supervisor.name() == name
    assert "fleetctl up" in " ".join(supervisor.cmdline())
    second = subprocess.run([fleet.program, "up", "-c", fleet.config_path], capture_output=True, text=True, timeout=60)
    assert "a fleet is already running" in second.stderr


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        (
            "fleet/supervisor/supervisor.py",
            "\nimport os",
            "\nimport half_installed",
            "No module named 'half_installed'",
        ),
        ("fleet/supervisor/handover.py", "FORMAT = ", "FORMAT = 98 + ", "has format 1, and this release reads 99"),
        ("fleet/generator/engines/sim.py", "\nclass ", "\nclss ", "engine sim cannot be imported: SyntaxError"),
        ("frontends/__main__.py", "\nimport ", "\nimport half_installed, ", "No module named 'half_installed'"),
        (
            "coordinator/core/coordinator.py",
            "await self.keys.start()",
            "await self.keys.begin()",
            "the installed coordinator cannot start: it exited with code 1: AttributeError",
        ),
        (
            "fleet/proxy/server.py",
            "router.bind(endpoint)",
            "router.bind('nowhere')",
            "the installed proxy cannot start: cannot listen on",
        ),
        (
            "fleet/generator/core.py",
            "boot = child.boot",
            "boot = child.shoe",
            "the installed generator cannot start: the sim engine failed: AttributeError",
        ),
    ],
    ids=["supervisor", "state", "engine", "frontend", "coordinator", "proxy", "generator"],
)
def test_code_that_cannot_start_changes_nothing(fleet, name, old, new, cause):
    before = fleet.own_pids(), fleet.status()["supervisor"]
    with fleet.build.edited(name, old, new):
        result = fleet.ctl("upgrade")
    assert result.returncode == 1
    assert cause in result.stderr
    fleet.wait_ready()
    assert (fleet.own_pids(), fleet.status()["supervisor"]) == before


def test_what_happens_between_the_two_supervisors_is_acted_on_by_the_second(fleet):
    fleet.install_other_build()
    engine = rows(fleet, "words-0")[0]
    request = frame(Status())
    with between_supervisors(fleet) as (caller, wait_for_exec, resume), socket.socket(socket.AF_UNIX) as early:
        early.settimeout(60)
        early.connect(str(fleet.run_dir / "supervisor.sock"))
        early.sendall(request[:5])
        wait_until(lambda: fleet.log().count("upgrading") > fleet.log().count("the upgrade "), "the upgrade to begin")
        assert "another upgrade is under way" in fleet.ctl("upgrade").stderr
        wait_for_exec()
        reloads = fleet.log().count("reloading")
        os.kill(engine["pid"], signal.SIGKILL)
        fleet.process.send_signal(signal.SIGHUP)
        early.sendall(request[5:])
        body = {"model": fleet.generated_model, "prompt": "meanwhile", "max_tokens": 5, "stream": True}
        with fleet.http.stream("POST", "/v1/completions", json=body) as reply:
            assert streamed_text(reply.iter_lines()) == fleet.generated_text("meanwhile", 5)
        resume()
        assert caller.wait(90) == 0, caller.stdout.read()
        reader = FrameReader(ControlReply)
        results = wait_until(lambda: [each for each in reader.feed(early.recv(2**16)) if type(each) is ControlResult])
    assert results[0].status["supervisor"]["pid"] == fleet.process.pid
    assert "SIGKILL" in replaced(fleet, "words-0", engine["pid"])["detail"]
    assert fleet.log().count("reloading") == reloads + 1
    fleet.check_that_no_output_is_lost()


def test_a_stop_between_the_supervisors_is_clean(fleet):
    with between_supervisors(fleet) as (caller, wait_for_exec, resume):
        wait_for_exec()
        family = fleet.tree()
        fleet.process.terminate()
        resume()
        assert caller.wait(90) == 1
        assert "the fleet is stopping" in caller.stdout.read()
    assert fleet.process.wait(60) == 0
    assert not any(map(is_running, family))
    assert [path.name for path in fleet.run_dir.iterdir()] == ["lock"]
    assert "supervisor: | Traceback" not in fleet.log()


def test_a_node_upgrades_to_a_wire_version_that_its_leader_does_not_have(running, tmp_path):
    port = free_cluster_port()
    shared = {"model": running.generated_model, "engine": "sim", "http_workers": 1}
    secret = {"secret": "the same on every node"}
    old, new = running.builds
    installation = Installation(old, tmp_path)
    leading = shared | {"cluster": {"port": port, **secret}, "generators": 1}
    following = shared | {"cluster": {"coordinator_url": f"127.0.0.1:{port}", **secret}, "generators": 0}
    with (
        Fleet(tmp_path / "host", config=leading, wait=False) as host,
        Fleet(tmp_path / "guest", config=following, env=installation.env) as guest,
    ):
        host.wait_ready()
        installation.upgrade(new.directory)
        with new.edited("coordinator/cluster/nodes/election.py", "\nclass ", "\nclss "):
            assert "coordinator cannot be imported: SyntaxError" in guest.ctl("upgrade").stderr
        with Traffic(guest, running.generated_model, running.generated_text):
            assert "upgraded to" in succeeds(guest.ctl("upgrade"))
            wait_for_role(guest, "standby", degraded=False)
        assert cluster_of(guest)["node"] == 1
        wait_for_workers(guest, {"node-0/generator-0": "healthy"})
        assert guest.status()["supervisor"]["version"] != host.status()["supervisor"]["version"]
        with (guest.directory / "state/node.lock").open() as lock:
            assert not try_lock(lock.fileno())
