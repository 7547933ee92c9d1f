"""What probing learns of each engine."""

import asyncio

import pytest

from coordinator.workers.cards import MAX_MODELS, list_models
from coordinator.workers.client import EngineClient, ProbeError, open_session
from coordinator.workers.probes import describe
from ipc.workers import EngineFacts, KvEventSource
from tests.support.coordinator_process import upstream
from tests.support.scripted_engine import Scripted, listing
from tests.support.standins import LightllmMaster, Sglang, Trtllm, Vllm


def inspect(url, **fields):
    async def run():
        async with open_session() as session:
            client = EngineClient(session, upstream(url, **fields))
            cards = await list_models(client)
            return cards, await describe(client, cards, with_events=True)

    return asyncio.run(run())


def described(routes, **fields):
    with Scripted(routes) as engine:
        return inspect(engine.url, **fields)[1]


@pytest.mark.parametrize(
    ("server", "name", "ranks"),
    [
        (lambda: Vllm(dp_size=3), "vllm", 3),
        (lambda: Sglang("prefill", dp_size=2), "sglang", 2),
        (lambda: Sglang(version="0.5.5", dp_size=4), "sglang", 4),
        (lambda: Trtllm("prefill"), "trtllm", 1),
        (LightllmMaster, "lightllm", 1),
    ],
)
def test_each_stand_in_is_recognised(server, name, ranks):
    with server() as engine:
        facts = inspect(engine.url, dp_aware=True)[1].facts
    assert (facts.name, facts.dp_size) == (name, ranks)


@pytest.mark.parametrize(
    ("routes", "fields", "expected"),
    [
        ({}, {}, EngineFacts()),
        ({"/version": {"version": "2.1"}}, {}, EngineFacts()),
        ({"/version": {"version": "0.35.0"}}, {"role": "context"}, EngineFacts(name="vllm", version="0.35.0")),
        (
            {"/props": {"default_generation_settings": {}, "build_info": "b1"}},
            {},
            EngineFacts(name="llamacpp", version="b1"),
        ),
        ({"/api/version": {"version": "0.24.0"}}, {}, EngineFacts(profile="ollama", version="0.24.0")),
        ({"/server_info": b"<html>", "/props": [1], "/version": b"\xff"}, {}, EngineFacts()),
        ({"/server_info": b"[" * 10**5}, {}, EngineFacts()),
        (
            {"/get_server_info": b'{"dp_size": 2, "ttl": Infinity, "disaggregation_bootstrap_port": 9}'},
            {},
            EngineFacts(name="sglang", dp_size=2, bootstrap_port=9),
        ),
        ({"/server_info": {"dp_size": "x", "version": ["y"], "kv_events": 3}}, {}, EngineFacts(name="sglang")),
        (
            {"/server_info": {"disaggregated_params": {"ctx_dp_rank": None, "ctx_info_endpoint": ["tcp://h:1"]}}},
            {},
            EngineFacts(name="trtllm", transfer_params={"ctx_dp_rank": None, "ctx_info_endpoint": ["tcp://h:1"]}),
        ),
        ({"/server_info": {"disaggregated_params": {"too large": 2**70}}}, {}, EngineFacts(name="trtllm")),
    ],
)
def test_facts_come_from_whatever_routes_it_has(routes, fields, expected):
    assert described(routes, **fields).facts == expected


def test_an_unclear_answer_holds_back_only_a_worker_that_needs_it():
    assert not described({"/server_info": 500}).complete
    with pytest.raises(ProbeError, match="/server_info answered 500"):
        described({"/server_info": 500}, role="context")


def test_vllm_event_sources_are_dialled_at_the_engines_host():
    sources = {
        "0": {"endpoint": "tcp://*:5557", "replay_endpoint": "tcp://0.0.0.0:5657", "topic": "kv"},
        "1": {"endpoint": "tcp://*:5558", "replay_endpoint": None},
        "2": {"endpoint": "inproc://events"},
    }
    found = described({"/kv_event_sources": sources}, engine="vllm")
    assert found.event_source_of(0) == KvEventSource(
        endpoint="tcp://127.0.0.1:5557", replay_endpoint="tcp://127.0.0.1:5657", topic="kv"
    )
    assert found.event_source_of(1) == KvEventSource(endpoint="tcp://127.0.0.1:5558")
    assert found.event_source_of(2) is None and found.event_source_of(None) is None


def test_a_vllm_server_that_holds_later_ranks_of_a_group_counts_them_from_zero():
    sources = {"4": {"endpoint": "tcp://*:5561"}, "5": {"endpoint": "tcp://*:5562"}}
    found = described({"/kv_event_sources": sources}, engine="vllm", dp_aware=True)
    ports = [found.event_source_of(rank).endpoint[-4:] for rank in range(found.facts.dp_size)]
    assert ports == ["5561", "5562"]


def test_mooncake_engine_ids_are_by_rank_and_the_side_port_gets_no_key():
    with Scripted({"/query": {"0": {"engine_id": "e0"}, "1": {"engine_id": "e1"}}}) as bootstrap:
        options = {"role": "context", "engine": "vllm", "kv_connector": "mooncake", "bootstrap_port": bootstrap.port}
        found = described({}, api_key="k", **options)
        assert [found.facts_of(rank).engine_id for rank in (None, 0, 1)] == ["e0", "e0", "e1"]
        assert bootstrap.credentials == {None}
        bootstrap.routes["/query"] = {}
        with pytest.raises(ProbeError, match="check `bootstrap_port`"):
            described({}, **options)


def test_the_list_of_models_is_bounded():
    with Scripted({"/v1/models": listing("x" * 1000, *map(str, range(2 * MAX_MODELS)))}) as engine:
        assert list(inspect(engine.url)[0]) == list(map(str, range(MAX_MODELS - 1)))


@pytest.mark.parametrize("answer", [404, b"<html>", {"data": [{"id": 3}]}, {"data": []}])
def test_an_engine_that_names_no_model_is_told_apart(answer):
    with pytest.raises(ProbeError, match="named no model"):
        described({"/v1/models": answer})
