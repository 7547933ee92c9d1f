"""A chat's tools, and its earlier calls in the form that the model's template takes."""

import json
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct
from xxhash import xxh3_64_hexdigest

from frontends.api.chunks import Json
from frontends.api.errors import unreadable_body
from frontends.generation.fields import Body, Field, invalid
from frontends.generation.text.markup import HERMES, ToolFormat
from frontends.generation.text.parser import SHORT_ID_CHARS

_INSTRUCTIONS = """\
You can call these tools:
{tools}

To call a tool, write its name and its arguments like this:
<tool_call>
{{"name": "the tool's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>"""


class Function(Struct):
    name: Annotated[str, Meta(pattern=r"^[\w.:/-]{1,128}\Z")]
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Tool(Struct):
    function: Function
    type: Literal["function"] = "function"


class _Name(Struct):
    name: str


class _NamedChoice(Struct, tag="function"):
    function: _Name


class _Allowed(Struct):
    mode: Literal["auto", "required"]
    tools: list[_NamedChoice]


class _AllowedChoice(Struct, tag="allowed_tools"):
    allowed_tools: _Allowed


TOOLS = Field[list[Json]]("tools", list[Json], [])
_TOOL_CHOICE = Field[str | _NamedChoice | _AllowedChoice](
    "tool_choice", Literal["none", "auto", "required"] | _NamedChoice | _AllowedChoice, "auto"
)
_PARALLEL_CALLS = Field[bool | None]("parallel_tool_calls", bool, None)


class ToolUse(NamedTuple):
    """The tools that a reply may call."""

    definitions: list[Json]  # as the client gave them, for the template
    functions: list[Function]  # those that `tool_choice` leaves
    is_forced: bool
    parallel: bool | None  # None: the client has not said


def read_tools(body: Body) -> ToolUse | None:
    """None if the reply may call no tool."""
    choice = body[_TOOL_CHOICE]
    if choice == "none":
        return None
    definitions = body[TOOLS]
    try:
        functions = [tool.function for tool in msgspec.convert(definitions, list[_Tool])]
    except msgspec.ValidationError as error:
        raise invalid("tools", f"Invalid `tools`: {str(error).replace('`$', '`tools')[:300]}") from None
    parallel = body[_PARALLEL_CALLS]
    if isinstance(choice, _NamedChoice):
        return ToolUse(definitions, _chosen(functions, [choice]), is_forced=True, parallel=False)
    if isinstance(choice, _AllowedChoice):
        functions = _chosen(functions, choice.allowed_tools.tools)
        choice = choice.allowed_tools.mode
        # Show only these, because nothing else keeps an unconstrained model from calling the others.
        names = {function.name for function in functions}
        definitions = [tool for tool in definitions if tool["function"]["name"] in names]
    if choice == "required" and not functions:
        raise invalid("tool_choice", "`tool_choice` demands a call, and there is no tool to call.")
    return ToolUse(definitions, functions, choice == "required", parallel) if functions else None


def _chosen(functions: list[Function], choices: list[_NamedChoice]) -> list[Function]:
    by_name = {function.name: function for function in functions}
    names = dict.fromkeys(choice.function.name for choice in choices)
    for name in names:
        if name not in by_name:
            raise invalid("tool_choice", f"`tool_choice` names {name[:100]!r}, which is not in `tools`.")
    return [by_name[name] for name in names]


def for_template(messages: list[Json], form: ToolFormat) -> list[Json]:
    """Fits earlier calls and their results to a template that has tools."""
    if form.short_ids:
        for message in messages:
            for call in message.get("tool_calls", ()):
                call["id"] = _short_id(call["id"])
            if message["role"] == "tool":
                message["tool_call_id"] = _short_id(message.get("tool_call_id", ""))
    return _one_call_a_message(messages) if form.one_call_a_message else messages


def _short_id(text: str) -> str:
    if len(text) == SHORT_ID_CHARS and text.isalnum():
        return text
    return xxh3_64_hexdigest(text.encode())[:SHORT_ID_CHARS]


def _one_call_a_message(messages: list[Json]) -> list[Json]:
    """Makes a turn of each call, and puts it before its result."""
    result: list[Json] = []
    waiting: dict[object, list[Json]] = {}  # the turns of the calls that have no result yet, by their ids
    for message in messages:
        if message["role"] == "tool":
            result += waiting.pop(message.get("tool_call_id"), ())
        else:
            result += (turn for turns in waiting.values() for turn in turns)
            waiting.clear()
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            result.append(message)
            continue
        for call in calls:
            waiting.setdefault(call["id"], []).append({**message, "tool_calls": [call]})
            message = {"role": message["role"], "content": ""}
    return result + [turn for turns in waiting.values() for turn in turns]


def as_plain_text(messages: list[Json], tools: ToolUse | None) -> list[Json]:
    """Writes the tools, earlier calls and their results into the messages, for a template that has no place for them.

    The instructions join the first message, because some templates refuse a system message.
    """
    result: list[Json] = []
    follows_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        if is_result:
            message = {"role": "user", "content": f"The tool returned: {message['content']}"}
        elif calls := message.pop("tool_calls", None):
            message["content"] = "\n".join(filter(None, [message["content"], *map(_call_text, calls)]))
        if follows_result and message["role"] == "user":  # Some templates refuse two user messages in a row.
            result[-1]["content"] += "\n" + message["content"]
        else:
            result.append(message)
        follows_result = is_result
    if tools:
        listing = "\n".join(_json(_described(function)) for function in tools.functions)
        result[0]["content"] = f"{_INSTRUCTIONS.format(tools=listing)}\n\n{result[0]['content']}"
    return result


def _described(function: Function) -> Json:
    fields = {"name": function.name, "description": function.description, "parameters": function.parameters}
    return {name: value for name, value in fields.items() if value}


def _call_text(call: Json) -> str:
    return f"{HERMES.opening}\n{_json(call['function'])}\n{HERMES.closing}"


def _json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except RecursionError as error:
        raise unreadable_body(error, b"") from None
