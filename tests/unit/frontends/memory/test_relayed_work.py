"""What the relay does with heavy bodies, and past its budget."""

import asyncio

import pytest

from frontends.memory.budget import Claim, MemoryBudget
from frontends.proxy.request import Fault
from ipc.settings.frontend import RelaySettings
from ipc.workers import DECODE, PREFILL
from tests.support.proxy_rig import Rig, chat, chunk, completion, engine

MIB = 2**20
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def long_chat(text, **fields):
    return chat(stream=True, messages=[{"role": "user", "content": text}], **fields)


async def sent_for(rig, client):
    """What a worker holds, once any forked process has ended. None if the request has ended instead."""
    async with asyncio.timeout(30):
        while True:
            await rig.settle()
            if rig.running or client.ending:
                return rig.running[-1] if rig.running else None
            await asyncio.sleep(0.01)


@pytest.mark.parametrize(("held_by_others", "body_mib", "status"), [(0, 10, 413), (9, 5, 503)])
async def test_a_body_whose_copy_does_not_fit_is_told_whether_to_try_again(held_by_others, body_mib, status):
    budget = MemoryBudget(16 * MIB)
    Claim(budget).require(held_by_others * MIB)
    rig = Rig(engine("a"))
    client = rig.start(long_chat("x" * body_mib * MIB), budget=budget)
    assert (await sent_for(rig, client), client.status) == (None, status)


async def test_an_absurd_number_of_choices_is_left_to_the_engine():
    rig = Rig(engine("a"))
    sent = await sent_for(rig, rig.start(long_chat("x" * 3 * MIB, n=2**70)))
    assert sent.json()["n"] == 2**70


def render(path, question):
    if path != "/apply-template":
        return {"tokens": [1, 2]}
    last = question["messages"][-1]
    return {"prompt": "P" + (last["reasoning_content"] + last["content"] if last["role"] == "assistant" else "")}


@pytest.mark.parametrize(
    ("text", "continued"), [('print("a")\n' * 30_000, True), ("x" * 3 * MIB, False)], ids=["many strings", "large"]
)
async def test_a_heavy_chats_reasoning_is_continued_or_else_replayed_with_its_seed(text, continued):
    rig = Rig(engine("a", "llamacpp"), engine("b", "llamacpp"))
    rig.workers.answer_token_route = render
    client = rig.start(long_chat(text))
    first = await sent_for(rig, client)
    first.send(chunk(reasoning_content="Let me"))
    first.fail(Fault.BROKEN)
    second = (await sent_for(rig, client)).json()
    assert second.get("continue_final_message", False) == continued
    assert continued or second["seed"] == first.json()["seed"]


async def test_a_disaggregated_streams_body_counts_for_as_long_as_its_legs_keep_it():
    budget = MemoryBudget(16 * MIB)
    rig = Rig(engine("d", role=DECODE), engine("p", role=PREFILL), relay=RelaySettings(resume_budget_bytes=1))
    client = rig.start(long_chat("x" * MIB, stream_options={"include_usage": True}), budget=budget)
    (await sent_for(rig, client)).reply(completion(finish="length", kv_transfer_params={"a": 1}))
    (await sent_for(rig, client)).send(chunk("Hi"))
    rig.proxy.enforce_resume_budget()
    assert (client.exchange.request.body, budget.held > MIB) == (b"", True)


@pytest.mark.parametrize("is_full", [False, True])
async def test_past_the_budget_a_large_tool_call_is_no_longer_held_back(is_full):
    budget = MemoryBudget(MIB)
    rig = Rig(engine("a"))
    client = rig.start(chat(stream=True, tools=TOOLS), budget=budget)
    sent = await sent_for(rig, client)
    Claim(budget).resize(MIB * is_full)
    before = budget.held
    sent.send(chunk(tool_calls=[{"index": 0, "function": {"name": "f", "arguments": "y" * 100_000}}]))
    assert (b"yyy" in client.body, client.ending) == (is_full, None)
    assert is_full or budget.held > before + 100_000
