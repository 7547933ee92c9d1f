"""Wherever its worker dies, a client assembles the reply that it would have got anyway."""

import random

import pytest

from tests.support.proxy_rig import CHAT, Rig, chat, engine
from tests.support.scripted_answers import PROMPT_TOKENS, Answer, answer_token_route, play, read_chat, read_message

MESSAGES = "/v1/messages"
CALLS = (("a", {"x": 1}), ("b", {}))
SCHEMA = {"type": "object"}
ANSWERS = {
    "text": Answer(text="Hé llo\n"),
    "reasoning": Answer("So\n… yes", "Hé llo"),
    "calls": Answer(calls=CALLS),
    "all": Answer("So… ", "Hé llo", CALLS),
    "constrained": Answer("Hm", '{"é": [1]}'),
}


def request_for(path, kind):
    if path == MESSAGES:
        constraint = {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}
        fields = {"max_tokens": 99, "tools": [{"name": name, "input_schema": SCHEMA} for name, _ in CALLS]}
    else:
        constraint = {"response_format": {"type": "json_object"}}
        tools = [{"type": "function", "function": {"name": name}} for name, _ in CALLS]
        fields = {"stream_options": {"include_usage": True}, "tools": tools}
    return chat(stream=True, **fields, **(constraint if kind == "constrained" else {}))


def rig_of(engine_name):
    prefix = "chat-only" if engine_name == "trtllm" else "worker"
    rig = Rig(*(engine(f"{prefix}-{number}", engine_name) for number in range(3)))
    rig.workers.answer_token_route = answer_token_route
    return rig


async def check(rig, path, kind, *cuts):
    answer = ANSWERS[kind]
    client = rig.start(request_for(path, kind), path)
    length = await play(rig, answer, *cuts)
    assert (client.status, client.ending) == (200, "ended"), cuts
    read, reasons = (
        (read_message, ("end_turn", "tool_use")) if path == MESSAGES else (read_chat, ("stop", "tool_calls"))
    )
    got, reason, usage = read(client.body)
    assert (got, reason) == (answer, reasons[bool(answer.calls)]), cuts
    # A cut between the finish reason and the usage loses only the usage.
    assert usage == (PROMPT_TOKENS, len(answer.marked)) or (cuts and usage in (None, (0, 0))), cuts
    return length


# The first three continue reasoning, each in its own way. The last has no /v1/messages, and can only be replayed.
@pytest.mark.parametrize(
    ("kind", "engine_name"),
    [*((kind, name) for kind in ANSWERS for name in ("vllm", "trtllm")), ("all", "sglang"), ("all", "llamacpp")],
)
@pytest.mark.parametrize("path", [CHAT, MESSAGES])
async def test_a_stream_survives_a_cut_at_every_byte(path, kind, engine_name):
    rig = rig_of(engine_name)
    length = await check(rig, path, kind)
    for cut in range(length):
        await check(rig, path, kind, cut)
    seeded = random.Random(length)
    for _ in range(30):
        await check(rig, path, kind, seeded.randrange(length), seeded.randrange(length // 2))
    assert not rig.proxy.exchanges and not rig.coordinator.held
