"""The official client against the default model, in fp32, through the whole fleet."""

import os
import signal

import pytest
from pydantic import BaseModel

from fleet.generator.fetch import fetch_model
from tests.support.fleet import Fleet, wait_until
from tests.support.tool_models import ARGUMENTS, TOOLS

pytestmark = [pytest.mark.real, pytest.mark.timeout(600)]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
STORY = [{"role": "user", "content": "Tell me a long story about a lighthouse keeper."}]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    fetch_model(MODEL, weights=True)
    with Fleet(tmp_path_factory.mktemp("fleet"), "--precision", "fp32", "--generators", 2, wait=False) as fleet:
        fleet.wait_ready(timeout=400)
        yield fleet


def chat(fleet, messages, **options):
    return fleet.openai().chat.completions.create(model=MODEL, messages=messages, **options)


def test_it_answers_and_stops_by_itself(fleet):
    reply = chat(fleet, QUESTION, temperature=0, max_tokens=60)
    (choice,) = reply.choices
    assert "Paris" in choice.message.content and "<|im_end|>" not in choice.message.content
    assert choice.finish_reason == "stop"
    chunks = chat(fleet, QUESTION, temperature=0, max_tokens=60, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content
    cut = chat(fleet, QUESTION, temperature=0, max_tokens=60, stop="s Par").choices[0].message.content
    assert cut == choice.message.content.partition("s Par")[0] != choice.message.content


def test_greedy_tokens_are_the_likeliest_of_their_alternatives(fleet):
    (choice,) = chat(fleet, QUESTION, temperature=0, max_tokens=5, logprobs=True, top_logprobs=3).choices
    assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content
    for entry in choice.logprobs.content:
        first, second, third = entry.top_logprobs
        assert (entry.token, entry.logprob) == (first.token, first.logprob)
        assert 0 >= first.logprob >= second.logprob >= third.logprob


def test_a_seed_repeats_and_choices_differ(fleet):
    first, second = ([c.message.content for c in chat(fleet, STORY, seed=3, n=3, max_tokens=12).choices] for _ in "12")
    assert first == second and len(set(first)) == 3


def test_characters_of_several_tokens_arrive_whole(fleet):
    chunks = fleet.openai().completions.create(
        model=MODEL, prompt="🦊語" * 12, temperature=0, max_tokens=23, stream=True
    )
    text = "".join(chunk.choices[0].text for chunk in chunks)
    assert len(text) >= 4 and ("🦊語" * 12).startswith(text)


@pytest.mark.parametrize("victim", ["generator", "proxy"])
@pytest.mark.parametrize(
    "sampling",
    [{"temperature": 0}, {"seed": 11, "top_p": 0.9, "frequency_penalty": 0.5, "n": 2}],
    ids=["greedy", "seeded"],
)
def test_a_resumed_stream_equals_an_undisturbed_one(fleet, victim, sampling):
    options = {"max_tokens": 48, "extra_body": {"ignore_eos": True}, **sampling}
    undisturbed = [choice.message.content for choice in chat(fleet, STORY, **options).choices]
    resumptions, texts = fleet.metric("fleet_resumptions_total"), [""] * len(undisturbed)
    pids = {process["name"]: process["pid"] for process in fleet.status()["processes"]}
    (proxy,) = fleet.pids("proxy")
    stream = chat(fleet, STORY, stream=True, **options)
    for count, chunk in enumerate(stream):
        texts[chunk.choices[0].index] += chunk.choices[0].delta.content
        if count == 10:
            os.kill(proxy if victim == "proxy" else pids[stream.response.headers["x-fleet-worker"]], signal.SIGKILL)
    assert texts == undisturbed
    wait_until(lambda: fleet.metric("fleet_resumptions_total") == resumptions + 1, "the resumption to be counted")
    fleet.wait_ready()


class Person(BaseModel):
    name: str
    age: int


def test_a_schema_and_choices_shape_the_answer_and_leave_its_substance_to_the_model(fleet):
    messages = [{"role": "user", "content": "Ann is 31. Describe her in JSON."}]
    reply = fleet.openai().chat.completions.parse(model=MODEL, messages=messages, response_format=Person, temperature=0)
    assert reply.choices[0].message.parsed == Person(name="Ann", age=31)
    sentences = [f"The capital of France is {city}." for city in ("Rome", "Paris", "Oslo")]
    reply = chat(fleet, QUESTION, temperature=0, extra_body={"structured_outputs": {"choice": sentences}})
    assert reply.choices[0].message.content == sentences[1]


def test_min_tokens_takes_it_past_its_own_end(fleet):
    length = chat(fleet, QUESTION, temperature=0, max_tokens=60).usage.completion_tokens
    reply = chat(fleet, QUESTION, temperature=0, max_tokens=length + 3, extra_body={"min_tokens": length + 3})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (length + 3, "length")


def test_a_forced_call_works_with_no_tools_in_the_template_and_resumes_from_inside_its_arguments(fleet):
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    options = {"tools": TOOLS[:1], "tool_choice": "required", "seed": 5, "temperature": 0.3}
    (choice,) = chat(fleet, messages, **options).choices
    (call,) = choice.message.tool_calls
    assert ARGUMENTS[call.function.name].model_validate_json(call.function.arguments).city == "Paris"
    assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")
    resumptions, parts = fleet.metric("fleet_resumptions_total"), []
    pids = {process["name"]: process["pid"] for process in fleet.status()["processes"]}
    stream = chat(fleet, messages, stream=True, **options)
    for chunk in stream:
        if (calls := chunk.choices[0].delta.tool_calls) and not parts:
            os.kill(pids[stream.response.headers["x-fleet-worker"]], signal.SIGKILL)
        parts += calls or ()
    assert "".join(part.function.arguments for part in parts) == call.function.arguments
    wait_until(lambda: fleet.metric("fleet_resumptions_total") == resumptions + 1, "the resumption to be counted")
    fleet.wait_ready()
