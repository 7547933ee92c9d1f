"""Tools on their way into a prompt, and calls and reasoning on their way out of a reply."""

import gc
import json
import random
import weakref

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from frontends.generation.generation import Generation
from frontends.generation.text import markup
from frontends.generation.text.detokenizer import Detokenizer
from frontends.generation.text.model import TextModel
from frontends.generation.text.parser import ReplyParser, ReplyParts
from ipc.generation.messages import Delta
from ipc.settings.generation import LocalModel
from tests.support.generator_wire import events, parse_request
from tests.support.tiny_model import CHAT_TEMPLATE, EOS_TOKEN_ID, write_tiny_model
from tests.support.tool_models import FAMILIES, OSLO, TOOLS, hermes_call

HI = [{"role": "user", "content": "hi"}]
ARGS = json.dumps(OSLO)
WEATHER, TIME = ("weather", ARGS), ("time", "{}")
TRICKY = json.dumps({"city": '}"\\ </tool_call> é🙂'}, ensure_ascii=False)


def parse(model, **body):
    return parse_request(json.dumps({"messages": HI, "tools": TOOLS, **body}).encode(), model, chat=True)


def prompt_text(model, **body):
    return Detokenizer(model.pieces, skip_special=False).add_all(parse(model, **body).prompts[0].tokens)


def answer(model, said, **body):
    generation, sent = Generation(7, "tiny", parse(model, **body), model.pieces), b""
    (choice,) = generation.unfinished()
    for token in [*model.encode(said, add_special_tokens=False), EOS_TOKEN_ID]:
        if not choice.finish_reason:
            sent += choice.take(Delta(0, [token]))
    return sent + b"".join(generation.ending())


def summary(completion):
    (choice,) = completion.choices
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    assert len({call.id for call in message.tool_calls or ()}) == len(calls)
    return getattr(message, "reasoning_content", ""), message.content or "", calls, choice.finish_reason


def whole_and_streamed(model, said, **body):
    """The reply's reasoning, content, calls and finish reason, which the client must get in both ways."""
    whole = summary(ChatCompletion.model_validate_json(answer(model, said, **body)))
    state = ChatCompletionStreamState()
    for chunk in events(answer(model, said, stream=True, **body)):
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk))
    assert summary(state.current_completion_snapshot) == whole
    return whole


REPLIES = [
    ("qwen", hermes_call("weather", OSLO), "", [WEATHER]),
    (
        "qwen",
        f"Let me see.\n\n{hermes_call('weather', OSLO)}\n{hermes_call('time', {})}\n",
        "Let me see.",
        [WEATHER, TIME],
    ),
    ("qwen", hermes_call("time", {}) + "Done.", "Done.", [TIME]),
    ("qwen", f'<tool_call>{{"name":"weather","arguments":{TRICKY}}}</tool_call>', "", [("weather", TRICKY)]),
    ("qwen", f'<tool_call>{{"arguments": {ARGS}, "name": "weather"}}</tool_call>', "", [WEATHER]),
    ("qwen", hermes_call("weather", ARGS), "", [WEATHER]),
    ("qwen", '<tool_call>{"name": "time"}</tool_call><tool_call>{"name": "time", "arguments": null}', "", [TIME, TIME]),
    ("qwen", f'<tool_call>{{"name": "weather", "arguments": {ARGS}\n</tool_call>', "", [WEATHER]),
    ("qwen", hermes_call("unlisted", {}), "", [("unlisted", "{}")]),
    ("plain", f"a <b {hermes_call('weather', OSLO)}", "a <b", [WEATHER]),
    ("llama", f'{{"name": "weather", "parameters": {ARGS}}}', "", [WEATHER]),
    ("llama", f'<|python_tag|>{{"type": "function", "name": "weather", "parameters": {ARGS}}}', "", [WEATHER]),
    (
        "llama",
        f' {{"name": "weather", "parameters": {ARGS}}}; {{"name": "time", "parameters": {{}}}}',
        "",
        [WEATHER, TIME],
    ),
    ("mistral_list", f'[TOOL_CALLS] [{{"name": "weather", "arguments": {ARGS}, "id": "abcdef123"}}]', "", [WEATHER]),
    (
        "mistral_list",
        'So[TOOL_CALLS][{"name": "time", "arguments": {}}, {"name": "time", "arguments": {}}]',
        "So",
        [TIME] * 2,
    ),
    ("mistral_named", f"[TOOL_CALLS]weather[ARGS]{ARGS}[TOOL_CALLS]time[ARGS]{{}}", "", [WEATHER, TIME]),
    ("mistral_named", f"[TOOL_CALLS]weather[CALL_ID]abcdef123[ARGS]{ARGS}", "", [WEATHER]),
]
NOT_CALLS = [
    ("qwen", "  Plain text, with < and <tool and space.\n "),
    ("qwen", "It ends in <tool_ca"),
    ("qwen", "Write <tool_call> and then JSON."),
    ("qwen", 'So <tool_call>{"name": 5}</tool_call> or <tool_call>{"nam'),
    ("llama", '{"name": "Bob", "parameters": {}}'),
    ("llama", '{"name": "weather", "rating": 5}'),
    ("llama", '{"answer": [1, 2]} and {"name": "time", "parameters": {}}'),
    ("mistral_named", "[TOOL_CALLS]is a marker"),
]


@pytest.mark.parametrize(("family", "said", "content", "calls"), REPLIES)
def test_calls_are_split_from_the_content(tool_models, family, said, content, calls):
    assert whole_and_streamed(tool_models[family], said) == ("", content, calls, "tool_calls")


@pytest.mark.parametrize(("family", "said"), NOT_CALLS)
def test_what_is_not_a_call_is_content_unchanged(tool_models, family, said):
    assert whole_and_streamed(tool_models[family], said) == ("", said, [], "stop")


def test_any_text_is_parsed_alike_however_it_is_cut(tool_models):
    def parsed(syntax, pieces):
        parts = ReplyParts(syntax)
        parser = ReplyParser(syntax, parts)
        for piece in pieces:
            parser.feed(piece)
        parser.feed("", is_last=True)
        return "".join(parts.reasoning), "".join(parts.content), [(c.name, "".join(c.arguments)) for c in parts.calls]

    randomly = random.Random(0)
    for family, said, *_ in (REPLIES + NOT_CALLS) * 20:
        syntax = parse(tool_models[family]).syntax
        said = randomly.choice(["", "<think>a </think>\n\n", "[THINK]b[/THINK]"]) + said
        start = randomly.randrange(len(said))
        damaged = said[:start] + said[start + randomly.choice([0, 1, 5, 999]) :]
        assert parsed(syntax, list(damaged)) == parsed(syntax, [damaged]), damaged


def test_arguments_are_streamed_as_they_are_written(tool_models):
    chunks = events(answer(tool_models["qwen"], hermes_call("weather", OSLO), stream=True))[:-1]
    first, *rest = (call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", ()))
    assert (first["id"][:5], first["type"], first["function"]["name"]) == ("call_", "function", "weather")
    assert rest == [{"index": 0, "function": {"arguments": character}} for character in ARGS[1:]]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"parallel_tool_calls": False}, ("", "", [WEATHER], "tool_calls")),
        ({"max_tokens": 42}, ("", "", [("weather", ARGS[:7])], "length")),
        ({"stop": "Oslo"}, ("", "", [("weather", '{"city": "')], "stop")),
        ({"max_tokens": 5, "tool_choice": "required"}, ("", "", [], "length")),
    ],
)
def test_a_reply_that_is_cut_short_says_so(tool_models, body, expected):
    said = hermes_call("weather", OSLO) + hermes_call("time", {})
    assert whole_and_streamed(tool_models["qwen"], said, **body) == expected


@pytest.mark.parametrize("body", [{"tool_choice": "none"}, {"tools": []}])
def test_with_no_tools_a_call_is_text(tool_models, body):
    assert whole_and_streamed(tool_models["qwen"], hermes_call("time", {}), **body)[1] == hermes_call("time", {})
    assert "weather" not in prompt_text(tool_models["qwen"], **body)


def test_a_json_answer_may_quote_a_call(tool_models):
    said = json.dumps({"example": "<tool_call>{}"})[:-3] + '{"name": "time"}'
    assert whole_and_streamed(tool_models["plain"], said, response_format={"type": "json_object"})[1:3] == (said, [])


THINKING_OFF = {"chat_template_kwargs": {"enable_thinking": False}}


def continuing(text):
    return {"messages": [*HI, {"role": "assistant", "content": text}], "continue_final_message": True}


@pytest.mark.parametrize(
    ("family", "said", "body", "reasoning", "content"),
    [
        ("qwen", "<think>\nA\n\nb\n</think>\n\n C <think>", {}, "A\n\nb", " C <think>"),
        ("qwen", "<think>\nA</thi", {"tools": []}, "A</thi", ""),
        ("qwen", "\nNo <think>a</think>", {"tools": []}, "", "\nNo <think>a</think>"),
        ("qwen", "<think>a</think>b", {"include_reasoning": False}, "", "b"),
        ("qwen", "<think>a</think>b", THINKING_OFF, "", "<think>a</think>b"),
        ("qwen", "<think>a</think>b", {"reasoning_effort": "none"}, "", "<think>a</think>b"),
        ("qwen", "b</think>c", continuing("<think>a"), "b", "c"),
        ("qwen", "c</think>d", continuing("<think>a</think>b"), "", "c</think>d"),
        (
            "always_thinks",
            f"I could {hermes_call('time', {})}</think>No",
            {},
            f"I could {hermes_call('time', {})}",
            "No",
        ),
        ("mistral_named", "[THINK]a[/THINK]b", {}, "a", "b"),
        ("plain", "<think>a</think>b", {}, "", "<think>a</think>b"),
    ],
)
def test_reasoning_is_split_from_the_answer(tool_models, family, said, body, reasoning, content):
    assert whole_and_streamed(tool_models[family], said, **body) == (reasoning, content, [], "stop")


def test_reasoning_has_both_names_and_is_counted(tool_models):
    reply = json.loads(answer(tool_models["qwen"], "<think> the fox</think>" + hermes_call("time", {})))
    message = reply["choices"][0]["message"]
    assert (message["reasoning"], message["reasoning_content"], message["content"]) == ("the fox", "the fox", None)
    assert reply["usage"]["completion_tokens_details"] == {"reasoning_tokens": 4}


def test_a_parser_is_freed_without_the_cycle_collector(tool_models):
    model = tool_models["qwen"]
    gc.disable()
    try:
        (choice,) = Generation(7, "tiny", parse(model), model.pieces).unfinished()
        choice.take(Delta(0, model.encode('<tool_call>{"name": "a', add_special_tokens=False)))
        parts = weakref.ref(choice._parts)
        del choice
        assert parts() is None
    finally:
        gc.enable()


def test_a_template_shows_its_format_by_how_it_writes_a_call(tool_models, tmp_path):
    formats = [None, markup.HERMES, markup.HERMES, markup.LLAMA, markup.MISTRAL_LIST, markup.MISTRAL_NAMED]
    assert [model.tool_format for model in tool_models.values()] == formats
    other_kind = FAMILIES["qwen"][0].replace("{{ call.function | tojson }}", "<function={{ call.function.name }}>")
    model = TextModel(LocalModel(name="m", directory=str(write_tiny_model(tmp_path, chat_template=other_kind))))
    assert model.tool_format is None and "You can call these tools" in prompt_text(model)


def test_a_models_second_template_is_used_for_tools(tmp_path):
    named = [{"name": "default", "template": CHAT_TEMPLATE}, {"name": "tool_use", "template": FAMILIES["qwen"][0]}]
    model = TextModel(LocalModel(name="m", directory=str(write_tiny_model(tmp_path, chat_template=named))))
    assert prompt_text(model).startswith(f"<|im_start|>tools\n{json.dumps(TOOLS)}")
    assert prompt_text(model, tools=[]) == "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"


def history():
    calls = [
        {"id": f"call_{name}", "type": "function", "index": 0, "function": {"name": name, "arguments": arguments}}
        for name, arguments in (WEATHER, TIME)
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": f"RESULT {n}"} for n, call in enumerate(calls)]
    return [*HI, {"role": "assistant", "content": None, "tool_calls": calls}, *results]


@pytest.mark.parametrize("family", FAMILIES)
def test_parallel_calls_and_their_results_go_back_into_every_template(tool_models, family):
    text = prompt_text(tool_models[family], messages=history())
    assert text.index("Tells the time.") < text.index(ARGS) < text.index("RESULT 0") < text.index("RESULT 1")


def test_a_template_that_takes_one_call_gets_each_before_its_result(tool_models):
    text = prompt_text(tool_models["llama"], messages=history())
    assert text.index("RESULT 0") < text.index('{"name": "time", "parameters": {}}') < text.index("RESULT 1")


def test_a_template_that_needs_short_ids_gets_them_and_its_own_come_back_unchanged(tool_models):
    model = tool_models["mistral_list"]
    text = prompt_text(model, messages=history())
    assert f'"id": "{text.partition("RESULT 0")[2][:9]}"' in text
    message = json.loads(answer(model, '[TOOL_CALLS][{"name": "time"}]'))["choices"][0]["message"]
    assert message["tool_calls"][0]["id"] in prompt_text(model, messages=[*HI, message])


def test_a_template_with_no_tools_gets_only_its_own_roles_and_the_chosen_tool(tool_models):
    named = {"type": "function", "function": {"name": "time"}}
    text = prompt_text(tool_models["plain"], messages=[*history(), *HI], tool_choice=named)
    roles = [turn.partition("\n")[0] for turn in text.split("<|im_start|>")[1:]]
    assert roles == ["user", "assistant", "user", "assistant"]
    assert "Tells the time." in text and "maxLength" not in text


def test_only_allowed_tools_are_shown(tool_models):
    allowed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "time"}}]}
    text = prompt_text(tool_models["qwen"], tool_choice={"type": "allowed_tools", "allowed_tools": allowed})
    assert "time" in text and "weather" not in text
