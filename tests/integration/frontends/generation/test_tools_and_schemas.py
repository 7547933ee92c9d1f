"""Tools, schemas and reasoning through the real CLI and the official clients, on prefill and decode generators."""

import json
import os
import signal

import anthropic
import openai
import pytest

from tests.support.fleet import Fleet, wait_until
from tests.support.paths import ROOT
from tests.support.tool_models import OSLO, TOOLS, Weather, hermes_call, script, write_tool_model

THOUGHT = "<think>\nI need the weather.\n</think>\n\n"
TWO_CALLS = f"{THOUGHT}One moment.\n{hermes_call('weather', OSLO)}\n{hermes_call('time', {})}"
SCHEMA = Weather.model_json_schema()
MESSAGES_TOOLS = [{"name": "weather", "input_schema": SCHEMA}, {"name": "time", "input_schema": {"type": "object"}}]
RESPONSES_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    model = write_tool_model(tmp_path_factory.mktemp("model"), "qwen")
    flags = ["--model", model, "--engine", "tests.support.tool_models:Reciting", "--max-local-prefill", 0]
    flags += ["--prefill-generators", 1, "--decode-generators", 2]
    config = {"engine_options": {"decode_tokens_per_second": 1000}, "aliases": {"tiny": str(model)}}
    with Fleet(tmp_path_factory.mktemp("fleet"), *flags, config=config, env={"PYTHONPATH": str(ROOT)}) as fleet:
        yield fleet


def saying(reply):
    return [{"role": "user", "content": script(reply)}]


def test_chat_calls_tools_and_takes_their_results(fleet):
    chat = fleet.openai().chat.completions
    request = {"model": "tiny", "messages": saying(TWO_CALLS), "tools": TOOLS}
    (choice,) = chat.create(**request).choices
    message = choice.message
    assert (message.reasoning_content, message.content) == ("I need the weather.", "One moment.")
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]
    assert (calls, choice.finish_reason) == ([("weather", OSLO), ("time", {})], "tool_calls")
    results = [{"role": "tool", "tool_call_id": call.id, "content": script("Cold.")} for call in message.tool_calls]
    request["messages"] += [message.model_dump(), *results]
    reply = chat.create(**request)
    assert reply.choices[0].message.content == "Cold."
    assert reply.usage.prompt_tokens == fleet.http.post("/tokenize", json=request).json()["count"]


def test_chat_and_completions_keep_to_a_format_that_the_model_would_break(fleet):
    client = fleet.openai()
    reply = client.chat.completions.parse(model="tiny", messages=saying(THOUGHT + "No."), response_format=Weather, n=2)
    assert [type(choice.message.parsed) for choice in reply.choices] == [Weather] * 2
    choices = {"guided_choice": ["red", "green"]}
    assert client.completions.create(model="tiny", prompt="a", extra_body=choices).choices[0].text in ("red", "green")
    lengths = [client.completions.create(model="tiny", prompt="a", extra_body={"min_tokens": n}).usage for n in (0, 7)]
    assert [usage.completion_tokens for usage in lengths] == [1, 8]


def test_messages_has_thinking_tool_use_and_formats(fleet):
    messages = fleet.anthropic().messages
    request = {"model": "tiny", "max_tokens": 500, "tools": MESSAGES_TOOLS}
    with messages.stream(**request, messages=saying(TWO_CALLS)) as stream:
        streamed = stream.get_final_message()
    for message in (streamed, messages.create(**request, messages=saying(TWO_CALLS))):
        thinking, text, *uses = message.content
        assert (thinking.thinking, text.text, message.stop_reason) == ("I need the weather.", "One moment.", "tool_use")
        assert [(use.name, use.input) for use in uses] == [("weather", OSLO), ("time", {})]
    results = [{"type": "tool_result", "tool_use_id": use.id, "content": script("Cold.")} for use in uses]
    turns = [
        *saying(TWO_CALLS),
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": results},
    ]
    assert messages.create(**request, messages=turns).content[0].text == "Cold."
    unwilling = {"messages": saying("No."), "thinking": {"type": "disabled"}}
    (use,) = messages.create(**request, **unwilling, tool_choice={"type": "tool", "name": "weather"}).content
    Weather.model_validate(use.input)
    output = {"format": {"type": "json_schema", "schema": SCHEMA}, "effort": "high"}
    (text,) = messages.create(model="tiny", max_tokens=500, **unwilling, output_config=output).content
    Weather.model_validate_json(text.text)


def test_responses_has_reasoning_function_calls_and_formats(fleet):
    responses = fleet.openai().responses
    request = {"model": "tiny", "tools": RESPONSES_TOOLS}
    with responses.stream(**request, input=script(TWO_CALLS)) as stream:
        response = stream.get_final_response()
    reasoning, _, *calls = response.output
    assert (reasoning.content[0].text, response.output_text) == ("I need the weather.", "One moment.")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [("weather", OSLO), ("time", {})]
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < len(THOUGHT)
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": script("Cold.")} for call in calls]
    assert responses.create(**request, input=results, previous_response_id=response.id).output_text == "Cold."
    unwilling = {"input": script("No."), "reasoning": {"effort": "none"}}
    (call,) = responses.create(**request, **unwilling, tool_choice={"type": "function", "name": "weather"}).output
    Weather.model_validate_json(call.arguments)
    assert isinstance(responses.parse(model="tiny", **unwilling, text_format=Weather).output_parsed, Weather)


@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_schema_gets_a_400_in_every_api_and_no_worker_is_blamed(fleet, stream):
    bad = {"type": "json_schema", "name": "bad", "schema": {"type": "wizard"}}
    request = {"model": "tiny", "stream": stream}
    retries = fleet.metric("fleet_retries_total")
    with pytest.raises(openai.BadRequestError, match=r"Invalid `response_format`.*wizard"):
        response_format = {"type": "json_schema", "json_schema": bad}
        fleet.openai().chat.completions.create(**request, messages=saying("a"), response_format=response_format)
    with pytest.raises(openai.BadRequestError, match="wizard"):
        fleet.openai().responses.create(**request, input="a", text={"format": bad})
    with pytest.raises(anthropic.BadRequestError, match="wizard"):
        fleet.anthropic().messages.create(**request, max_tokens=9, messages=saying("a"), output_config={"format": bad})
    fleet.wait_idle()
    assert fleet.metric("fleet_retries_total") == retries
    assert {worker["state"] for worker in fleet.status()["workers"]} == {"healthy"}


def test_a_call_that_is_cut_in_its_arguments_resumes_exactly_through_a_new_hand_off(fleet):
    # The model would write words, and the schema takes only digits. So the call shows whether the grammar held.
    schema = {"properties": {"text": {"type": "string", "pattern": "^[0-9]{500}$"}}, "required": ["text"]}
    tools = [{"type": "function", "function": {"name": "note", "parameters": schema, "strict": True}}]
    request = {"model": "tiny", "messages": saying(THOUGHT + hermes_call("note", {"text": "a" * 500})), "tools": tools}
    (call,) = fleet.openai().chat.completions.create(**request).choices[0].message.tool_calls
    assert json.loads(call.function.arguments)["text"].isdigit()
    pids = {process["name"]: process["pid"] for process in fleet.status()["processes"]}
    resumptions, transferred = map(fleet.metric, ("fleet_resumptions_total", "fleet_kv_transfer_bytes_total"))
    stream = fleet.openai().chat.completions.create(**request, stream=True, extra_body={"cache_salt": "new"})
    reasoning, parts = "", []
    for chunk in stream:
        delta = chunk.choices[0].delta
        reasoning += getattr(delta, "reasoning", "")
        parts += delta.tool_calls or ()
        if delta.tool_calls and len(parts) == 20:
            os.kill(pids[stream.response.headers["x-fleet-worker"]], signal.SIGKILL)
    assert "".join(part.function.arguments for part in parts) == call.function.arguments
    assert [part.function.name for part in parts if part.id] == ["note"]
    assert (reasoning, chunk.choices[0].finish_reason) == ("I need the weather.", "tool_calls")
    wait_until(lambda: fleet.metric("fleet_resumptions_total") == resumptions + 1, "the resumption to be counted")
    assert fleet.metric("fleet_kv_transfer_bytes_total") > transferred
