"""A forced tool call, on each API, outlives the real server that was writing it."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.fleet import wait_until
from tests.support.real_engines import MODEL, REPLY_SECONDS
from tests.support.real_fleet import RealFleet, worker_id

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]

# The only value that the schema allows takes some forty tokens, which leaves time for the kill.
ARGUMENTS = {"code": "7304195826 4091738265 9182"}
SCHEMA = {
    "type": "object",
    "properties": {"code": {"type": "string", "enum": [ARGUMENTS["code"]]}},
    "required": ["code"],
    "additionalProperties": False,
}
TOOL = {"name": "unlock", "strict": True}
MESSAGES = [{"role": "user", "content": "Unlock the door."}]
TOKENS = 100


def on_chat(fleet):
    with fleet.openai().chat.completions.stream(
        model=MODEL,
        messages=MESSAGES,
        tools=[{"type": "function", "function": TOOL | {"parameters": SCHEMA}}],
        tool_choice={"type": "function", "function": {"name": "unlock"}},
        parallel_tool_calls=False,
        max_tokens=TOKENS,
        temperature=0,
        timeout=REPLY_SECONDS,
    ) as stream:
        calls = stream.get_final_completion().choices[0].message.tool_calls
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]


def on_responses(fleet):
    with fleet.openai().responses.stream(
        model=MODEL,
        input=MESSAGES,
        tools=[{"type": "function", "parameters": SCHEMA, **TOOL}],
        tool_choice={"type": "function", "name": "unlock"},
        parallel_tool_calls=False,
        max_output_tokens=TOKENS,
        temperature=0,
        timeout=REPLY_SECONDS,
    ) as stream:
        output = stream.get_final_response().output
    return [(item.name, json.loads(item.arguments)) for item in output if item.type == "function_call"]


def on_messages(fleet):
    with fleet.anthropic().messages.stream(
        model=MODEL,
        messages=MESSAGES,
        tools=[TOOL | {"input_schema": SCHEMA}],
        tool_choice={"type": "tool", "name": "unlock", "disable_parallel_tool_use": True},
        max_tokens=TOKENS,
        extra_body={"temperature": 0},
        timeout=REPLY_SECONDS,
    ) as stream:
        content = stream.get_final_message().content
    return [(block.name, block.input) for block in content if block.type == "tool_use"]


def test_a_forced_call_survives_a_kill(tmp_path, second_engine, engine):
    def are_all_inside_the_call():
        assert not [call.result() for call in calls if call.done()]
        has_begun = fleet.metric("fleet_time_to_first_token_seconds_count") == len(calls)
        return has_begun and fleet.metric("fleet_inter_token_seconds_count") >= 2 * len(calls)

    with ThreadPoolExecutor() as pool, RealFleet(tmp_path, second_engine) as fleet:
        fleet.anthropic()  # Its slow import would let the other two calls run ahead.
        calls = [pool.submit(ask, fleet) for ask in (on_chat, on_responses, on_messages)]
        wait_until(are_all_inside_the_call, "three calls to be under way", REPLY_SECONDS)
        # The server stands still while the other joins, so that no call can end before the kill.
        with second_engine.hung():
            assert fleet.ctl("workers", "add", engine.url).returncode == 0
            wait_until(lambda: fleet.worker(id=worker_id(engine))["state"] == "healthy", "the other server to join")
            second_engine.kill()
        assert [call.result() for call in calls] == [[("unlock", ARGUMENTS)]] * 3
        assert fleet.metric("fleet_retries_total") + fleet.metric("fleet_resumptions_total") >= 3
