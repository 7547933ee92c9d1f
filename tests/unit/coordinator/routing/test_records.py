"""Explanations, timelines and routing's metrics."""

import json
import os

import pytest

from coordinator.routing.explain import RECORDS
from ipc.counters import CounterReader, Counters, create_memory
from ipc.link import Outcome
from ipc.routing_key import RoutingKey, token_key
from tests.support.router import Rig, prompt, text, worker


def test_an_explanation_shows_the_candidates_as_they_were():
    rig, tokens = Rig(2), list(range(8192))
    rig.serve(token_key(1, tokens[:4096], 16))
    rig.select(RoutingKey(300), pinned="w1")
    answer = rig.select(token_key(1, tokens, 16))
    rig.finish(answer, prompt_tokens=8192, cached_tokens=2048)
    (selection,) = json.loads(json.dumps(rig.router.explain(answer.req_id)))["selections"]
    chosen, other = selection["candidates"]
    assert chosen.pop("score") < other.pop("score")
    assert chosen == {"worker": "w0", "cached_share": 0.5, "in_flight": 0, "pending_tokens": 0, "chosen": True}
    assert other == {"worker": "w1", "cached_share": 0, "in_flight": 1, "pending_tokens": 300, "chosen": False}
    assert (selection["worker"], selection["reported_cached_share"]) == ("w0", 0.25)


def test_an_explanation_has_every_attempt_and_a_refusals_cause():
    rig = Rig(1)
    rig.finish(rig.select(req_id=5), Outcome.FAILED)
    rig.select(req_id=5, exclude=("w0",), retry=True)
    selections = rig.router.explain(5)["selections"]
    assert [selection["outcome"] for selection in selections] == ["failed", "no_worker"]
    assert selections[1]["reason"] == "no other healthy worker serves m"


def test_a_timeline_has_the_phases_of_both_legs_and_survives_reading():
    rig = Rig([worker("p", role="context"), worker("d", role="generation")], max_in_flight=1)
    blocker = rig.select(req_id=1)
    rig.select(req_id=2)
    rig.wait(1)
    rig.finish(blocker)
    decode, context = rig.delivered.pop(), rig.select(req_id=2, role="context")
    rig.wait(2)
    rig.finish(context)
    rig.wait(3)
    rig.first_token(decode)
    rig.wait(4)
    rig.finish(decode, prompt_tokens=10, completion_tokens=5)
    timeline = rig.router.timelines(1)[0]
    assert [timeline[phase] for phase in ("queue", "prefill", "transfer", "decode", "total")] == [1, 2, 3, 4, 10]
    assert (timeline["workers"], timeline["cached_tokens"]) == ({"context": "p", "any": "d"}, None)
    assert [timeline["request_id"] for timeline in rig.router.timelines()] == ["2", "1"]


@pytest.mark.parametrize(
    ("prefill_outcome", "retries", "seconds_later", "expected"),
    [
        (Outcome.FAILED, False, 0, "failed"),
        (Outcome.UNREACHABLE, True, 0, "unreachable"),
        (Outcome.REJECTED, False, 0, "rejected"),
        (Outcome.FAILED, True, 30, "no_worker"),
        (Outcome.FAILED, False, 5, "cancelled"),
        (Outcome.OK, False, 0, "cancelled"),
    ],
)
def test_a_request_that_its_prefill_ended_is_not_called_cancelled(prefill_outcome, retries, seconds_later, expected):
    rig = Rig([worker("p", role="context"), worker("d", role="generation")])
    decode = rig.select(req_id=1, role="generation")
    rig.finish(rig.select(req_id=1, role="context"), prefill_outcome)
    rig.wait(seconds_later)
    if retries:
        rig.select(req_id=1, role="context", exclude=("p",), retry=True)
    rig.finish(decode, Outcome.CANCELLED)
    assert rig.router.explain(1)["timeline"]["outcome"] == expected


def test_only_recent_requests_are_kept():
    rig = Rig(1)
    for _ in range(RECORDS + 1):
        rig.serve()
    assert rig.router.explain(1) is None
    assert rig.router.explain(2)["timeline"]["outcome"] == "ok"


def test_predictions_are_counted_beside_reports_and_refusals_by_reason():
    memory = create_memory()
    rig, key = Rig(1, Counters(memory, 0), max_in_flight=1, queue_size=0), prompt(text("a", 1000))
    rig.serve(key)
    rig.serve(key)
    answer = rig.select(key)
    rig.select()
    rig.finish(answer, prompt_tokens=800, cached_tokens=784)
    assert CounterReader(memory).read([]) == {
        ("fleet_routing_predicted_cached_tokens_total", ("m",)): [800],
        ("fleet_routing_reported_cached_tokens_total", ("m",)): [784],
        ("fleet_admission_rejections_total", ("queue_full",)): [1],
    }
    os.close(memory)
