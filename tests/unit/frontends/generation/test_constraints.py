"""A request's constraints, from its body through llguidance and the sampler to its reply, with random logits."""

import itertools
import json
import re
import time

import msgspec
import numpy as np
import pytest
from pydantic import BaseModel

from fleet.generator.grammar.matcher import GrammarMatcher, load_tokenizer, translate
from fleet.generator.sampling import GrammarError, Sampler
from frontends.generation.generation import Generation
from ipc.generation.messages import Constraints, Delta
from tests.support.generator_wire import parse_request
from tests.support.tiny_model import EOS_TOKEN_ID
from tests.support.tool_models import ARGUMENTS, FAMILIES, OSLO, TOOLS, Weather, hermes_call

HI = [{"role": "user", "content": "hi"}]
SCHEMA = Weather.model_json_schema()
STRICT_TOOLS = [{**tool, "function": {**tool["function"], "strict": True}} for tool in TOOLS]
NAMED = {"type": "function", "function": {"name": "weather"}}


def json_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}}


class Run:
    """One request on a model of the family."""

    def __init__(self, model, directory, body):
        self.model = model
        raw = json.dumps({"messages": HI, "max_tokens": 3000, **body}).encode()
        self.request = parse_request(raw, model, chat=True)
        self.constraints = msgspec.msgpack.decode(self.request.constraints, type=Constraints)
        self.tokenizer = load_tokenizer(directory, model.vocab_size)
        self.source = translate(self.constraints.grammar)
        self.matcher()

    def matcher(self, output=()):
        return GrammarMatcher(self.tokenizer, self.source, output)

    def sampler(self, output=()):
        sampler = Sampler(self.request.samplings[0], [1], output, self.constraints.min_tokens)
        sampler.matcher = self.matcher(output)
        return sampler

    def reply(self, seed, start="", resumes=False):
        """The choice of a model that would say `start`, and then anything. `resumes`: after every token."""
        generation = Generation(7, "tiny", self.request, self.model.pieces)
        (choice,) = generation.unfinished()
        random, sampler = np.random.default_rng(seed), self.sampler()
        wanted = self.model.encode(start, add_special_tokens=False)
        while not choice.finish_reason:
            logits = random.normal(size=self.model.vocab_size).astype(np.float32)
            logits[[EOS_TOKEN_ID, *self.model.added_tokens.values()]] += 2
            logits[wanted[len(choice.tokens) : len(choice.tokens) + 1]] = 100
            sampler = self.sampler(choice.tokens.tolist()) if resumes else sampler
            choice.take(Delta(0, [sampler.sample(logits)[0]]))
        return choice.whole()

    def accepts(self, text):
        try:
            return self.matcher(self.model.encode(text, add_special_tokens=False)).next_tokens()[1]
        except GrammarError:
            return False


@pytest.fixture
def run(tool_models, tool_model_dirs):
    return lambda family="plain", **body: Run(tool_models[family], tool_model_dirs[family], {"seed": 1, **body})


def checked_calls(choice):
    calls = [call["function"] for call in choice["message"]["tool_calls"]]
    for call in calls:
        ARGUMENTS[call["name"]].model_validate_json(call["arguments"])
    assert choice["finish_reason"] == "tool_calls"
    return [call["name"] for call in calls]


def matching(pattern):
    return re.compile(pattern).fullmatch


@pytest.mark.parametrize(
    ("body", "check"),
    [
        (json_schema(SCHEMA), Weather.model_validate_json),
        ({"guided_json": json.dumps(SCHEMA), "ignore_eos": True}, Weather.model_validate_json),
        ({"structured_outputs": {"json": SCHEMA}, "top_k": 3, "top_p": 0.5}, Weather.model_validate_json),
        ({"guided_regex": r"^\d{3}/[é🙂]+\n$"}, matching("[0-9]{3}/[é🙂]+\n")),
        ({"structured_outputs": {"regex": " the|<think>"}, "temperature": 0}, matching(" the|<think>")),
        ({"guided_choice": ["yes", 'a "b"\n', "🙂", "", "a|b"]}, {"yes", 'a "b"\n', "🙂", "", "a|b"}.__contains__),
        ({"structured_outputs": {"choice": ["a", "ab"]}, "min_tokens": 9}, matching("ab")),
        ({"guided_grammar": 'root ::= "(" root ")" | [a-c]'}, matching(r"\(*[a-c]\)*")),
        ({"structured_outputs": {"grammar": 'start: N ("+" N)?\nN: /[0-9]/'}}, matching(r"\d(\+\d)?")),
        ({"guided_regex": "a*", "min_tokens": 40}, matching("a{40,}")),
    ],
)
def test_any_logits_give_an_answer_in_the_format(run, body, check):
    request = run(**body)
    for seed in range(8):
        choice = request.reply(seed)
        assert choice["finish_reason"] == "stop" and check(choice["message"]["content"])


@pytest.mark.parametrize(
    "body", [{"response_format": {"type": "json_object"}}, {"structured_outputs": {"json_object": True}}]
)
def test_json_mode_takes_any_object_and_nothing_else(run, body):
    request = run(**body)
    assert request.accepts('{"a": [1, null, {"b": "é"}]}') and request.accepts(json.dumps(OSLO, indent=4))
    assert not any(map(request.accepts, ["[]", "5", "{", "{} and more", "{" + " " * 40 + "}", "{" + "\n" * 40 + "}"]))


def test_white_space_can_be_chosen(run):
    compact = run(structured_outputs={"json_object": True, "disable_any_whitespace": True})
    assert compact.accepts('{"a":1}') and not compact.accepts('{"a": 1}')
    assert run(guided_json={"type": "array"}, guided_whitespace_pattern=" *").accepts("[   1]")


A, B = ({"type": "object", "properties": {name: {"type": "null"}}, "required": [name]} for name in "ab")


@pytest.mark.parametrize(
    ("schema", "takes_more"),
    [
        (A, False),
        ({"anyOf": [A, {"type": "null"}]}, False),
        ({**A, "additionalProperties": True}, True),
        ({**A, "required": ["a", "b"]}, True),
        ({"allOf": [A, B]}, True),
        ({**A, "$ref": "#/$defs/b", "$defs": {"b": B}}, True),
    ],
)
def test_an_object_has_only_its_listed_properties_unless_its_schema_asks_for_more(run, schema, takes_more):
    assert run(**json_schema(schema)).accepts('{"a":null,"b":null}') == takes_more


@pytest.mark.parametrize("family", FAMILIES)
def test_a_forced_call_is_valid_in_every_format(run, family):
    start = "Hm</think>" if family == "always_thinks" else ""
    required = run(family, tools=TOOLS, tool_choice="required", parallel_tool_calls=True)
    called = [checked_calls(required.reply(seed, start)) for seed in range(12)]
    assert {name for names in called for name in names} == {"weather", "time"} and max(map(len, called)) > 1
    named = run(family, tools=TOOLS, tool_choice=NAMED)
    single = run(family, tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    for seed in range(2):
        choice = named.reply(seed, start)
        assert checked_calls(choice) == ["weather"] and choice["message"]["content"] is None
        assert len(checked_calls(single.reply(seed, start))) == 1


@pytest.mark.parametrize(
    ("family", "body", "calls"), [("qwen", {}, 9), ("plain", {}, 1), ("plain", {"parallel_tool_calls": True}, 4)]
)
def test_only_a_model_that_has_learnt_tools_may_make_any_number_of_forced_calls(run, family, body, calls):
    request = run(family, tools=TOOLS, tool_choice="required", **body)
    assert len(checked_calls(request.reply(0, hermes_call("time", {}) * 9 + "<|im_end|>"))) == calls


@pytest.mark.parametrize(
    ("family", "call"),
    [
        ("plain", "So: <tool_call>"),
        ("qwen", "<think>a</think>\n\nSo: <tool_call>"),
        ("llama", "{"),
        ("llama", "<|python_tag|>"),
        ("mistral_list", "[TOOL_CALLS]"),
        ("mistral_named", "So: [TOOL_CALLS]"),
    ],
)
def test_a_strict_tool_leaves_the_choice_to_the_model_but_not_the_arguments(run, family, call):
    request = run(family, tools=STRICT_TOOLS)
    assert request.reply(0, "No {call} < here<|im_end|>")["message"]["content"] == "No {call} < here"
    assert all(checked_calls(request.reply(seed, call)) for seed in range(5))


@pytest.mark.parametrize(
    ("family", "call"),
    [("qwen", hermes_call("weather", OSLO)), ("llama", json.dumps({"name": "weather", "parameters": OSLO}))],
)
def test_with_tools_and_a_format_the_model_gives_a_call_or_the_answer(run, family, call):
    class Person(BaseModel):
        name: str

    request = run(family, tools=TOOLS, **json_schema(Person.model_json_schema()))
    assert checked_calls(request.reply(0, call + "<|im_end|>")) == ["weather"]
    assert request.reply(0, '{"name": "Ann"}')["message"]["content"] == '{"name": "Ann"}'
    assert not request.accepts("Free text")


@pytest.mark.parametrize(
    ("family", "start"),
    [
        ("qwen", "<think>\nNot {JSON}\n</think>\n\n"),
        ("always_thinks", "Not {JSON}</think>"),
        ("mistral_named", "[THINK]Not {JSON}[/THINK]"),
    ],
)
def test_reasoning_is_free_and_the_answer_after_it_is_not(run, family, start):
    request = run(family, **json_schema(SCHEMA))
    message = request.reply(0, start)["message"]
    assert message["reasoning"] == "Not {JSON}" and Weather.model_validate_json(message["content"])
    assert not request.accepts(start.partition("}")[0])


def test_a_recursive_tool_schema_refers_to_its_own_root(run):
    tree = {"$id": "urn:tree", "properties": {"child": {"$ref": "#"}}}
    request = run(tools=[{"function": {"name": "weather", "parameters": tree}}], tool_choice=NAMED)
    assert request.accepts(hermes_call("weather", {"child": {"child": {}}}))
    assert not request.accepts(hermes_call("weather", {"child": 1}))


def test_only_a_tool_that_is_not_strict_may_have_keywords_that_cannot_be_enforced(run):
    function = {"name": "weather", "parameters": {"properties": {"a": {"type": "array", "uniqueItems": True}}}}
    assert run(tools=[{"function": function}], tool_choice=NAMED).accepts(hermes_call("weather", {"a": [1]}))
    with pytest.raises(GrammarError, match="uniqueItems"):
        run(tools=[{"function": {**function, "strict": True}}])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_resumption_at_any_token_changes_nothing(run, family):
    def without_ids(choice):
        return [call["function"] for call in choice["message"].pop("tool_calls")], choice

    request = run(family, tools=TOOLS, tool_choice=NAMED, min_tokens=30)
    start = "Hm</think>" if family == "always_thinks" else ""
    assert without_ids(request.reply(3, start, resumes=True)) == without_ids(request.reply(3, start))


def test_an_output_that_needs_more_work_than_one_token_may_take_can_be_resumed(run):
    assert run(guided_regex="([a-zA-Z,.]+ ?){1,3000}").accepts("The quick brown fox jumps over the lazy dog, " * 9)


def test_a_grammar_that_gets_ever_slower_is_ended(run, monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(time, "thread_time", lambda: next(ticks) * 0.1)
    request = run(guided_regex="[0-9]+")
    request.matcher(request.model.encode("1" * 5, add_special_tokens=False))
    with pytest.raises(GrammarError, match="25 ms a token"):
        request.matcher(request.model.encode("1" * 60, add_special_tokens=False))


def test_a_long_output_can_be_resumed(run):
    request = run(**json_schema({"type": "array", "items": {"type": "string", "maxLength": 20000}}))
    output = request.model.encode(json.dumps(["a" * 19000] + ["b"] * 4000)[:-1], add_special_tokens=False)
    allowed, may_end = request.matcher(output).next_tokens()
    assert allowed[request.model.encode("]", add_special_tokens=False)] and not may_end


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (json_schema({"type": "wizard"}), "wizard"),
        (json_schema({"$ref": "#/nowhere"}), "nowhere"),
        (json_schema({"type": "integer", "minimum": 2, "maximum": 1}), "Unsatisfiable"),
        ({"guided_regex": "(a"}, "unclosed group"),
        ({"guided_regex": "a(?=b)"}, "look-around"),
        ({"guided_regex": r"[^\s\S]"}, "no text can match it"),
        ({"guided_grammar": "start: missing"}, "missing"),
        ({"guided_grammar": "nonsense"}, "neither GBNF nor Lark"),
    ],
)
def test_a_bad_grammar_is_refused_with_its_cause(run, body, cause):
    with pytest.raises(GrammarError, match=cause):
        run(**body)
