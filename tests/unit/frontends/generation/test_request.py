"""What a request may say, and what it is told otherwise."""

import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from frontends.api.errors import ApiError
from frontends.generation import request as request_module
from frontends.generation.fields import Field
from frontends.generation.text.detokenizer import Detokenizer
from frontends.generation.text.model import ModelFilesError, TextModel
from ipc.generation.messages import Sampling
from ipc.settings.generation import LocalModel
from tests.support.generator_wire import over_the_wire, parse_request, submit
from tests.support.tiny_model import write_tiny_model

HI = [{"role": "user", "content": "hi"}]


def parse(model, **body):
    if "prompt" not in body:
        body.setdefault("messages", HI)
    return parse_request(json.dumps(body).encode(), model, chat="prompt" not in body)


def prompt_text(model, **body):
    return Detokenizer(model.pieces, skip_special=False).add_all(parse(model, **body).prompts[0].tokens)


@pytest.mark.parametrize(
    ("body", "param"),
    [
        *(({name: value}, name) for name, value in [
            ("temperature", "hot"), ("temperature", -0.1), ("temperature", 2.1), ("top_p", 1.5), ("top_k", -2),
            ("top_k", 1.5), ("min_p", 2), ("seed", "1"), ("n", 0), ("n", 129), ("n", True), ("max_tokens", 0),
            ("max_completion_tokens", -1), ("presence_penalty", 3), ("frequency_penalty", []),
            ("repetition_penalty", 0), ("logit_bias", {"x": 1}), ("logit_bias", {"1": 101}),
            ("logit_bias", {"99999": 1}), ("stop", 5), ("stop", ["a"] * 33), ("stop", "a" * 1025),
            ("stop_token_ids", [-1]), ("logprobs", 3), ("top_logprobs", 2), ("stream", "yes"),
            ("stream_options", {"include_usage": 1}), ("ignore_eos", 1), ("cache_salt", 5), ("echo", True),
            ("messages", None), ("messages", []), ("messages", "hi"), ("messages", [{"content": "x"}]),
            ("messages", [{"role": "user"}]), ("messages", [{"role": "wizard", "content": "x"}]),
            ("messages", [{"role": "user", "content": 5}]),
            ("messages", [{"role": "user", "content": [{"type": "text"}]}]),
            ("messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]),
            ("prompt", None), ("prompt", ""), ("prompt", []), ("prompt", [[]]), ("prompt", [1, "a"]),
            ("prompt", ["a", 1]), ("prompt", [-1]), ("prompt", [10**30]), ("prompt", [1.5]), ("prompt", [[[1]]]),
            ("prompt", ["a"] * 129), ("prompt", {}),
            ("min_tokens", -1), ("min_tokens", 600), ("tool_choice", "required"), ("tool_choice", "any"),
            ("tool_choice", {"type": "function", "function": {"name": "f"}}), ("tools", [{"type": "function"}]),
            ("tools", [{"type": "custom", "custom": {"name": "f"}}]), ("tools", [{"function": {"name": "a b"}}]),
            ("tools", [{"function": {"name": "f", "strict": True, "parameters": {"type": "string"}}}]),
            ("messages", [{"role": "assistant", "tool_calls": [{"id": "a"}]}]),
            ("response_format", {"type": "json_schema"}), ("response_format", {"type": "structural_tag"}),
            ("guided_json", "[1"), ("guided_choice", [1]), ("structured_outputs", {"choice": []}),
            ("structured_outputs", {"regex": "a", "json": {}}), ("structured_outputs", {"structural_tag": "{}"}),
        ]),
        ({"prompt": ["a"] * 65, "n": 2}, "n"),
        ({"min_tokens": 4, "max_tokens": 3}, "min_tokens"),
        ({"prompt": "a", "tools": [{"function": {"name": "f"}}]}, "tools"),
        ({"response_format": {"type": "json_object"}, "guided_regex": "a"}, "guided_regex"),
        ({"prompt": "a", "logprobs": 21}, "logprobs"),
        ({"prompt": "a", "logprobs": 1, "echo": True}, "echo"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
    ],
)  # fmt: skip
def test_a_bad_value_gets_a_400_that_names_it(model, body, param):
    with pytest.raises(ApiError) as caught:
        parse(model, **body)
    assert (caught.value.status, caught.value.param) == (400, param)
    assert param in caught.value.message


@pytest.mark.parametrize(
    ("name", "neutral", "asking"),
    [
        ("functions", [], [{"name": "f"}]),
        ("best_of", 1, 3),
        ("suffix", "", "end"),
        ("use_beam_search", False, True),
        ("stop_regex", None, "a+"),
        ("prompt_logprobs", None, 0),
        ("length_penalty", 1.0, 0),
        ("chat_template", None, "{{ 1 }}"),
    ],
)
def test_what_is_not_honoured_passes_only_when_it_asks_for_nothing(model, name, neutral, asking):
    parse(model, **{name: neutral})
    with pytest.raises(ApiError, match=f"`{name}` is not supported") as caught:
        parse(model, **{name: asking})
    assert (caught.value.status, caught.value.param) == (400, name)


@pytest.mark.parametrize(
    "fields",
    [
        b'"guided_json": {"const": DEEP}',
        b'"tools": [{"function": {"name": "f", "parameters": {"const": DEEP}}}], "tool_choice": "required"',
    ],
)
def test_a_schema_of_any_depth_is_taken_or_gets_a_400(model, fields):
    for depth in range(sys.getrecursionlimit() - 150, sys.getrecursionlimit()):
        raw = b'{"messages": [{"role": "user", "content": "a"}], %b}' % fields
        try:
            parse_request(raw.replace(b"DEEP", b"[" * depth + b"]" * depth), model, chat=True)
        except ApiError as error:
            assert error.status == 400


def test_a_large_grammar_cannot_be_multiplied_by_many_choices(model):
    parse(model, guided_regex="a" * 10**6, n=16)
    with pytest.raises(ApiError, match="over the limit of 16777216 bytes"):
        parse(model, guided_regex="a" * 10**6, n=17)


@pytest.mark.parametrize(
    "name", ["stop", "stop_token_ids", "logit_bias", "stream_options", "chat_template_kwargs", "tools", "guided_json"]
)
def test_a_huge_parameter_is_refused_before_it_is_parsed(model, name):
    with pytest.raises(ApiError, match=f"`{name}` is over the limit of 1048576 bytes"):
        parse(model, **{name: ["x" * 2**20]})


def test_the_longest_stop_strings_fit_however_they_are_escaped(model):
    assert len(parse(model, stop=["🙂" * 1024] * 32).stops) == 32


def test_a_whole_number_may_be_written_as_a_float(model):
    assert parse(model, seed=-7.0, top_k=40.0, max_tokens=3.0, n=2.0) == parse(
        model, seed=-7, top_k=40, max_tokens=3, n=2
    )


@pytest.mark.parametrize("part", ["hi", {"type": "input_text", "text": "hi"}, {"type": "output_text", "text": "hi"}])
def test_text_parts_may_take_the_other_forms_that_clients_send(model, part):
    assert prompt_text(model, messages=[{"role": "user", "content": [part]}]) == prompt_text(model)


@pytest.mark.parametrize(
    ("raw", "text"),
    [
        (b'\xef\xbb\xbf{"prompt": "a"}', "a"),
        (b'{"prompt": "a\\ud83d"}', "a\ufffd"),
        (b'{"prompt": "\\ude42a\\ud83d\\ude42"}', "\ufffda🙂"),
        (b'{"prompt": "a", "metadata": {"score": NaN}}', "a"),
    ],
)
def test_a_byte_order_mark_and_half_an_emoji_are_taken(model, raw, text):
    assert parse_request(raw, model, chat=False).prompts[0].text == text


def test_harmless_parameters_and_nulls_change_nothing(model):
    extras = {"user": "u", "metadata": {"a": "b"}, "store": False, "x_trace": 1, "top_p": None, "stop": None}
    unused_tools = {"tools": [{"type": "function"}], "tool_choice": "none", "parallel_tool_calls": True}
    extras |= {"response_format": {"type": "text"}, "guided_regex": "", "structured_outputs": {}, "min_tokens": 0}
    assert parse(model, seed=1, **extras, **unused_tools) == parse(model, seed=1)


@pytest.mark.parametrize(
    "raw",
    [
        b"",
        b"[]",
        b'{"prompt": "a"',
        b'{"prompt": "\xff"}',
        b'{"\xff": 1}',
        b'{"prompt": "a", "temperature": NaN}',
        b'{"prompt": "a", "temperature": 1e999}',
        b'{"prompt": "a", "seed": ' + b"9" * 5000 + b"}",
        b'{"prompt": "a", "x": ' + b"[" * 10**5 + b"]" * 10**5 + b"}",
    ],
    ids=lambda raw: repr(raw[:40]),
)
def test_malformed_json_gets_a_400(model, raw):
    with pytest.raises(ApiError) as caught:
        parse_request(raw, model, chat=False)
    assert caught.value.status == 400 and json.loads(caught.value.reply().body)["error"]["message"]


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": [5] * 512},
        {"prompt": [5] * 513},
        {"prompt": [5] * 500, "max_tokens": 13},
        {"prompt": ["a", "x" * 600]},
        {"prompt": "x" * 10**7},
        {"messages": HI * 600},
        {"max_completion_tokens": 10**30},
    ],
)
def test_more_than_the_context_is_refused_with_its_length(model, body):
    with pytest.raises(ApiError, match="maximum context length is 512") as caught:
        parse(model, **body)
    assert (caught.value.status, caught.value.code) == (400, "context_length_exceeded")


def test_reply_lengths(model):
    def lengths(**body):
        return [sampling.max_tokens for sampling in parse(model, **body).samplings]

    assert lengths(prompt=[[5], [5] * 511], n=2) == [16, 16, 1, 1]
    assert lengths(prompt=[5] * 500, max_tokens=12) == [12]
    assert lengths(prompt="a", min_tokens=20) == [20]
    assert lengths(max_tokens=5, max_completion_tokens=7) == [7]
    assert lengths() == [512 - len(parse(model).prompts[0].tokens)]


def test_sampling_reaches_the_generator_as_given(model):
    given = {"temperature": 0.5, "top_p": 0.9, "top_k": 4, "min_p": 0.1, "seed": 7, "max_tokens": 3}
    given |= {"presence_penalty": -1, "frequency_penalty": 1, "repetition_penalty": 1.2}
    (sampling,) = parse(
        model, **given, logit_bias={"9": -5}, stop_token_ids=[8], logprobs=True, top_logprobs=2
    ).samplings
    assert sampling == Sampling(**given, logit_bias={9: -5}, stop_token_ids=[2, 8], logprobs=2)
    assert parse(model, ignore_eos=True).samplings[0].stop_token_ids == []
    assert parse(model, prompt="a", logprobs=0).samplings[0].logprobs == 0


def model_with_generation_config(folder, **config):
    (write_tiny_model(folder) / "generation_config.json").write_text(json.dumps(config))
    return TextModel(LocalModel(name="tiny", directory=str(folder), max_context=512))


def test_a_models_generation_config_fills_in_what_a_request_leaves_out(tmp_path):
    own = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "min_p": 0.05, "repetition_penalty": 1.1}
    model = model_with_generation_config(tmp_path, **own, max_new_tokens=40, min_new_tokens=5, typical_p=None)
    request = parse(model, seed=1, top_p=None)
    assert (request.samplings, request.min_tokens) == ([Sampling(**own, max_tokens=40, seed=1, stop_token_ids=[2])], 5)
    neutral = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1, "max_tokens": 99}
    request = parse(model, seed=1, min_tokens=0, **neutral)
    assert (request.samplings, request.constraints) == ([Sampling(max_tokens=99, seed=1, stop_token_ids=[2])], b"")
    assert parse(model, prompt=[5] * 500).samplings[0].max_tokens == 12
    assert parse(model, max_tokens=2).min_tokens == 2


def test_a_model_that_does_not_sample_is_greedy_unless_asked(tmp_path):
    model = model_with_generation_config(tmp_path, do_sample=False, temperature=0.7)
    assert [parse(model, **body).samplings[0].temperature for body in ({}, {"temperature": 0.5})] == [0, 0.5]


def test_a_bad_generation_config_is_named(tmp_path):
    with pytest.raises(ModelFilesError, match=r"generation_config\.json has a bad value.*top_p"):
        model_with_generation_config(tmp_path, top_p=7)


def test_every_choice_has_its_own_seed_and_a_given_one_repeats(model):
    def seeds(**body):
        return [sampling.seed for sampling in parse(model, n=3, **body).samplings]

    assert seeds(seed=-5) == seeds(seed=-5)
    assert len({*seeds(seed=1), *seeds(seed=2), *seeds(), *seeds()}) == 12


def test_messages_become_the_templates_text(model):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": parts}, {"role": "assistant", "content": "So"}]
    start = "<|im_start|>system\na\nb<|im_end|>\n<|im_start|>assistant\nSo"
    assert prompt_text(model, messages=messages) == start + "<|im_end|>\n<|im_start|>assistant\n"
    assert prompt_text(model, messages=messages, add_generation_prompt=False) == start + "<|im_end|>\n"
    assert prompt_text(model, messages=messages, continue_final_message=True) == start
    assert prompt_text(model, chat_template_kwargs={"messages": []}) == prompt_text(model)


NAMES = [field.name for field in vars(request_module).values() if isinstance(field, Field)]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["role", "content", "1"]), inner),
    max_leaves=4,
)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(body=st.dictionaries(st.sampled_from([*NAMES, "prompt", "messages", "tools", "guided_json"]), JSON, max_size=2))
def test_any_body_is_either_refused_or_fit_to_send(model, body):
    try:
        request = parse(model, **body)
    except ApiError as error:
        assert error.status == 400 and error.reply().body
    else:
        message = submit(prompt=request.prompts[0].tokens, sampling=request.samplings[0], cache_salt=request.cache_salt)
        assert over_the_wire(message) == message
