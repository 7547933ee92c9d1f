"""A frontend is ready only when it can route, and the fleet only while it has such a frontend."""

import os
import signal

import psutil
import pytest

from ipc.rundir import TOPOLOGY_FILE
from tests.support.fleet import wait_until
from tests.support.http import COMPLETIONS, RawClient, completion, post_bytes

CONFIG = {"hang_timeout": 60}
REQUEST = post_bytes(COMPLETIONS, completion())
WAITING = "waiting for the coordinator"


@pytest.fixture
def fleet(pair):
    yield pair.fleet
    pair.fleet.wait_ready()


def kill_all(pids):
    for pid in pids:
        os.kill(pid, signal.SIGKILL)


def statuses(fleet):
    found = set()
    for _ in range(12):
        with RawClient(fleet.port) as client:
            found.add(client.send(REQUEST).read_reply()[0])
    return found


def test_frontends_that_die_beside_a_frozen_coordinator_are_replaced_from_its_saved_topology(fleet):
    saved = fleet.run_dir / TOPOLOGY_FILE
    saved.unlink()
    wait_until(saved.exists, "the topology to be saved again")
    frontends = fleet.pids("frontend")
    coordinator = psutil.Process(*fleet.pids("coordinator"))
    coordinator.suspend()
    try:
        kill_all(frontends)
        wait_until(lambda: not any(map(psutil.pid_exists, frontends)))
        assert statuses(fleet) == {200}
    finally:
        coordinator.resume()


def test_frontends_with_no_topology_replace_none_that_work_and_take_no_connection(fleet):
    old = fleet.pids("frontend")
    waits = fleet.log().count(WAITING)
    coordinator = psutil.Process(*fleet.pids("coordinator"))
    coordinator.suspend()
    try:
        (fleet.run_dir / TOPOLOGY_FILE).unlink()
        fleet.process.send_signal(signal.SIGHUP)
        wait_until(lambda: fleet.log().count(WAITING) == waits + 2, "both new frontends to wait")
        assert statuses(fleet) == {200}
        assert all(map(psutil.pid_exists, old))
    finally:
        coordinator.resume()
    wait_until(lambda: set(old).isdisjoint(fleet.pids("frontend")), "the reload to go on")


def test_health_fails_when_the_frontends_are_dead_though_the_supervisor_cannot_say_so(fleet):
    frontends = fleet.pids("frontend")
    supervisor = psutil.Process(fleet.process.pid)
    supervisor.suspend()
    try:
        kill_all(frontends)
        wait_until(lambda: fleet.admin.get("/health").status_code == 503, "/health to fail")
    finally:
        supervisor.resume()
