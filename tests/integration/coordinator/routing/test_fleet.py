"""Routing in a whole fleet, with two frontends."""

import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from ipc.rundir import ROUTING_FILE
from tests.support.engine import Engine
from tests.support.fleet import Fleet, wait_until
from tests.support.tiny_model import write_tiny_model


def chat(fleet, *contents, headers=None, **fields):
    """On a new connection, so that both frontends get some."""
    messages = [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]
    body = {"model": fleet.status()["models"][0], "messages": messages, "max_tokens": 2, **fields}
    return httpx.post(f"{fleet.url}/v1/chat/completions", json=body, headers=headers, timeout=60, trust_env=False)


def selections(fleet, *contents, **fields):
    """None if a frontend placed the request by itself."""
    reply = chat(fleet, *contents, **fields)
    return fleet.admin.get(f"/explain/{reply.headers['x-fleet-request-id']}").json().get("selections")


def essay(name):
    return " ".join(f"{name} {number}" for number in range(150))


@pytest.fixture(scope="module")
def generators(tmp_path_factory):
    directory = tmp_path_factory.mktemp("generators")
    with Fleet(
        directory, "--model", write_tiny_model(directory / "tiny"), "--engine", "sim", "--generators", 2
    ) as fleet:
        yield fleet


def test_follow_ups_hit_the_cache_as_predicted_and_explain_says_so(generators):
    homes = {name: chat(generators, essay(name)).headers["x-fleet-worker"] for name in "abcd"}
    assert len(set(homes.values())) == 2
    for name in "acbd":
        reply = chat(generators, essay(name), "yes", "go on")
        assert reply.headers["x-fleet-worker"] == homes[name]
    generators.wait_idle()
    reported = generators.metric("fleet_routing_reported_cached_tokens_total")
    assert generators.metric("fleet_routing_predicted_cached_tokens_total") == reported > 4 * 150
    shown = generators.ctl("explain", reply.headers["x-fleet-request-id"]).stdout
    rows = {line.split()[0]: line.split() for line in shown.splitlines() if line.startswith("generator-")}
    winner = rows.pop(homes["d"])
    assert (int(winner[1].rstrip("%")) > 80, winner[-1], [row[1] for row in rows.values()]) == (True, "chosen", ["0%"])
    assert "not among those" in generators.ctl("explain", 1).stderr


def test_a_new_coordinator_learns_the_generators_caches_from_their_events(generators):
    first = chat(generators, essay("e"), cache_salt="s")
    (coordinator,) = (process for process in generators.tree() if process.pid in generators.pids("coordinator"))
    coordinator.suspend()
    (generators.run_dir / ROUTING_FILE).unlink(missing_ok=True)
    coordinator.kill()
    wait_until(lambda: generators.pids("coordinator") not in ([], [coordinator.pid]), "a new coordinator")
    home = first.headers["x-fleet-worker"]
    wait_until(lambda: any(w["index_entries"] for w in generators.status()["workers"] if w["id"] == home), "a replay")
    wait_until(lambda: all(selections(generators, "hi") for _ in range(12)), "both frontends to be back")
    chosen = selections(generators, essay("e"), cache_salt="s")[0]["candidates"][0]
    assert (chosen["worker"], chosen["cached_share"] > 0.9) == (home, True)


def test_limits_hold_across_frontends_and_conversations_stay_put(tmp_path):
    release, arrived = threading.Event(), []

    def hold(visit):
        arrived.append(visit)
        release.wait(60)
        visit.send_json({"choices": []})

    config = {"policy": "conversation", "limits": {"max_in_flight": 2, "queue_size": 3}}
    with (
        Engine("m") as one,
        Engine("m") as two,
        Fleet(tmp_path, "--upstream", one.url, "--upstream", two.url, config=config) as fleet,
        ThreadPoolExecutor(5) as pool,
    ):
        for naming in {"headers": {"x-session-id": "a"}}, {"prompt_cache_key": "b"}:
            assert len({chat(fleet, str(number), **naming).headers["x-fleet-worker"] for number in range(4)}) == 1
        fleet.wait_idle()
        for engine in one, two:
            engine.scripts.extend([hold] * 5)
        try:
            replies = [pool.submit(chat, fleet, "hi") for _ in range(5)]
            wait_until(lambda: fleet.status()["queued"] == 3 and len(arrived) == 2, "a full queue")
            refused = chat(fleet, "hi")
            assert (refused.status_code, int(refused.headers["retry-after"]) > 0, len(arrived)) == (429, True, 2)
        finally:
            release.set()
        assert [reply.result().status_code for reply in replies] == [200] * 5


def test_conversations_stay_on_their_engines_when_the_coordinator_is_killed(tmp_path):
    with Engine() as one, Engine() as two, Fleet(tmp_path, "--upstream", one.url, "--upstream", two.url) as fleet:
        homes = {name: chat(fleet, essay(name)).headers["x-fleet-worker"] for name in "ab"}
        fleet.wait_idle()
        path = fleet.run_dir / ROUTING_FILE
        for _ in range(2):  # The first save may have begun before the last request.
            path.unlink(missing_ok=True)
            wait_until(path.exists, "the index to be saved")
        (coordinator,) = (process for process in fleet.tree() if process.pid in fleet.pids("coordinator"))
        coordinator.kill()
        wait_until(lambda: fleet.pids("coordinator") not in ([], [coordinator.pid]), "a new coordinator")
        wait_until(lambda: all(selections(fleet, "hi") for _ in range(12)), "both frontends to be back")
        for name, home in homes.items():
            chosen = selections(fleet, essay(name), "yes", "go on")[0]["candidates"][0]
            assert (chosen["worker"], chosen["cached_share"] > 0.9) == (home, True)
