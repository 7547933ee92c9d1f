"""Requests for generators, and what their models write."""

import json

import pytest

from frontends.api.errors import ApiError
from frontends.generation.text import markup
from frontends.generation.text.model import TextModel
from frontends.generation.text.parser import CallSyntax, ReasoningSyntax, ReplyParser, ReplyParts, ReplySyntax
from ipc.settings.generation import LocalModel
from tests.support.fuzzing import bad_json, damaged, fuzz, pieces
from tests.support.generator_wire import parse_request
from tests.support.tool_models import write_tool_model
from tests.unit.fuzz import samples

CALL = {"name": "weather", "arguments": {"city": 'O"slo}'}}
REPLIES = {
    markup.HERMES: b"Let me see. <tool_call>\n%b\n</tool_call>\n<tool_call>%b</tool_call> Done.",
    markup.LLAMA: b"<|python_tag|>%b; %b",
    markup.MISTRAL_LIST: b"[TOOL_CALLS] [%b, %b]",
    markup.MISTRAL_NAMED: b"[TOOL_CALLS]weather[CALL_ID]a[ARGS]%b[TOOL_CALLS]weather[ARGS]%b",
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return TextModel(LocalModel(name="m", directory=str(write_tool_model(tmp_path_factory.mktemp("model"), "qwen"))))


@pytest.mark.parametrize("sample", ["CHAT", "COMPLETION"])
@fuzz
def test_a_damaged_request_is_refused_with_a_reason_or_tokenized(model, sample, rng):
    try:
        request = parse_request(bad_json(rng, getattr(samples, sample)), model, chat=sample == "CHAT")
    except ApiError as error:
        assert json.loads(error.reply().body)["error"]["message"]
        assert error.status == 400
    else:
        assert all(prompt.tokens for prompt in request.prompts)


def parsed(syntax, texts):
    parts = ReplyParts(syntax)
    parser = ReplyParser(syntax, parts)
    for text in texts:
        parser.feed(text)
    parser.feed("", is_last=True)
    calls = [(call.name, "".join(call.arguments)) for call in parts.calls]
    return "".join(parts.reasoning), "".join(parts.content), calls, parts.last_call_is_whole


@fuzz
def test_a_damaged_reply_is_split_alike_however_it_is_cut(rng):
    form = rng.choice(list(REPLIES))
    said = b"<think>\nHm.\n</think>\n\n" + REPLIES[form] % (bad_json(rng, CALL)[:300], json.dumps(CALL).encode())
    text = (damaged(rng, said) if rng.random() < 0.7 else said).decode(errors="replace")
    reasoning = ReasoningSyntax(markup.REASONING_MARKERS[0], is_open=rng.random() < 0.2)
    calls = CallSyntax(form, frozenset({"weather"}), *(rng.random() < 0.2 for _ in range(3)))
    syntax = ReplySyntax(reasoning, calls)
    whole = parsed(syntax, [text])
    assert parsed(syntax, pieces(rng, text)) == whole
    assert parsed(syntax, text) == whole
    assert all(name for name, _ in whole[2])
