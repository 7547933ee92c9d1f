"""The load that engines report: how it is read, and what a fleet does with it."""

import asyncio

import pytest

from coordinator.workers.client import EngineClient, ProbeError, open_session
from coordinator.workers.probes import PROBES
from ipc.link import FirstToken
from tests.support.coordinator_process import MODEL, Supervised, upstream
from tests.support.fleet import wait_until
from tests.support.scripted_engine import Scripted, listing

SGLANG_LOADS = "/v1/loads?include=core"


def read_load(engine, url):
    async def run():
        async with open_session() as session:
            return await PROBES[engine].read_load(EngineClient(session, upstream(url)))

    return asyncio.run(run())


def vllm_metrics(*ranks):
    lines = ['vllm:num_requests_waiting_by_reason{engine="0",model_name="m",reason="capacity"} 99.0']
    for rank, (running, waiting) in enumerate(ranks, 9):
        lines.append(f'vllm:num_requests_running{{engine="{rank}",model_name="m"}} {running}.0')
        lines.append(f'vllm:num_requests_waiting{{engine="{rank}",model_name="m"}} {waiting}.0')
    return "\n".join(lines).encode()


def sglang_rank(rank, running, waiting):
    return {"dp_rank": rank, "num_running_reqs": running, "num_waiting_reqs": waiting, "token_usage": 0.1}


@pytest.mark.parametrize(
    ("engine", "routes", "expected"),
    [
        ("vllm", {"/metrics": vllm_metrics((3, 1), (0, 12))}, [(3, 1), (0, 12)]),
        ("vllm", {"/metrics": b'vllm:num_requests_running{model_name="m"} 2.0'}, [(2, 0)]),
        ("vllm", {"/metrics": b'vllm:num_requests_running{engine="0"} NaN'}, []),
        ("vllm", {}, []),
        ("sglang", {SGLANG_LOADS: {"loads": [sglang_rank(1, 5, 0), sglang_rank(0, 3, 1)]}}, [(3, 1), (5, 0)]),
        ("sglang", {SGLANG_LOADS: {"loads": [sglang_rank(0, "many", 1)]}}, []),
        ("sglang", {SGLANG_LOADS: b"\xff["}, []),
        ("llamacpp", {"/slots": [{"is_processing": True}, {"is_processing": False}]}, [(1, 0)]),
        ("llamacpp", {"/slots": 501}, []),
        ("trtllm", {"/metrics": 500}, []),
    ],
)
def test_each_engines_report_is_read_and_an_odd_one_counts_as_none(engine, routes, expected):
    with Scripted(routes) as server:
        assert read_load(engine, server.url) == expected


def test_a_sleeping_llamacpp_is_not_woken():
    with Scripted({"/props": {"is_sleeping": True}, "/slots": [{"is_processing": False}]}) as server:
        assert read_load("llamacpp", server.url) == [(0, 0)]
        assert not server.hits["/slots"]


def test_a_failing_route_is_no_sign_that_the_engine_lacks_it():
    with Scripted({"/metrics": 503}) as server, pytest.raises(ProbeError):
        read_load("vllm", server.url)


def test_requests_avoid_an_engine_for_as_long_as_it_has_outside_work(tmp_path):
    routes = {"/v1/models": listing(MODEL, owned_by="vllm"), "/metrics": vllm_metrics((0, 0))}
    with (
        Scripted(routes) as shared,
        Scripted(routes) as own,
        Supervised(tmp_path, upstreams=(upstream(shared.url), upstream(own.url))) as coordinator,
    ):
        for engine in (shared, own):
            coordinator.wait_for(engine.id, state="healthy")
        link = coordinator.link()
        assert not shared.hits["/metrics"], "no request has needed a choice yet"

        def start_stream(req_id, **fields):
            chosen = link.select(req_id, **fields).worker
            link.send(FirstToken(req_id, "any"))
            return chosen

        start_stream(2, exclude=(shared.id,))
        own.routes["/metrics"] = vllm_metrics((1, 0))
        shared.routes["/metrics"] = vllm_metrics((12, 8))
        wait_until(lambda: coordinator.workers()[shared.id]["outside_requests"] > 10, "the outside work to show")
        assert coordinator.workers()[own.id]["outside_requests"] == 0
        assert {start_stream(req_id) for req_id in range(3, 9)} == {own.id}
        shared.routes["/metrics"] = vllm_metrics((0, 0))
        wait_until(lambda: coordinator.workers()[shared.id]["outside_requests"] < 4, "the outside work to fade")
        assert start_stream(9) == shared.id
