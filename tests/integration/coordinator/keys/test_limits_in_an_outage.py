"""Limits while the coordinator is frozen or dead, and once it is back."""

import contextlib
import itertools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.engine import Engine
from tests.support.fleet import Fleet, wait_until
from tests.support.team import ask

RULES = {
    "flight": {"max_in_flight": 6},
    "requests": {"requests_per_minute": 9},
    "tokens": {"tokens_per_minute": 90},  # Each request takes 10.
    "day": {"tokens_per_day": 90},
    "month": {"tokens_per_month": 90},
}
TROUBLES = ("frozen", "killed")
WORKER_LIMIT = 8


@pytest.fixture(scope="module")
def engine():
    with Engine() as engine:
        yield engine


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, engine):
    keys = [
        {"name": f"{name}-{trouble}", "key": f"{name}-{trouble}", **rules}
        for name, rules in RULES.items()
        for trouble in TROUBLES
    ]
    config = {
        "http_workers": 3,
        "hang_timeout": 60,
        "upstreams": [engine.url],
        "limits": {"max_in_flight_per_worker": WORKER_LIMIT},
        "api_keys": [*keys, {"name": "free", "key": "free"}],
    }
    with Fleet(tmp_path_factory.mktemp("fleet"), config=config) as fleet:
        yield fleet
        assert "Traceback" not in fleet.log()


@contextlib.contextmanager
def outage(fleet, trouble):
    """The supervisor is frozen as well when the coordinator is killed, so that no successor comes until the end."""
    coordinator = psutil.Process(*fleet.pids("coordinator"))
    frozen = coordinator if trouble == "frozen" else psutil.Process(fleet.process.pid)
    frozen.suspend()
    try:
        if trouble == "killed":
            coordinator.send_signal(signal.SIGKILL)
        yield
    finally:
        frozen.resume()
    fleet.wait_ready()


def wait_for_the_coordinator_to_decide(fleet):
    def decides():
        before = fleet.metric("fleet_local_selections_total")
        assert {ask(fleet, "free").status_code for _ in range(12)} == {200}
        return fleet.metric("fleet_local_selections_total") == before

    wait_until(decides, "the frontends to go back to the coordinator")


@pytest.mark.parametrize("trouble", TROUBLES)
def test_windows_and_budgets_count_what_is_admitted_before_during_and_after(fleet, engine, trouble):
    engine.reset()
    keys = [f"{name}-{trouble}" for name in RULES if name != "flight"]

    def admitted(keys, tries):
        return {sum(ask(fleet, key).status_code == 200 for _ in range(tries)) for key in keys}

    wait_for_the_coordinator_to_decide(fleet)
    assert admitted(keys, 3) == {3}
    with outage(fleet, trouble):
        assert admitted(keys, 3) == {3}
    wait_for_the_coordinator_to_decide(fleet)
    assert admitted(keys, 2) == {2}
    with outage(fleet, trouble):
        assert admitted(keys, 9) == {1}
    wait_for_the_coordinator_to_decide(fleet)
    assert admitted(keys, 3) == {0}


@pytest.mark.parametrize("trouble", TROUBLES)
def test_requests_in_flight_never_exceed_a_keys_limit_or_a_workers(fleet, engine, trouble):
    engine.reset()
    release = threading.Event()
    engine.default_script = lambda visit: release.wait(60) and visit.generate()
    key = f"flight-{trouble}"
    with ThreadPoolExecutor(32) as pool:
        try:
            limited = [pool.submit(ask, fleet, key) for _ in range(4)]
            wait_until(lambda: engine.running == 4)
            with outage(fleet, trouble):
                limited += [pool.submit(ask, fleet, key) for _ in range(12)]
                wait_until(lambda: sum(reply.done() for reply in limited) == 10, "the excess to be refused")
                free = [pool.submit(ask, fleet, "free") for _ in range(9)]
                wait_until(lambda: engine.running == WORKER_LIMIT, "the worker to be filled")
            wait_until(lambda: fleet.status()["queued"] == 7, "the rest to wait at the coordinator")
            assert {ask(fleet, key).status_code for _ in range(6)} == {429}
            assert engine.most_running == WORKER_LIMIT
        finally:
            release.set()
        statuses = [reply.result().status_code for reply in itertools.chain(limited, free)]
    assert (statuses.count(200), statuses.count(429)) == (15, 10)
    fleet.wait_idle()
