"""Each kind of tool on its way to the engine, and its calls on their way back and forth again."""

import json

import pytest

from frontends.api.errors import ApiError
from frontends.responses.builder import Ending
from tests.support.responses import checked_events, feed, new_builder, to_chat

SPAWN = {"type": "function", "name": "spawn", "description": "Starts one.", "parameters": {"type": "object"}}
AGENTS = {"type": "namespace", "name": "agents", "description": "Helpers.", "tools": [SPAWN]}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin Patch"'}
PATCH = {"type": "custom", "name": "apply_patch", "description": "Edits files.", "format": GRAMMAR}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": {"type": "object"}}
HOSTED = [{"type": "web_search"}, {"type": "tool_search"}, {"type": "mcp", "server_label": "x"}]
TOOLS = [AGENTS, PATCH, SEARCH, *HOSTED]


def functions(**fields):
    return {tool["function"]["name"]: tool["function"] for tool in to_chat(**fields)["tools"]}


def events_for(*calls, finish="tool_calls", tools=TOOLS):
    builder = new_builder(tools=tools)
    for index, (name, arguments) in enumerate(calls):
        function = {"name": name, "arguments": arguments}
        feed(builder, delta={"tool_calls": [{"index": index, "id": f"c{index}", "function": function}]})
    feed(builder, delta={}, finish_reason=finish)
    builder.announce(Ending.of(builder.complete(6)))
    return checked_events(builder.take_events())


def done_items(events):
    return [event.item.to_dict() for event in events if event.type == "response.output_item.done"]


def test_every_tool_that_the_client_runs_becomes_a_function_and_hosted_ones_are_left_out():
    offered = functions(tools=TOOLS)
    assert list(offered) == ["agents__spawn", "apply_patch", "tool_search"]
    assert offered["agents__spawn"]["description"] == "Starts one.\n\nAbout the agents tools: Helpers."
    assert offered["apply_patch"]["parameters"]["required"] == ["input"]
    assert GRAMMAR["definition"] in offered["apply_patch"]["description"]
    assert "tools" not in to_chat(tools=HOSTED, tool_choice="auto")


@pytest.mark.parametrize(
    ("name", "arguments", "fields"),
    [
        ("agents__spawn", '{"a": 1}', {"type": "function_call", "namespace": "agents", "name": "spawn"}),
        ("apply_patch", '{"input":"+é\\n"}', {"type": "custom_tool_call", "name": "apply_patch", "input": "+é\n"}),
        ("tool_search", '{"query":"x"}', {"type": "tool_search_call", "arguments": {"query": "x"}}),
        ("invented", "{}", {"type": "function_call", "name": "invented"}),
    ],
)
def test_a_call_makes_the_round_trip(name, arguments, fields):
    (item,) = done_items(events_for((name, arguments)))
    assert item.items() >= fields.items()
    (message,) = to_chat(input=[item])["messages"]
    assert message["tool_calls"] == [
        {"id": "c0", "type": "function", "function": {"name": name, "arguments": arguments}}
    ]


@pytest.mark.parametrize("name", ["spawn", "agents.spawn"])
def test_a_tool_is_found_under_the_name_that_instructions_give_it(name):
    (item,) = done_items(events_for((name, "{}")))
    assert (item["namespace"], item["name"]) == ("agents", "spawn")


@pytest.mark.parametrize("arguments", ['{"patch": "+x"}', "+x"])
def test_a_custom_tool_gets_its_input_from_a_model_that_ignores_the_schema(arguments):
    assert done_items(events_for(("apply_patch", arguments)))[0]["input"] == "+x"


def test_long_names_fit_chats_limit_and_stay_apart():
    tools = [AGENTS | {"name": f"mcp__{letter}{'x' * 70}"} for letter in "ab"]
    names = list(functions(tools=tools))
    assert [len(name) for name in names] == [64, 64]
    assert done_items(events_for((names[1], "{}"), tools=tools))[0]["namespace"] == tools[1]["name"]


def test_items_add_tools_and_hosted_tools_items_are_left_out():
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [PATCH]},
        {"type": "web_search_call", "status": "completed"},
        {"type": "tool_search_call", "call_id": "a", "execution": "client", "arguments": {"query": "spawn"}},
        {"type": "tool_search_output", "call_id": "a", "execution": "client", "tools": [AGENTS]},
    ]
    assert list(functions(tools=[SEARCH], input=items)) == ["tool_search", "apply_patch", "agents__spawn"]
    _, found = to_chat(input=items)["messages"]
    assert (found["tool_call_id"], "agents__spawn" in found["content"]) == ("a", True)


def test_the_choice_may_name_a_custom_or_namespaced_tool():
    for choice, name in [(PATCH, "apply_patch"), (SPAWN, "agents__spawn")]:
        assert to_chat(tools=TOOLS, tool_choice=choice)["tool_choice"]["function"] == {"name": name}
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [PATCH, {"type": "web_search"}]}
    assert list(functions(tools=TOOLS, tool_choice=allowed)) == ["apply_patch"]


@pytest.mark.parametrize("arguments", ["", '{"input": "+hal'])
@pytest.mark.parametrize("name", ["agents__spawn", "apply_patch", "tool_search"])
def test_a_call_that_the_token_limit_cuts_is_never_done(name, arguments):
    events = events_for(("agents__spawn", "{}"), (name, arguments), finish="length")
    assert {event.output_index for event in events if event.type.endswith(".done")} == {0}
    assert [item.status for item in events[-1].response.output] == ["completed", "incomplete"]


@pytest.mark.parametrize("finish", ["stop", "tool_calls"])
@pytest.mark.parametrize("name", ["agents__spawn", "apply_patch"])
@pytest.mark.parametrize("arguments", ["{", '{"input": "+hal', '{"input": "whole"', '{"a": [1, tr'])
def test_a_reply_that_ends_inside_a_call_is_an_error_that_clients_retry(arguments, name, finish):
    with pytest.raises(ApiError, match="ends inside a tool call") as caught:
        events_for((name, arguments), finish=finish)
    assert caught.value.status == 502


def test_an_earlier_malformed_call_reaches_the_engine_as_json():
    item = {"type": "function_call", "call_id": "a", "name": "f", "arguments": '{"cmd": "ls'}
    (call,) = to_chat(input=[item])["messages"][0]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"malformed_arguments": '{"cmd": "ls'}
