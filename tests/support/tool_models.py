"""Tiny models with the markup of the families that call tools, and an engine that says what its prompt tells it to.

The templates write calls as the published ones do, and refuse what those refuse.
"""

import json
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field
from tokenizers import Tokenizer

from fleet.generator.engines.sim import SimEngine
from tests.support.tiny_model import CHAT_TEMPLATE, EOS_TOKEN_ID, write_tiny_model

_NINE_CHARACTERS = "{{ raise_exception('an id has nine characters') if call.id | length != 9 }}"


def _template(calls, reply_start=""):
    return (
        "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}"
        "{% for message in messages %}<|im_start|>{{ message.role }}{{ '\\n' + message.content }}"
        "{% if message.tool_calls %}" + calls + "{% endif %}{{ message.tool_call_id }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}" + reply_start + "{% endif %}"
    )


_HERMES_CALLS = (
    "{% for call in message.tool_calls %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}"
)
_LLAMA_CALLS = (
    "{{ raise_exception('one call at a time') if message.tool_calls | length > 1 }}"
    "{% set call = message.tool_calls[0].function %}{{ {'name': call.name, 'parameters': call.arguments} | tojson }}"
)
_MISTRAL_LIST_CALLS = (
    "[TOOL_CALLS][{% for call in message.tool_calls %}" + _NINE_CHARACTERS
    + "{{ dict(call.function, id=call.id) | tojson }}{{ ', ' if not loop.last }}{% endfor %}]"
)  # fmt: skip
_MISTRAL_NAMED_CALLS = (
    "{% for call in message.tool_calls %}" + _NINE_CHARACTERS
    + "[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}{% endfor %}"
)  # fmt: skip
_THINKING_SWITCH = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
# For each family: its template, and its markers that are tokens, with whether they are special.
FAMILIES = {
    "plain": (CHAT_TEMPLATE, {}),
    "qwen": (
        _template(_HERMES_CALLS, _THINKING_SWITCH),
        dict.fromkeys(("<tool_call>", "</tool_call>", "<think>", "</think>"), False),
    ),
    "always_thinks": (_template(_HERMES_CALLS, "<think>\n{# until </think> #}"), {}),
    "llama": (_template(_LLAMA_CALLS), {"<|python_tag|>": True}),
    "mistral_list": (_template(_MISTRAL_LIST_CALLS), {"[TOOL_CALLS]": True}),
    "mistral_named": (
        _template(_MISTRAL_NAMED_CALLS),
        dict.fromkeys(("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]"), True),
    ),
}


def write_tool_model(directory, family, **options):
    template, added_tokens = FAMILIES[family]
    return write_tiny_model(directory, chat_template=template, added_tokens=added_tokens, **options)


class _Exact(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Day(_Exact):
    offset: int = Field(ge=0, le=9)


class Weather(_Exact):
    city: str = Field(max_length=8)
    unit: Literal["C", "F"]
    day: Day


class Time(_Exact):
    pass


ARGUMENTS = {"weather": Weather, "time": Time}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": Weather.model_json_schema()}},
    {"type": "function", "function": {"name": "time", "description": "Tells the time."}},
]
OSLO = {"city": "Oslo", "unit": "C", "day": {"offset": 1}}


def hermes_call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def script(reply):
    """The message that makes `Reciting` give this reply."""
    return f"<|endoftext|>{reply}<|endoftext|>"


class Reciting(SimEngine):
    """Says the prompt's last `script`, and then ends. Its KV is the tokens, so it also recites after a hand-off."""

    def __init__(self, config):
        super().__init__(config)
        tokenizer = Tokenizer.from_file(str(config.directory / "tokenizer.json"))
        self._header_length = len(tokenizer.encode("<|im_start|>assistant\n").ids)

    def prefill(self, sequence, tokens):
        super().prefill(sequence, tokens)
        return np.array([self._next(sequence)])

    def decode(self, sequences, tokens):
        super().decode(sequences, tokens)
        return np.array([self._next(sequence) for sequence in sequences])

    def _next(self, sequence):
        tokens = np.array(self._states[sequence].tokens)
        marks, headers = np.flatnonzero(tokens == 0), np.flatnonzero(tokens == 1)
        if len(marks) < 2:
            return EOS_TOKEN_ID
        reply = tokens[marks[-2] + 1 : marks[-1]]
        said = len(tokens) - headers[-1] - self._header_length
        return int(reply[said]) if 0 <= said < len(reply) else EOS_TOKEN_ID
