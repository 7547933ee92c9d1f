"""Wherever its worker dies, a client of the Responses API assembles the response that it would have got anyway."""

import random

import pytest

from tests.support.proxy_rig import Rig, engine
from tests.support.responses import ResponsesClient, checked_events
from tests.support.scripted_answers import Answer, answer_token_route, play

TOOLS = [
    {"type": "namespace", "name": "n", "description": "Some tools.", "tools": [{"type": "function", "name": "a"}]},
    {"type": "custom", "name": "b"},
]
CALLS = (("n__a", {"x": 1}), ("b", {"input": "é"}))
ANSWERS = {
    "text": Answer(text="Hé llo\n"),
    "reasoning": Answer("So\n… yes", "Hé llo"),
    "calls": Answer(calls=CALLS),
    "all": Answer("So… ", "Hé llo", CALLS),
    "constrained": Answer("Hm", '{"é": [1]}'),
}


def assembled(events):
    """Each item as its `done` event has it, with the text of its deltas. Each attempt names its calls anew."""
    assert events[-1]["type"] == "response.completed"
    items = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert items == events[-1]["response"]["output"]
    assert len(items) == sum(event["type"] == "response.output_item.added" for event in events)
    deltas = [event for event in events if event["type"].endswith(".delta")]
    return [
        (item | {"call_id": None}, "".join(event["delta"] for event in deltas if event["item_id"] == item["id"]))
        for item in items
    ]


async def respond(rig, kind, *cuts):
    constraint = {"text": {"format": {"type": "json_object"}}} if kind == "constrained" else {}
    client = ResponsesClient(rig, tools=TOOLS, **constraint)
    length = await play(rig, ANSWERS[kind], *cuts)
    assert (client.status, client.ending) == (200, "ended"), cuts
    return client, length


@pytest.mark.parametrize("engine_name", ["vllm", "sglang", "trtllm"])
@pytest.mark.parametrize("kind", ANSWERS)
async def test_a_response_survives_a_cut_at_every_byte(kind, engine_name):
    rig = Rig(*(engine(f"worker-{number}", engine_name) for number in range(3)))
    rig.workers.answer_token_route = answer_token_route
    uncut, length = await respond(rig, kind)
    expected = assembled(uncut.events())
    answer = ANSWERS[kind]
    inputs = ['{"x": 1}', "é"] if answer.calls else []
    assert [text for _, text in expected] == [*filter(None, (answer.reasoning, answer.text)), *inputs]
    for cut in range(length):
        client, _ = await respond(rig, kind, cut)
        assert assembled(client.events()) == expected, cut
    seeded = random.Random(length)
    for _ in range(30):
        cuts = seeded.randrange(length), seeded.randrange(length // 2)
        client, _ = await respond(rig, kind, *cuts)
        assert assembled([event.to_dict() for event in checked_events(client.body)]) == expected, cuts
    assert not rig.proxy.exchanges and not rig.coordinator.held
