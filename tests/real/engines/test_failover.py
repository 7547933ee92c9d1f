"""Two real servers behind Fleet, one of which pauses, sleeps or dies in the middle of its streams.

`tests/real/coordinator/test_engine_health.py` has the one that hangs.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.fleet import wait_until
from tests.support.http import CHAT, COMPLETIONS
from tests.support.real_fleet import RealFleet, assert_undisturbed, worker_id
from tests.support.real_requests import counting

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]


@pytest.fixture
def fleet(tmp_path, engine, second_engine):
    # With these limits, only Fleet's view of a worker's health can move a request before the test times out.
    config = {"policy": "round_robin", "timeouts": {"silence": 1800, "first_token": 1800}}
    with RealFleet(tmp_path, engine, second_engine, config=config) as fleet:
        yield fleet


def assert_served_by(fleet, engine):
    """With round robin, one of two new requests would go to the other server."""
    with ThreadPoolExecutor() as pool:
        replies = pool.map(lambda _: fleet.http.post(CHAT, json=counting(CHAT, 1)), range(2))
        assert [(reply.status_code, reply.headers["x-fleet-worker"]) for reply in replies] == [
            (200, worker_id(engine))
        ] * 2


@pytest.mark.parametrize(
    ("engine", "trouble"), [("vllm", "paused"), ("vllm", "asleep"), ("sglang", "paused")], indirect=["engine"]
)
def test_requests_leave_an_engine_that_makes_no_progress(fleet, engine, second_engine, trouble):
    opened = fleet.open(CHAT, on=second_engine)
    with getattr(second_engine, trouble)():
        assert_served_by(fleet, engine)
        assert_undisturbed(opened, engine)
        wait_until(lambda: fleet.worker(id=worker_id(second_engine))["state"] == "unhealthy", "it to leave", 60)
    assert fleet.metric("fleet_resumptions_total") == 1
    fleet.wait_healthy()
    fleet.open(COMPLETIONS, on=second_engine).close()


def test_streams_outlive_their_engine(fleet, engine, second_engine):
    streams = [fleet.open(path, on=second_engine) for path in (CHAT, COMPLETIONS)]
    second_engine.kill()
    assert_served_by(fleet, engine)
    for opened in streams:
        assert_undisturbed(opened, engine)
    wait_until(lambda: fleet.metric("fleet_resumptions_total") == 2, "two resumptions")
    assert fleet.worker(id=worker_id(second_engine))["state"] == "unhealthy"
