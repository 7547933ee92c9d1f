"""What engines tell the coordinator: cache events, model cards, load and descriptions of themselves."""

import asyncio

import msgspec
from prometheus_client import CollectorRegistry, Gauge, generate_latest

from coordinator.cache_events.dialects.trtllm import Decoder
from coordinator.cache_events.dialects.vllm.decoding import decode_batch
from coordinator.cache_events.events import Cleared, Event
from coordinator.cache_events.tracker import Tracker
from coordinator.routing.index.prefix_filter import PrefixFilter
from coordinator.routing.index.prefix_index import PrefixIndex
from coordinator.workers.cards import adapters_in, list_models
from coordinator.workers.client import EngineClient, ProbeError
from coordinator.workers.probes import PROBES, describe
from frontends.api.messages.models import anthropic_card
from frontends.http import json_body
from ipc.workers import WorkerSpec
from tests.support.fuzzing import bad_json, bad_msgpack, damaged, fuzz

PREFIX_FILTER = PrefixFilter()
STORED = {
    "type": "BlockStored",
    "block_hashes": [1, 2],
    "parent_block_hash": None,
    "token_ids": [5, [6, 7], 7, 8],
    "block_size": 2,
    "lora_id": None,
    "medium": "GPU",
    "extra_keys": [["salt"], None],
    "group_idx": 0,
}
VLLM_BATCH = [
    1.5,
    [STORED, ["BlockStored", [3], 2, [9, 9], 2, None], {"type": "BlockRemoved", "block_hashes": [1], "medium": "GPU"}],
]
BLOCKS = [{"block_hash": name, "tokens": [{"token_id": 5}, {"token_id": 6}], "lora_id": None} for name in (1, 2)]
TRTLLM_BATCH = [
    {"event_id": 0, "window_size": 8, "data": {"type": "stored", "parent_hash": None, "blocks": BLOCKS}},
    {"event_id": 1, "attention_dp_rank": 0, "data": {"type": "removed", "block_hashes": [1]}},
]
SERVER_INFOS = (
    {"dp_size": 2, "version": "1", "kv_events": {"endpoint_host": "*", "endpoint_port_base": 5557, "topic": "t"}},
    {"disaggregated_params": {"ctx_info_endpoint": "tcp://a:1"}, "tokens_per_block": 32},
    {"vllm_config": {}},
    {},
)
ANSWERS = {
    "/v1/models": {"data": [{"id": "m", "owned_by": "x", "created": 1}, {"id": "lora", "parent": "m"}]},
    "/kv_event_sources": {"0": {"endpoint": "tcp://*:5557", "replay_endpoint": "tcp://*:5558", "topic": ""}},
    "/version": {"version": "1"},
    "/props": {"default_generation_settings": {}, "build_info": "b1"},
}


def assert_can_be_applied(events):
    """Nodes of a cluster also send the events to each other."""
    msgspec.msgpack.decode(msgspec.msgpack.encode(events), type=list[Event])
    index = PrefixIndex(PREFIX_FILTER)
    tracker = Tracker(index, ["m"])
    for event in (*events, Cleared()):
        tracker.apply(event)
    assert len(index) == 0


@fuzz
def test_a_damaged_batch_of_vllms_events_is_applied_as_far_as_it_can_be_read(rng):
    assert_can_be_applied(decode_batch(bad_msgpack(rng, VLLM_BATCH), str.encode))


@fuzz
def test_a_damaged_batch_of_trtllms_events_is_applied_as_far_as_it_can_be_read(rng):
    assert_can_be_applied(Decoder(2, str.encode).decode(bad_json(rng, TRTLLM_BATCH)))


class CannedClient(EngineClient):
    def __init__(self, bodies):
        super().__init__(None, WorkerSpec(id="a", url="http://a:1", dp_aware=True))
        self._bodies = bodies

    async def get(self, path, timeout, origin=None):
        return (200, self._bodies[path]) if path in self._bodies else (404, b"")


@fuzz
def test_an_engines_damaged_answers_give_a_reason_or_facts_that_frontends_can_use(rng):
    answers = ANSWERS | {"/server_info": rng.choice(SERVER_INFOS)}
    bodies = {path: msgspec.json.encode(answer) for path, answer in answers.items()}
    for path in ("/v1/models", "/server_info", "/kv_event_sources", "/version", "/props"):
        if rng.random() < 0.4:
            bodies[path] = bad_json(rng, answers[path])

    async def inspect(client):
        cards = await list_models(client)
        return cards, await describe(client, cards, True)

    try:
        cards, description = asyncio.run(inspect(CannedClient(bodies)))
    except ProbeError as error:
        assert str(error)
        return
    msgspec.msgpack.encode([cards, adapters_in(cards), description])
    for name, card in cards.items():
        anthropic_card(json_body.edit(card, {"id": name}))


GAUGES = b"".join(
    b'vllm:num_requests_%b{engine="%d",model_name="m"} %d.0\n' % (state, rank, count)
    for state, rank, count in ((b"running", 0, 3), (b"running", 1, 40), (b"waiting", 0, 0), (b"waiting", 1, 7))
)
RANK_LOADS = {"loads": [{"dp_rank": rank, "num_running_reqs": 3, "num_waiting_reqs": 1} for rank in (1, 0)]}
SLOTS = [{"id": 0, "is_processing": True}, {"id": 1, "is_processing": False}]


def load_read_by(engine, path, body):
    return asyncio.run(PROBES[engine].read_load(CannedClient({path: body})))


@fuzz
def test_a_damaged_report_of_load_gives_whole_numbers_or_nothing(rng):
    for engine, path, body in (
        ("vllm", "/metrics", damaged(rng, GAUGES)),
        ("sglang", "/v1/loads?include=core", bad_json(rng, RANK_LOADS)),
        ("llamacpp", "/slots", bad_json(rng, SLOTS)),
    ):
        assert all(type(count) is int for load in load_read_by(engine, path, body) for count in load)


@fuzz
def test_vllms_load_is_read_as_prometheus_wrote_it_whatever_the_models_name(rng):
    tricky = ('"', "\\", "\n", "}", "} 9", ',engine="7"', "engine=", "é", "\nvllm:num_requests_running{} 9")
    name = "".join(rng.choices(tricky, k=rng.randint(0, 4)))
    loads = [(rng.choice((0, 1, 999_999)), rng.randrange(50)) for _ in range(rng.randint(1, 12))]
    registry = CollectorRegistry()
    for column, state in enumerate(("running", "waiting")):
        gauge = Gauge(f"vllm:num_requests_{state}", "Requests.", ("model_name", "engine"), registry=registry)
        for rank, load in enumerate(loads):
            gauge.labels(name, rank).set(load[column])
    assert load_read_by("vllm", "/metrics", generate_latest(registry)) == loads
