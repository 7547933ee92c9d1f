"""Templating, tokenizing and detokenizing give what transformers gives, on published tokenizers."""

import json
import random

import pytest

from fleet.generator.fetch import fetch_model
from frontends.generation.fields import Body
from frontends.generation.prompts import chat_prompt, engine_prompt, tokenized
from frontends.generation.text.detokenizer import Detokenizer
from frontends.generation.text.model import TextModel
from frontends.generation.tools import read_tools
from ipc.settings.generation import LocalModel
from tests.support.tool_models import TOOLS, write_tool_model

pytestmark = pytest.mark.real

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONVERSATION = [
    {"role": "user", "content": " Grüße, 世界 🙂\n\n<|im_end|> {{ x }}"},
    {"role": "assistant", "content": "It is "},
]
# Written to use what published templates use: namespaces, slices, tools as JSON, trimming and a switch.
TOOL_TEMPLATE = """
{%- set state = namespace(turns=0) %}
{{- bos_token }}
{%- for tool in tools or [] %}
    {{- tool | tojson(indent=1) }}
{% endfor %}
{%- for message in messages[0:] %}
    {%- set state.turns = state.turns + 1 %}
    {{- '[' ~ state.turns ~ message.role.upper() ~ ']' }}
    {%- generation %}{{ message.content | trim }}{% endgeneration %}
    {{- eos_token }}
{% endfor %}
{%- if add_generation_prompt %}
    [next]{% if enable_thinking is defined and not enable_thinking %}[quick]{% endif %}
{% endif %}
"""


def load(folder):
    from transformers import AutoTokenizer

    return TextModel(LocalModel(name="model", directory=str(folder))), AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("template", [None, TOOL_TEMPLATE], ids=["own", "tools"])
@pytest.mark.parametrize("flag", ["add_generation_prompt", "continue_final_message"])
def test_chat_prompts_have_the_same_tokens(tmp_path, template, flag):
    for file in fetch_model(CHAT_MODEL, weights=False).glob("*.json"):
        (tmp_path / file.name).symlink_to(file)
    if template:
        (tmp_path / "chat_template.jinja").write_text(template)
    model, reference = load(tmp_path)
    tools, switch = [{"type": "function", "function": {"name": "é<b>"}}], {"enable_thinking": False}
    body = {"messages": CONVERSATION, "tools": tools, "chat_template_kwargs": switch, flag: True}
    fields, options = Body(json.dumps(body).encode()), {"return_dict": False, flag: True, **switch}
    assert tokenized(engine_prompt(fields, model, 8192), model).tokens == reference.apply_chat_template(
        CONVERSATION, tools, **options
    )
    assert tokenized(chat_prompt(fields, model, 8192, None), model).tokens == reference.apply_chat_template(
        CONVERSATION, **options
    )


@pytest.mark.parametrize("family", ["qwen", "llama", "mistral_list", "mistral_named"])
def test_a_chat_with_tools_and_a_call_has_the_same_tokens(tmp_path, family):
    model, reference = load(write_tool_model(tmp_path, family))
    call = {"id": "abcdef123", "type": "function", "function": {"name": "weather", "arguments": {"city": "Köln"}}}
    messages = [
        {"role": "user", "content": "Is it cold?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "Yes"},
    ]
    fields = Body(json.dumps({"messages": messages, "tools": TOOLS}).encode())
    expected = reference.apply_chat_template(messages, TOOLS, add_generation_prompt=True, return_dict=False)
    assert tokenized(chat_prompt(fields, model, 8192, read_tools(fields)), model).tokens == expected


@pytest.mark.parametrize("name", [CHAT_MODEL, "google-t5/t5-small"], ids=["byte-level", "sentencepiece"])
def test_any_tokens_give_the_same_text(name):
    model, reference = load(fetch_model(name, weights=False))
    randomly, (letter,) = random.Random(0), model.encode("a", add_special_tokens=False)[-1:]
    for _ in range(300):
        # Half come from the start of the vocabulary, where the single bytes are.
        tokens = [letter, *(randomly.randrange(randomly.choice([300, len(reference)])) for _ in range(20)), letter]
        expected = reference.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        assert Detokenizer(model.pieces, starts_text=True).add_all(tokens) == expected
