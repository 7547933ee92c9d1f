"""The `openai`, `anthropic` and Agents SDKs run a tool loop through Fleet, whatever befalls their engine."""

import asyncio

import agents
import openai
import pytest

from tests.support.agent_engine import MODEL
from tests.support.scripted_answers import Answer

pytestmark = [pytest.mark.real, pytest.mark.timeout(300)]

WORDS = ["a first wörd", "a second one", "a third one", "a fourth one"]
CALLS = [("note", {"word": word}) for word in WORDS]
ANSWERS = [
    Answer(calls=CALLS[:1]),
    Answer("Two at once.", "I will note both.", CALLS[1:3]),
    Answer(text="One more.", calls=CALLS[3:]),
    Answer(text="Done."),
]
SCHEMA = {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]}
NOTE = {"name": "note", "parameters": SCHEMA | {"additionalProperties": False}, "strict": True}
TASK = {"role": "user", "content": "Take notes."}


def with_chat(fleet, timeout):
    client = fleet.openai().with_options(timeout=timeout)
    messages = [TASK]
    words = []
    while True:
        tools = [{"type": "function", "function": NOTE}]
        with client.chat.completions.stream(model=MODEL, messages=messages, tools=tools) as stream:
            message = stream.get_final_completion().choices[0].message
        if not message.tool_calls:
            return words, message.content
        messages.append(message.to_dict())
        for call in message.tool_calls:
            words.append(call.function.parsed_arguments["word"])
            messages.append({"role": "tool", "tool_call_id": call.id, "content": "ok"})


def with_responses(fleet, timeout):
    client = fleet.openai().with_options(timeout=timeout)
    turn = {"input": [TASK]}
    words = []
    while True:
        with client.responses.stream(model=MODEL, tools=[{"type": "function", **NOTE}], **turn) as stream:
            response = stream.get_final_response()
        calls = [item for item in response.output if item.type == "function_call"]
        if not calls:
            return words, response.output_text
        words += [call.parsed_arguments["word"] for call in calls]
        results = [{"type": "function_call_output", "call_id": call.call_id, "output": "ok"} for call in calls]
        turn = {"input": results, "previous_response_id": response.id}


def with_messages(fleet, timeout):
    client = fleet.anthropic().with_options(timeout=timeout)
    messages = [TASK]
    words = []
    while True:
        tools = [{"name": "note", "input_schema": SCHEMA}]
        with client.messages.stream(model=MODEL, max_tokens=999, messages=messages, tools=tools) as stream:
            message = stream.get_final_message()
        if message.stop_reason != "tool_use":
            return words, message.content[-1].text
        calls = [block for block in message.content if block.type == "tool_use"]
        words += [call.input["word"] for call in calls]
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": "ok"} for call in calls]
        messages += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]


def with_agents(fleet, timeout):
    words = []

    @agents.function_tool
    async def note(word: str) -> str:
        words.append(word)
        return "ok"

    async def run():
        options = {"base_url": f"{fleet.url}/v1", "api_key": "unused", "max_retries": 0, "timeout": timeout}
        async with openai.AsyncOpenAI(**options) as client:
            agent = agents.Agent(name="Scribe", tools=[note], model=agents.OpenAIResponsesModel(MODEL, client))
            result = agents.Runner.run_streamed(agent, TASK["content"])
            async for _ in result.stream_events():
                pass
        return words, result.final_output

    agents.set_tracing_disabled(True)
    return asyncio.run(run())


@pytest.mark.parametrize("loop", [with_chat, with_responses, with_messages, with_agents])
@pytest.mark.parametrize("fleet", ["vllm", "chat-only"], indirect=True)
def test_each_call_is_run_once_though_its_worker_is_killed_inside_one(fleet, loop):
    fleet.begin(ANSWERS, {1: "kill"})
    assert loop(fleet, 60) == (WORDS, "Done.")
    fleet.assert_served(requests=len(ANSWERS), kills=1)


@pytest.mark.parametrize("loop", [with_chat, with_responses, with_messages])
def test_a_call_may_take_longer_than_the_read_timeout(fleet, loop):
    fleet.begin(ANSWERS, {0: 6})
    assert loop(fleet, 4) == (WORDS, "Done.")
    fleet.assert_served(requests=len(ANSWERS), kills=0)
