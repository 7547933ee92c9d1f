"""vLLM and SGLang as their presets launch them. The tests of one engine share a fleet, and run in this order."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.fleet import wait_until
from tests.support.http import CHAT, COMPLETIONS
from tests.support.real_engines import MODEL, REPLY_SECONDS, START_SECONDS, model_path, preset, scheduler_of
from tests.support.real_fleet import TOKENS, RealFleet, supervising
from tests.support.real_requests import OpenStream, answer, assert_same_reply, counted, counting, text_of
from tests.support.supervised_fleet import is_running, rows, succeeds

pytestmark = [pytest.mark.real, pytest.mark.timeout(1200)]

PROCESS = "engine-0"


def config(name, **keys):
    entry = preset(name, name="engine", cache_events=True, stop_timeout=2, **keys)
    return {**supervising(entry), "tokenizers": {MODEL: model_path()}}


@pytest.fixture(scope="module", params=["vllm", "sglang"])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, name):
    # vLLM would start an HTTP server for each rank, which only takes longer.
    two_ranks = config(name, dp=2, args=["--api-server-count", 1] if name == "vllm" else [])
    with RealFleet(tmp_path_factory.mktemp("preset"), config=two_ranks) as fleet:
        yield fleet


def assert_cache_is_seen(fleet, worker, topic):
    """A prompt that reached the worker behind Fleet's back can be known only from its cache events."""
    body = counting(CHAT, 1, messages=[{"role": "user", "content": f"{topic}. " + "The tide turns twice a day. " * 20}])
    entries = fleet.worker(id=worker["id"])["index_entries"]
    fleet.behind(worker, "POST", CHAT, json=body)
    wait_until(lambda: fleet.worker(id=worker["id"])["index_entries"] > entries + 2, "the engine's cache events")

    reply = fleet.http.post(CHAT, json=body)
    usage = reply.json()["usage"]
    cached_share = usage["prompt_tokens_details"]["cached_tokens"] / usage["prompt_tokens"]
    assert (reply.headers["x-fleet-worker"], cached_share > 0.8) == (worker["id"], True)
    assert fleet.selections(reply)[0]["candidates"][0]["cached_share"] == pytest.approx(cached_share, abs=0.1)
    assert fleet.status()["warnings"] == []


def test_each_dp_rank_is_a_worker_whose_cache_events_reach_the_router(fleet, name):
    ranks = [(worker["engine"], worker["models"], worker["dp_rank"]) for worker in fleet.workers()]
    assert ranks == [(name, [MODEL], 0), (name, [MODEL], 1)]
    # Each rank has a cache of its own, so the engine's count of cached tokens shows which rank got the request.
    for worker, topic in zip(fleet.workers(), ("Anchors", "Buoys"), strict=True):
        assert_cache_is_seen(fleet, worker, topic)


def test_a_reload_rolls_the_engine_to_one_rank_and_no_request_fails(fleet, name):
    family = fleet.family_of(PROCESS)
    opened = OpenStream(fleet.http, COMPLETIONS, counting(COMPLETIONS, 2 * TOKENS))
    fleet.write_config(config(name))
    with ThreadPoolExecutor() as pool:
        reload = pool.submit(fleet.ctl, "reload", timeout=START_SECONDS)
        stream = opened.finish()
        assert (stream.is_whole, stream.text) == (True, counted(2 * TOKENS))
        wait_until(lambda: not any(map(is_running, family)), "the old engine to stop", START_SECONDS)
        assert text_of(answer(fleet.http, COMPLETIONS, counting(COMPLETIONS, 2))) == counted(2)
        succeeds(reload.result())
    assert [worker["dp_rank"] for worker in fleet.workers()] == [None]


def test_a_reply_equals_the_engines_own(fleet):
    body = counting(CHAT, 4)
    assert_same_reply(fleet.http.post(CHAT, json=body), fleet.behind(fleet.worker(), "POST", CHAT, json=body))


def test_the_new_engines_cache_events_reach_the_router(fleet):
    assert_cache_is_seen(fleet, fleet.worker(), "Lighthouses")


def test_an_engine_that_hangs_in_mid_stream_is_restarted(fleet):
    process = fleet.worker()["id"].partition("@")[0]  # The reload's successor has another number.
    family = fleet.family_of(process)
    with contextlib.closing(fleet.open(COMPLETIONS)):
        scheduler_of(family[0].pid).suspend()
        wait_until(lambda: not any(map(is_running, family)), "the hung engine to be ended", REPLY_SECONDS)
        wait_until(lambda: [row["restarts"] for row in rows(fleet, process)] == [1], "the restart")
