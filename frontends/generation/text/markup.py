"""How models mark their reasoning and their tool calls."""

import re
from typing import Any, NamedTuple

from frontends.generation.text.template import ChatTemplate, TemplateError


class ReasoningMarkers(NamedTuple):
    opening: str
    closing: str


REASONING_MARKERS = (ReasoningMarkers("<think>", "</think>"), ReasoningMarkers("[THINK]", "[/THINK]"))
# These follow the name in `MISTRAL_NAMED`.
CALL_ID = "[CALL_ID]"
ARGUMENTS = "[ARGS]"


class ToolFormat(NamedTuple):
    """One way to write calls. Unless `name_first` is set, a call is a JSON object with a name and arguments."""

    sample: str  # a regular expression for how a template with this format writes `_PROBE`'s call
    opening: str
    # In Lark: what follows the opening up to the end of the first call, each further call, and what ends them all.
    first_call: str
    next_call: str
    ending: str = ""
    closing: str = ""
    arguments_key: str = "arguments"
    name_first: bool = False
    opening_is_optional: bool = False  # at the start of a reply
    one_call_a_message: bool = False  # The template refuses a message with more.
    short_ids: bool = False  # The template refuses an id that is not nine letters and digits.

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.opening, CALL_ID, ARGUMENTS) if self.name_first else (self.opening, self.closing)


HERMES = ToolFormat(
    sample=r'<tool_call>\s*\{\s*"name":\s*"probe_tool"',
    opening="<tool_call>",
    closing="</tool_call>",
    first_call="SPACE? call SPACE? closing",
    next_call="SPACE? opening SPACE? call SPACE? closing",
)
LLAMA = ToolFormat(
    sample=r'\{"name":\s*"probe_tool",\s*"parameters":\s*\{\s*"probe_key"',
    opening="<|python_tag|>",
    first_call="call",
    next_call='";" SPACE? call',
    arguments_key="parameters",
    opening_is_optional=True,
    one_call_a_message=True,
)
MISTRAL_LIST = ToolFormat(
    sample=r'\[TOOL_CALLS\]\s*\[\s*\{\s*"name":\s*"probe_tool"',
    opening="[TOOL_CALLS]",
    first_call='SPACE? "[" call',
    next_call='"," SPACE? call',
    ending='"]"',
    short_ids=True,
)
MISTRAL_NAMED = ToolFormat(
    sample=r"\[TOOL_CALLS\]probe_tool",
    opening="[TOOL_CALLS]",
    first_call="call",
    next_call="opening call",
    name_first=True,
    short_ids=True,
)

_PROBE_CALL = {"name": "probe_tool", "arguments": {"probe_key": "a"}}
_PROBE: list[dict[str, Any]] = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "", "tool_calls": [{"id": "a" * 9, "type": "function", "function": _PROBE_CALL}]},
    {"role": "tool", "content": "Done", "tool_call_id": "a" * 9},
]
_PROBE_SCHEMA = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key."}}}
_PROBE_TOOL = {"name": "probe_tool", "description": "PROBE_DESCRIPTION", "parameters": _PROBE_SCHEMA}


def tool_format_of(template: ChatTemplate) -> ToolFormat | None:
    """The format in which the template writes a call. None if it lists no tools, or has a format of another kind."""
    try:
        text = template.render(_PROBE, {"tools": [{"type": "function", "function": _PROBE_TOOL}]})
    except TemplateError:
        return None
    if "PROBE_DESCRIPTION" not in text:
        return None
    return next((each for each in (HERMES, MISTRAL_LIST, MISTRAL_NAMED, LLAMA) if re.search(each.sample, text)), None)
