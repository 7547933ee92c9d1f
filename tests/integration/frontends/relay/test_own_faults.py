"""Fleet's own troubles hold up no request that it can serve, and are blamed on no engine."""

import contextlib
import errno
import socket

import httpx
import psutil
import pytest

from ipc import shortage
from tests.support.engine import Visit
from tests.support.fleet import wait_until
from tests.support.http import COMPLETIONS, RawClient, completion, post_bytes

CONFIG = {"log": {"access": True}, "hang_timeout": 60}
REQUEST = post_bytes(COMPLETIONS, completion())
OUT_OF_DESCRIPTORS = "this process is out of file descriptors"


@contextlib.contextmanager
def descriptor_limit(pids, limit):
    processes = [psutil.Process(pid) for pid in pids]
    soft, hard = processes[0].rlimit(psutil.RLIMIT_NOFILE)
    for process in processes:
        process.rlimit(psutil.RLIMIT_NOFILE, (limit, hard))
    try:
        yield
    finally:
        for process in processes:
            process.rlimit(psutil.RLIMIT_NOFILE, (soft, hard))


def assert_no_engine_was_blamed(fleet):
    assert {worker["state"] for worker in fleet.status()["workers"]} == {"healthy"}
    assert fleet.metric("fleet_worker_ejections_total") == 0


def test_a_frozen_supervisor_blocks_no_request_and_the_lost_log_lines_are_counted(pair):
    fleet = pair.fleet
    # Each of these characters takes six bytes in the log's pipe, so that few requests fill it.
    request = post_bytes(COMPLETIONS, completion(), b"x-request-id: " + b"\xff" * 200 + b"\r\n")
    logged_before = fleet.log().count("request request_id=")
    sent = 0

    def drops_lines():
        nonlocal sent
        assert {client.send(request).read_reply()[0] for _ in range(100)} == {200}
        sent += 100
        return fleet.metric("fleet_log_lines_dropped_total", role="frontend")

    supervisor = psutil.Process(fleet.process.pid)
    supervisor.suspend()
    try:
        with RawClient(fleet.port) as client:
            wait_until(drops_lines, "lines to be dropped", timeout=90)
    finally:
        supervisor.resume()
    wait_until(lambda: "lines were dropped while the supervisor did not read them" in fleet.log(), "the notice")
    dropped = fleet.metric("fleet_log_lines_dropped_total")
    assert fleet.log().count("request request_id=") - logged_before + dropped >= sent


def test_idle_admin_connections_use_up_no_descriptors_and_lock_nobody_out(pair):
    fleet = pair.fleet
    with descriptor_limit(fleet.pids("coordinator"), 128), contextlib.ExitStack() as stack:
        for _ in range(200):
            stack.enter_context(socket.create_connection(("127.0.0.1", fleet.admin_port)))
        status = httpx.get(f"{fleet.admin_url}/status", trust_env=False, verify=False).json()
        assert status["ready"] and not status["warnings"]
        assert psutil.Process(*fleet.pids("coordinator")).num_fds() < 100


def test_a_coordinator_with_no_descriptor_says_so_once_and_keeps_its_engines(pair):
    fleet = pair.fleet
    with descriptor_limit(fleet.pids("coordinator"), 3):
        start = fleet.status()["time"]
        # Unanswered probes would eject an engine after four seconds.
        wait_until(lambda: fleet.status()["time"] > start + 6, "some rounds of probes", interval=0.5)
        assert "the coordinator is out of file descriptors (its limit is 3;" in fleet.status()["warnings"][0]
        assert_no_engine_was_blamed(fleet)
    assert fleet.log().count(f"coordinator: {OUT_OF_DESCRIPTORS}") == 1


def test_a_frontend_with_no_descriptor_says_so_to_the_client_and_the_log(pair):
    fleet = pair.fleet
    with RawClient(fleet.port) as client:
        name = "frontend-" + client.send(REQUEST).read_reply()[1]["x-fleet-frontend"].removeprefix("frontend-")
        for engine in pair.engines:
            engine.default_script = lambda visit: Visit.generate(visit) or visit.hang_up()
        with descriptor_limit(fleet.pids("frontend"), 3):

            def refusal():
                status, headers, body = client.send(REQUEST).read_reply()
                return status != 200 and (status, headers["x-fleet-worker"], body.decode())

            status, worker, body = wait_until(refusal, "the kept connections to run out")
            wait_until(lambda: fleet.log().count(f": {OUT_OF_DESCRIPTORS} (") >= 2, "both frontends to report")
        assert (status, worker) == (503, None) and "The frontend is out of file descriptors" in body
        assert client.send(REQUEST).read_reply()[0] == 200
    assert fleet.log().count(f"{name}: {OUT_OF_DESCRIPTORS}") == 1
    assert_no_engine_was_blamed(fleet)


@pytest.mark.parametrize("number", [errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ECONNREFUSED, errno.ETIMEDOUT])
def test_only_a_lack_of_our_own_counts_as_one(number):
    is_ours = number in (errno.EADDRNOTAVAIL, errno.ENOBUFS)
    assert bool(shortage.behind_failed_connection(OSError(number, "failed"))) == is_ours


@pytest.mark.parametrize("status", [b"000", b"099", b"101", b"150", b"600", b"999", b"20", b"2000", b"-20"])
def test_a_status_that_http_lacks_is_the_engines_failure_and_the_request_is_retried(pair, status):
    reply = b"HTTP/1.1 %b Odd\r\ncontent-length: 2\r\n\r\n{}" % status
    pair.scripts.append(lambda visit: visit.send(reply))
    assert pair.fleet.http.post(COMPLETIONS, json=completion()).status_code == 200
    assert len(pair.seen) == 2


def test_an_engine_that_answers_probes_with_such_a_status_is_unhealthy(pair):
    fleet = pair.fleet
    pair.engines[0].health = lambda visit: visit.send(b"HTTP/1.1 099 Odd\r\ncontent-length: 2\r\n\r\n{}")
    wait_until(lambda: "answered 099" in str(fleet.status()["workers"]), "the cause to be shown")
    pair.engines[0].reset()
    wait_until(lambda: all(worker["state"] == "healthy" for worker in fleet.status()["workers"]))
