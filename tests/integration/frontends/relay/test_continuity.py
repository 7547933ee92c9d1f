"""A frontend's part in carrying on: draining, and routing while the coordinator or an engine is away."""

import contextlib
import signal
import threading

import psutil
import pytest

from tests.support.engine import SSE_HEAD, Engine, Visit, expected_text
from tests.support.fleet import Fleet, wait_until
from tests.support.http import COMPLETIONS, RawClient, Stream, completion, post_bytes

CONFIG = {"drain_timeout": 3, "hang_timeout": 60, "limits": {"max_in_flight": 4}}
REQUEST = post_bytes(COMPLETIONS, completion(stream=True))


def held_until(release):
    return lambda visit: release.wait(60) and visit.generate()


def in_flight(fleet):
    return sum(worker["in_flight"] for worker in fleet.status()["workers"])


def test_an_old_frontend_serves_a_kept_connection_once_more_and_ends_what_outlasts_the_drain(pair):
    fleet = pair.fleet
    pair.scripts.extend([Visit.generate, lambda visit: visit.generate(stop_after=1) or visit.wait_for_hang_up()])
    with RawClient(fleet.port) as idle, RawClient(fleet.port) as endless:
        assert idle.send(REQUEST).read_reply()[1]["connection"] is None
        endless.send(REQUEST).read_head()
        old = set(fleet.pids("frontend"))
        fleet.process.send_signal(signal.SIGHUP)
        wait_until(lambda: old.isdisjoint(fleet.pids("frontend")), "the old frontends to drain")
        _, headers, body = idle.send(REQUEST).read_reply()
        assert (headers["connection"], Stream(body).is_whole, idle.is_closed()) == ("close", True, True)
        assert "drain timeout" in Stream(b"".join(iter(endless.read_chunk, b""))).error


@pytest.mark.parametrize("trouble", [signal.SIGSTOP, signal.SIGKILL], ids=["frozen", "killed"])
def test_no_request_fails_without_the_coordinator_and_its_counts_are_exact_afterwards(pair, trouble):
    fleet, release = pair.fleet, threading.Event()
    pair.scripts.extend([held_until(release)] * 2)
    coordinator = psutil.Process(*fleet.pids("coordinator"))
    with RawClient(fleet.port) as before, RawClient(fleet.port) as during:
        before.send(REQUEST)
        wait_until(lambda: pair.running == 1)
        coordinator.send_signal(trouble)
        during.send(REQUEST)
        wait_until(lambda: pair.running == 2, "a request to be routed without the coordinator")
        if trouble == signal.SIGSTOP:
            coordinator.resume()
        wait_until(lambda: in_flight(fleet) == 2, "the load to be declared again")
        release.set()
        assert [Stream(client.read_reply()[2]).is_whole for client in (before, during)] == [True, True]


def test_without_the_coordinator_the_frontends_together_keep_to_a_limit(pair):
    fleet = pair.fleet
    for engine in pair.engines:
        engine.gap = 0.01
    peak, coordinator = [], psutil.Process(*fleet.pids("coordinator"))
    pair.scripts.extend([lambda visit: peak.append(pair.running) or visit.generate()] * 24)
    coordinator.suspend()
    try:
        with contextlib.ExitStack() as stack:
            clients = [stack.enter_context(RawClient(fleet.port)).send(REQUEST) for _ in range(24)]
            assert all(Stream(client.read_reply()[2]).is_whole for client in clients)
    finally:
        coordinator.resume()
    # A stand-in counts a request until just after its last byte, when the next may already have come.
    assert 2 <= sorted(peak)[len(peak) // 2] <= 4
    assert fleet.metric("fleet_local_selections_total") >= 24


def test_a_hang_up_leaves_the_queue_and_never_reaches_an_engine(pair):
    fleet, release = pair.fleet, threading.Event()
    pair.scripts.extend([held_until(release)] * 4)
    with contextlib.ExitStack() as stack:
        running = [stack.enter_context(RawClient(fleet.port)).send(REQUEST) for _ in range(4)]
        wait_until(lambda: pair.running == 4)
        with RawClient(fleet.port) as waiting:
            waiting.send(REQUEST)
            wait_until(lambda: fleet.status()["queued"] == 1, "it to be queued")
        wait_until(lambda: fleet.status()["queued"] == 0, "it to leave the queue")
        release.set()
        assert all(client.read_reply()[0] == 200 for client in running)
    assert len(pair.seen) == 4


def test_requests_leave_a_frozen_engine_long_before_their_own_limits(tmp_path):
    with Engine() as frozen, Engine() as well:
        config = {"upstreams": [frozen.url, well.url], "policy": "round_robin"}
        with Fleet(tmp_path, config=config) as fleet, contextlib.ExitStack() as stack:
            wait_until(lambda: all(worker["state"] == "healthy" for worker in fleet.status()["workers"]))
            frozen.health = Visit.wait_for_hang_up
            frozen.default_script = lambda visit: (
                visit.send(SSE_HEAD * (b'"stream"' in visit.body)) or visit.wait_for_hang_up()
            )
            clients = []
            for request in (
                REQUEST,
                REQUEST,
                post_bytes(COMPLETIONS, completion()),
                post_bytes(COMPLETIONS, completion()),
            ):
                clients.append(stack.enter_context(RawClient(fleet.port)).send(request))
                wait_until(lambda: len(frozen.seen) + len(well.seen) == len(clients))
            replies = [client.read_reply() for client in clients]
            assert ([status for status, _, _ in replies], len(frozen.seen)) == ([200] * 4, 2)
            assert {Stream(body).text for _, _, body in replies[:2]} == {expected_text("Hello", 16)}
