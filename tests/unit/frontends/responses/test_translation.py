"""Responses to chat completions and back, without I/O. The `openai` package's models are the reference."""

import itertools
import json
import random
import re

import pytest
from openai.types.responses import Response, ResponseItem
from pydantic import TypeAdapter

from frontends.api.errors import ApiError
from frontends.api.translation import read_completion, read_error
from frontends.responses.builder import Ending, failed
from frontends.responses.conversation import chat_messages
from frontends.responses.items import read_input, response_of
from frontends.responses.request import read_request
from tests.support.responses import checked_events, feed, new_builder, to_chat

WEATHER = {"type": "function", "name": "weather", "parameters": {"type": "object"}, "strict": None}
CLOCK = {"type": "function", "name": "clock"}


def call(call_id, name="weather", arguments="{}"):
    return {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}


def result(call_id, output="ok"):
    return {"type": "function_call_output", "call_id": call_id, "output": output}


def events_of(builder):
    return checked_events(builder.take_events())


def test_a_plain_request_adds_nothing_to_the_chat_request():
    assert to_chat(temperature=None, tools=[], store=None, service_tier="auto") == {
        "model": "m",
        "stream": False,
        "messages": [{"role": "user", "content": "Hi"}],
    }


def test_options_get_their_chat_names_and_an_engines_own_pass_unchanged():
    schema = {"name": "city", "schema": {"type": "object"}, "strict": True}
    chat = to_chat(
        max_output_tokens=7,
        text={"format": {"type": "json_schema", **schema}},
        reasoning={"effort": "low", "summary": "auto"},
        top_logprobs=2,
        stream=True,
        seed=2**63 + 1,
        chat_template_kwargs={"enable_thinking": None},
    )
    del chat["messages"]
    assert chat == {
        "model": "m",
        "stream": True,
        "stream_options": {"include_usage": True},
        "max_tokens": 7,
        "response_format": {"type": "json_schema", "json_schema": schema},
        "reasoning_effort": "low",
        "logprobs": True,
        "top_logprobs": 2,
        "seed": 2**63 + 1,
        "chat_template_kwargs": {"enable_thinking": None},
    }


def test_tools_and_the_choice_among_them():
    chat = to_chat(tools=[WEATHER, CLOCK], tool_choice=CLOCK, parallel_tool_calls=False)
    assert chat["tools"][0] == {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
    assert chat["tool_choice"] == {"type": "function", "function": {"name": "clock"}}
    assert chat["parallel_tool_calls"] is False
    chat = to_chat(tools=[WEATHER, CLOCK], tool_choice={"type": "allowed_tools", "mode": "required", "tools": [CLOCK]})
    assert (chat["tools"], chat["tool_choice"]) == ([{"type": "function", "function": {"name": "clock"}}], "required")


def test_items_become_the_messages_that_chat_templates_expect():
    image = {"type": "input_image", "image_url": "data:image/png;base64,AA"}
    items = [
        {"role": "developer", "content": "Use tools."},
        {"role": "user", "content": [{"type": "input_text", "text": "Where?"}, image]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        call("a"),
        {"role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
        call("b", "clock"),
        {"type": "function_call_output", "call_id": "a", "output": "Rain"},
        {"type": "function_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "Noon"}]},
    ]
    calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": "{}"}}
        for call_id, name in [("a", "weather"), ("b", "clock")]
    ]
    image_part = {"type": "image_url", "image_url": {"url": image["image_url"], "detail": "auto"}}
    assert to_chat(instructions="Be brief.", input=items)["messages"] == [
        {"role": "system", "content": "Be brief.\n\nUse tools."},
        {"role": "user", "content": [{"type": "text", "text": "Where?"}, image_part]},
        {"role": "assistant", "content": "Looking.", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "Rain"},
        {"role": "tool", "tool_call_id": "b", "content": "Noon"},
    ]
    for item in read_input(items, "resp_1"):
        TypeAdapter(ResponseItem).validate_python(item)
        assert response_of(item["id"]) == "resp_1"


def test_a_later_instruction_is_the_users_and_waits_for_the_results_of_calls():
    def says(role, text):
        return {"role": role, "content": text}

    items = [says("user", "A"), says("developer", "B"), call("a"), call("b"), result("a"), says("system", "C")]
    messages = to_chat(input=[*items, result("b"), says("user", "D")])["messages"]
    assert [(message["role"], message["content"]) for message in messages] == [
        *[("user", "A\n\nB"), ("assistant", None)],
        *[("tool", "ok"), ("tool", "ok"), ("user", "C\n\nD")],
    ]


def test_an_instruction_between_two_calls_does_not_part_the_first_from_its_result():
    items = [{"role": "user", "content": "A"}, call("a"), {"role": "developer", "content": "B"}, call("b")]
    messages = to_chat(input=[*items, result("a"), result("b")])["messages"]
    assert [message["role"] for message in messages] == ["user", "assistant", "tool", "tool", "user"]


@pytest.mark.parametrize("seed", range(20))
def test_any_order_of_roles_fits_a_strict_template_and_loses_no_text(seed):
    rng = random.Random(seed)
    items = []
    for number in range(30):
        role = rng.choice(["user", "assistant", "system", "developer", "call"])
        said = {"role": "user" if role == "call" else role, "content": f"<{number}>"}
        items += [call(str(number)), said, result(str(number))] if role == "call" else [said]
    messages = to_chat(input=items)["messages"]
    for before, message in itertools.pairwise(messages):
        assert message["role"] not in ("system", before["role"])
        assert (message["role"] == "tool") == ("tool_calls" in before)
    assert re.findall(r"<(\d+)>", json.dumps(messages)) == [str(number) for number in range(30)]


def test_a_tools_image_follows_all_the_results_as_the_users():
    image = {"type": "input_image", "image_url": "data:image/png;base64,AA", "detail": "original"}
    _, first, second, user = to_chat(input=[call("a"), call("b"), result("a", [image]), result("b")])["messages"]
    assert "next user message" in first["content"]
    assert (second["role"], user["role"]) == ("tool", "user")
    assert user["content"] == [{"type": "image_url", "image_url": {"url": image["image_url"], "detail": "high"}}]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"input": None}, "`input`"),
        ({"input": 5}, "$.input"),
        ({"input": [{"role": "robot", "content": "x"}]}, "input[0].role"),
        ({"input": [{"role": "user"}]}, "input[0].content"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input_file"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "f"}]}]}, "file_id"),
        ({"input": [{"type": "compaction", "encrypted_content": "x"}]}, "compaction"),
        ({"input": [{"type": "function_call_output", "call_id": "lost", "output": ""}]}, "'lost'"),
        ({"tools": [{"type": "functoin"}]}, "functoin"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "web_search"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "hosted"),
        ({"tools": [{"type": "namespace", "name": "a", "tools": [CLOCK]}, CLOCK | {"name": "a__clock"}]}, "unique"),
        ({"tools": [WEATHER], "tool_choice": CLOCK}, "tool_choice.name"),
        ({"tool_choice": "required"}, "`tools`"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"truncation": "auto"}, "truncation"),
        ({"n": 2}, "`n`"),
        ({"background": True, "store": False}, "`store`"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"metadata": {"key": "x" * 513}}, "metadata"),
    ],
)
def test_a_bad_or_unsupported_request_gets_a_400_that_names_the_cause(fields, named):
    with pytest.raises(ApiError) as raised:
        to_chat(**fields)
    assert raised.value.status == 400
    assert named in raised.value.message


@pytest.mark.parametrize("body", [b"", b"[]", b'{"input": "\xff"}', b'{"x":' + b"[" * 100_000], ids=len)
def test_a_malformed_body_gets_a_400(body):
    with pytest.raises(ApiError, match="request body"):
        read_request(body)


def test_nesting_ends_well_before_the_depth_at_which_a_reply_could_not_be_written():
    def nested(depth):
        return b'{"input": "Hi", "x": %b}' % (b"[" * depth + b"]" * depth)

    assert "x" in read_request(nested(127))[1]
    with pytest.raises(ApiError, match="nested too deeply"):
        read_request(nested(128))


def test_a_wrong_type_names_its_parameter():
    with pytest.raises(ApiError) as raised:
        to_chat(temperature="hot")
    assert (raised.value.param, raised.value.code) == ("temperature", "invalid_value")


def test_a_body_of_very_many_values_is_refused_unparsed_and_a_long_text_is_not():
    assert len(to_chat(input="a, b" * 2**19)["messages"][0]["content"]) == 2**21
    with pytest.raises(ApiError, match="commas and brackets") as raised:
        read_request(b'{"x": [' + b"[]," * 2**19)
    assert raised.value.status == 413


def test_many_system_messages_are_joined_in_one_pass():
    # Copying the text so far for each of them would move a terabyte.
    item = read_input([{"role": "system", "content": "x" * 998}], "resp_1")
    (message,) = chat_messages("y" * 1000, item * 50_000)
    assert len(message["content"]) == 50_001_000


def test_half_an_emoji_is_read_as_a_replacement_character():
    assert to_chat(input="a\ud83d")["messages"][0]["content"] == "a\ufffd"


def test_no_value_in_any_place_gives_anything_but_a_400():
    def places(value):
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            yield value, key
            yield from places(value[key])

    fields = {
        "input": [
            {"type": "message", "id": "m", "role": "user", "content": [{"type": "input_image", "image_url": "u"}]},
            {"type": "reasoning", "content": [{"text": "t"}]},
            call("a"),
            {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_text", "text": "t"}]},
            {"type": "custom_tool_call", "call_id": "b", "name": "patch", "namespace": "files", "input": "x"},
            {"type": "tool_search_call", "call_id": "c", "execution": "client", "arguments": {"query": "q"}},
            {"type": "tool_search_output", "call_id": "c", "tools": [dict(CLOCK)]},
            {"type": "additional_tools", "tools": [{"type": "custom", "name": "run", "format": {"type": "grammar"}}]},
        ],
        "tools": [dict(WEATHER), {"type": "namespace", "name": "n", "description": "d", "tools": [dict(CLOCK)]}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [dict(WEATHER)]},
        "text": {"format": {"type": "json_schema", "schema": {}}},
    }
    statuses = set()
    for holder, key in list(places(fields)):
        original = holder[key]
        for holder[key] in (None, 1, "", "x", [], [1], [{}], {}, {"a": 1}):
            try:
                to_chat(**fields)
            except ApiError as error:
                statuses.add(error.status)
        holder[key] = original
    assert statuses == {400}


def test_a_text_stream_has_the_whole_event_sequence():
    builder = new_builder()
    for delta in ({"role": "assistant", "content": ""}, {"content": "Hel"}, {"content": "lo"}):
        feed(builder, delta=delta)
    usage = {"prompt_tokens": 9, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 4}}
    builder.feed(read_completion(json.dumps({"choices": [], "usage": usage}).encode()))
    builder.announce(Ending.of(builder.complete(6)))
    events = events_of(builder)
    assert [event.type.removeprefix("response.") for event in events] == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *("output_text.delta", "output_text.delta", "output_text.done"),
        *("content_part.done", "output_item.done", "completed"),
    ]
    final = events[-1].response
    assert (final.output_text, final.completed_at, final.usage.total_tokens) == ("Hello", 6, 11)
    assert final.usage.input_tokens_details.cached_tokens == 4


@pytest.mark.parametrize("seed", range(10))
def test_however_a_reply_is_cut_it_streams_to_the_same_response(seed):
    rng = random.Random(seed)

    def cut(text):
        ends = sorted(rng.sample(range(1, len(text)), 3))
        return [text[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True)]

    arguments = ['{"city": "Zürich"}', '{"zone": "UTC"}']
    calls = [{"id": f"c{n}", "function": {"name": f"f{n}", "arguments": text}} for n, text in enumerate(arguments)]
    whole, streamed = new_builder(stream=False), new_builder()
    feed(whole, message={"reasoning": "Let me see.", "content": "One moment 🙂", "tool_calls": calls})
    for field, text in [("reasoning_content", "Let me see."), ("content", "One moment 🙂")]:
        for piece in cut(text):
            feed(streamed, delta={field: piece})
    for n in (0, 1):
        feed(streamed, delta={"tool_calls": [{"index": n, "id": f"c{n}", "function": {"name": f"f{n}"}}]})
    pieces = [cut(text) for text in arguments]
    for n in rng.sample([0, 1] * 4, 8):
        feed(streamed, delta={"tool_calls": [{"index": n, "function": {"arguments": pieces[n].pop(0)}}]})
    streamed.announce(Ending.of(streamed.complete(6)))
    expected = Response.model_validate(whole.complete(6))
    assert events_of(streamed)[-1].response == expected
    assert [item.type for item in expected.output] == ["reasoning", "message", "function_call", "function_call"]
    assert [item.arguments for item in expected.output[2:]] == arguments


def test_calls_that_share_an_index_are_told_apart_by_their_ids():
    builder = new_builder()
    feed(builder, delta={"tool_calls": [{"index": 0, "id": "a", "function": {"name": "f", "arguments": {"x": 1}}}]})
    feed(builder, delta={"tool_calls": [{"index": 0, "id": "b", "function": {"name": "g"}}]})
    output = builder.complete(6)["output"]
    assert [(item["call_id"], item["arguments"]) for item in output] == [("a", '{"x":1}'), ("b", "{}")]


def test_a_reply_at_its_token_limit_is_incomplete_and_keeps_its_logprobs():
    builder = new_builder()
    logprobs = {"content": [{"token": "Hi", "logprob": -0.5, "bytes": None}]}
    feed(builder, delta={"content": "Hi"}, logprobs=logprobs, finish_reason="length")
    builder.announce(Ending.of(builder.complete(6)))
    last = events_of(builder)[-1]
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert last.response.output[0].status == "incomplete"
    assert last.response.output[0].content[0].logprobs[0].logprob == -0.5


def test_a_failure_keeps_the_text_so_far_and_ends_in_an_error_event():
    builder = new_builder()
    feed(builder, delta={"content": "Hal"}, finish_reason="abort")
    with pytest.raises(ApiError) as raised:
        builder.complete(6)
    builder.announce(Ending.of(failed(builder.interrupt(), raised.value)))
    *before, failure, error = events_of(builder)
    assert not [event for event in before if event.type.endswith(".done")]
    assert (failure.type, failure.response.output_text, error.type) == ("response.failed", "Hal", "error")
    assert "abort" in failure.response.error.message


@pytest.mark.parametrize("body", [b'{"error": {"message": "no"}}', b'{"error": "no"}', b'{"detail": "no"}', b"no"])
def test_an_engines_error_is_read_in_any_shape(body):
    assert read_error(400, body).message == "no"


@pytest.mark.parametrize(
    "message",
    [
        "This model's maximum context length is 2048 tokens. However, you requested 0 output tokens",  # vLLM
        "The decoder prompt (length 2100) is longer than the maximum model length of 2048.",
        "Input length (2100 tokens) exceeds the maximum allowed length (2042 tokens).",  # SGLang
        "Requested token count exceeds the model's maximum context length.",
        "request (2100 tokens) exceeds the available context size (2048 tokens), try increasing it",  # llama.cpp
        "The sum of prompt length (2100) and query length (0) should not exceed max_seq_len (2048)",  # TensorRT-LLM
    ],
)
def test_each_engines_overflow_gets_openais_code(message):
    error = read_error(400, json.dumps({"error": {"message": message, "code": 400}}).encode())
    assert (error.code, error.message) == ("context_length_exceeded", message)
    assert read_error(400, b'{"error": "The stop string is too long."}').code is None
