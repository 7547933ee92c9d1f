import json

import pytest

from frontends.api.errors import ApiError
from frontends.api.messages.models import anthropic_card
from frontends.api.messages.reply import MessageFilter
from frontends.api.messages.request import to_chat
from tests.support.proxy_rig import chunk, event
from tests.support.scripted_answers import Answer, read_message

IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "QQ=="}}
IMAGE_PART = {"type": "image_url", "image_url": {"url": "data:image/png;base64,QQ=="}}
TOOL = {"name": "read", "description": "Reads", "input_schema": {"type": "object"}, "cache_control": {}}
WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search"}


def text(words):
    return {"type": "text", "text": words}


def translated(*messages, **fields):
    messages = [{"role": role, "content": content} for role, content in messages or [("user", "Hi")]]
    return to_chat(json.dumps({"messages": messages, **fields}).encode())


def test_consecutive_assistant_messages_are_one_turn():
    calls = [("assistant", [{"type": "tool_use", "id": name, "name": "read", "input": {}}]) for name in "ab"]
    results = [{"type": "tool_result", "tool_use_id": name} for name in "ab"]
    messages = translated(("user", "Hi"), *calls, ("user", results))["messages"]
    assert [message["role"] for message in messages] == ["user", "assistant", "tool", "tool"]
    assert [call["id"] for call in messages[1]["tool_calls"]] == ["a", "b"]


def test_an_agents_conversation_becomes_a_chat_that_strict_templates_take():
    call = {"type": "tool_use", "id": "t1", "name": "read", "input": {"path": "é"}}
    thinking = {"type": "thinking", "thinking": "Hm", "signature": "s"}
    result = {"type": "tool_result", "tool_use_id": "t1", "content": [text("a"), IMAGE, text("b")]}
    chat = translated(
        ("user", [text("Look")]),
        ("assistant", [thinking, {"type": "redacted_thinking", "data": "x"}, call]),
        ("user", [text("Go on"), result]),
        ("system", "Remember"),
        system=[text("x-anthropic-billing-header: cch=1f3a0;"), text("Be brief.")],
        metadata={"user_id": "u"},
        context_management={},
    )
    function = {"name": "read", "arguments": '{"path": "é"}'}
    calls = [{"id": "t1", "type": "function", "function": function}]
    assert chat == {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Look"},
            {"role": "assistant", "content": "", "reasoning_content": "Hm", "tool_calls": calls},
            {"role": "tool", "tool_call_id": "t1", "content": "a\nb"},
            {"role": "user", "content": [text("Go on"), IMAGE_PART, text("Remember")]},
        ]
    }


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"stop_sequences": ["x"], "temperature": 0, "top_k": 3}, {"stop": ["x"], "temperature": 0, "top_k": 3}),
        ({"tools": [WEB_SEARCH]}, {}),
        ({"thinking": {"type": "disabled"}}, {"chat_template_kwargs": {"enable_thinking": False, "thinking": False}}),
        ({"thinking": {"type": "adaptive"}}, {"chat_template_kwargs": {"enable_thinking": True, "thinking": True}}),
        ({"output_config": {"effort": "max"}}, {"reasoning_effort": "high"}),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": {}}}},
            {"response_format": {"type": "json_schema", "json_schema": {"name": "output", "schema": {}}}},
        ),
        (
            {"tools": [TOOL, WEB_SEARCH], "tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
            {
                "tools": [
                    {
                        "type": "function",
                        "function": {"name": "read", "description": "Reads", "parameters": {"type": "object"}},
                    }
                ],
                "tool_choice": "required",
                "parallel_tool_calls": False,
            },
        ),
    ],
)
def test_options(given, expected):
    assert translated(**given) == {"messages": [{"role": "user", "content": "Hi"}], **expected}


def test_a_last_assistant_message_is_continued():
    assert translated(("user", "Hi"), ("assistant", "{"))["continue_final_message"] is True


@pytest.mark.parametrize(
    ("content", "fields", "cause"),
    [
        ([{"type": "document", "source": {"type": "base64", "data": "QQ=="}}], {}, "'document'"),
        ([{"type": "tool_result", "content": [3]}], {}, "tool_result whose content"),
        (7, {}, "`messages` has the wrong type"),
        ("Hi", {"tools": [WEB_SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "'web_search'"),
        ("Hi", {"tool_choice": {"type": "any"}}, "demands a tool"),
    ],
)
def test_what_chat_cannot_carry_is_refused_by_name(content, fields, cause):
    with pytest.raises(ApiError, match=cause) as refusal:
        translated(("user", content), **fields)
    assert refusal.value.status == 400


def call(arguments, index=0, **identity):
    name = {"name": identity.pop("name")} if identity else {}
    return {"index": index, **identity, "function": {**name, "arguments": arguments}}


def streamed(*events):
    message = MessageFilter(1, "m", None)
    return read_message(b"".join(map(message.events, events)) + message.end() + message.end())


def whole(choice, **fields):
    return json.loads(MessageFilter(1, "m", None).reply(json.dumps({"choices": [choice], **fields}).encode()))


@pytest.mark.parametrize(
    "parts",
    [
        [call("{", id="1", name="a"), call("", 1, id="2", name="b"), call('"x":1}')],
        [call({"x": 1}, id="1", name="a"), call("{}", id="2", name="b")],
    ],
)
def test_interleaved_calls_and_calls_with_one_index_come_out_whole(parts):
    events = [chunk(tool_calls=[part]) for part in parts]
    assert streamed(*events, chunk(finish="stop"))[:2] == (Answer(calls=(("a", {"x": 1}), ("b", {}))), "tool_use")


@pytest.mark.parametrize("arguments", ["", '{"x":'])
def test_a_call_that_the_token_limit_cut_short_is_left_out(arguments):
    events = chunk("Hi"), chunk(tool_calls=[call(arguments, id="1", name="a")]), chunk(finish="length")
    assert streamed(*events)[:2] == (Answer(text="Hi"), "max_tokens")


def test_any_other_broken_call_is_an_error():
    with pytest.raises(ApiError, match="not a JSON object"):
        streamed(chunk(tool_calls=[call("[1]", id="1", name="a")]), chunk(finish="tool_calls"))


def test_events_with_any_line_end_and_comments_are_read():
    events = b": hi\n\n" + chunk("a").replace(b"\n", b"\r\n") + event({"choices": [{"delta": {"content": 'b"\n'}}]})
    assert streamed(events, b"data: [DONE]\n\n")[0] == Answer(text='ab"\n')


@pytest.mark.parametrize(
    ("ending", "reason", "sequence"),
    [
        ({"finish_reason": "stop", "stop_reason": 2}, "end_turn", None),
        ({"finish_reason": "stop", "stop_reason": "END"}, "stop_sequence", "END"),
        ({"finish_reason": "stop", "matched_stop": "END"}, "stop_sequence", "END"),
        ({"finish_reason": "length"}, "max_tokens", None),
        ({"finish_reason": "content_filter"}, "refusal", None),
    ],
)
def test_a_whole_reply(ending, reason, sequence):
    usage = {"prompt_tokens": 9, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 4}}
    message = whole({"message": {"reasoning": "Hm", "content": "Hi"}, **ending}, usage=usage)
    assert message["content"] == [{"type": "thinking", "thinking": "Hm", "signature": ""}, text("Hi")]
    assert (message["stop_reason"], message["stop_sequence"]) == (reason, sequence)
    counts = message["usage"]
    assert (counts["input_tokens"], counts["cache_read_input_tokens"], counts["output_tokens"]) == (5, 4, 2)


@pytest.mark.parametrize(("created", "day"), [(86400, "1970-01-02"), (10**20, "1970-01-01"), ("x", "1970-01-01")])
def test_a_models_card(created, day):
    card = json.loads(anthropic_card(json.dumps({"id": "m", "created": created}).encode()))
    assert (card["type"], card["display_name"], card["created_at"]) == ("model", "m", f"{day}T00:00:00Z")
