"""The API's kinds of tool as chat functions, and their calls in both directions. No I/O.

Chat has only a flat list of functions. A namespace becomes a prefix of its tools' names, a custom tool a function
with one string argument, and a tool search that the client runs a function of that name.
"""

from typing import Any, NamedTuple

import msgspec
from xxhash import xxh3_64_hexdigest

from frontends.api.chunks import Json
from frontends.http import json_body
from frontends.responses.items import invalid, objects_at, present, shown, text_at, unsupported

# Tools that OpenAI's own service runs. Some types come with a date or "_preview" after these names.
_HOSTED = (
    "code_interpreter",
    "file_search",
    "image_generation",
    "mcp",
    "programmatic_tool_calling",
    "tool_search",
    "web_search",
)
_SEARCH = "tool_search"
_MAX_NAME_CHARS = 64  # Chat's limit, which some templates enforce.
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input, as plain text."}},
    "required": ["input"],
    "additionalProperties": False,
}
_object_decoder = msgspec.json.Decoder(Json)


class Tool(NamedTuple):
    call_type: str  # the type of the item that calls the tool
    name: str
    namespace: str | None = None

    def call_fields(self, arguments: str) -> Json:
        """The fields of the item for a chat call with these arguments."""
        if self.call_type == "tool_search_call":
            return {"execution": "client", "arguments": parse_arguments(arguments) or {}}
        names = {"name": self.name, "namespace": self.namespace} if self.namespace else {"name": self.name}
        if self.call_type == "function_call":
            return names | {"arguments": arguments}
        # A model may misname the one argument, or write the bare input.
        given = parse_arguments(arguments) or {}
        text = next(iter(given.values())) if len(given) == 1 else given.get("input")
        return names | {"input": text if isinstance(text, str) else arguments}


class Toolbox:
    """The tools of one request, by their chat names."""

    def __init__(self, tools: list[Json], items: list[Json]) -> None:
        """Some `items` bring further tools: those that a search found, and `additional_tools`."""
        self.tools: dict[str, Tool] = {}
        self._functions: dict[str, Json] = {}
        self._add_all(tools, "tools")
        for item in items:
            self._add_all(item.get("tools", []), f"input.{item['type']}.tools")

    def chat_options(self, choice: str | Json | None, parallel: bool | None) -> Json:
        names = list(self._functions)
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            allowed = objects_at(choice, "tools", "tool_choice")
            names = list(dict.fromkeys(self._chosen(tool) for tool in allowed if not _is_hosted(tool)))
            if choice.get("mode") not in ("auto", "required"):
                raise invalid("tool_choice.mode", "auto or required")
            choice = choice["mode"]
        elif isinstance(choice, dict):
            choice = {"type": "function", "function": {"name": self._chosen(choice)}}
        if not names:
            if choice == "required":
                raise invalid("tools", "given a tool that is not hosted when `tool_choice` is required")
            return {}
        tools = [{"type": "function", "function": self._functions[name]} for name in names]
        options = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": parallel}
        return present(options, *options)

    def _add_all(self, tools: list[Json], where: str) -> None:
        for index, tool in enumerate(tools):
            at = f"{where}[{index}]"
            if tool.get("type") == "namespace":
                self._add_namespace(tool, at)
            elif not _is_hosted(tool):
                self._add(tool, None, at)

    def _add_namespace(self, group: Json, where: str) -> None:
        namespace = text_at(group, "name", where)
        for index, tool in enumerate(objects_at(group, "tools", where)):
            function = self._add(tool, namespace, f"{where}.tools[{index}]")
            # The description can be a server's whole manual, so only the first tool carries it.
            if index == 0 and group.get("description"):
                _describe(function, f"About the {namespace} tools: {group['description']}")

    def _add(self, given: Json, namespace: str | None, where: str) -> Json:
        match given.get("type"):
            case "function":
                tool = Tool("function_call", text_at(given, "name", where), namespace)
                function = present(given, "description", "parameters", "strict")
            case "custom":
                tool = Tool("custom_tool_call", text_at(given, "name", where), namespace)
                function = present(given, "description") | {"parameters": _CUSTOM_PARAMETERS}
                _describe(function, _input_format(given.get("format")))
            case "tool_search":
                tool = Tool("tool_search_call", _SEARCH)
                function = present(given, "description", "parameters")
            case kind:
                raise unsupported(f"{where}.type", f"a tool of type {shown(kind)}")
        name = chat_name(tool.name, tool.namespace)
        if self.tools.setdefault(name, tool) != tool:
            raise invalid(f"{where}.name", f"unique, but another tool also becomes the function {shown(name)}")
        self._functions[name] = {"name": name, **function}
        return self._functions[name]

    def _chosen(self, choice: Json) -> str:
        if _is_hosted(choice) or choice.get("type") not in ("function", "custom"):
            raise unsupported("tool_choice", f"demanding a tool of type {shown(choice.get('type'))}")
        namespace = text_at(choice, "namespace", "tool_choice") if choice.get("namespace") else None
        tool = find_tool(self.tools, chat_name(text_at(choice, "name", "tool_choice"), namespace))
        name = chat_name(tool.name, tool.namespace)
        if name not in self.tools:
            raise invalid("tool_choice.name", "the name of a tool in `tools`")
        return name


def find_tool(tools: dict[str, Tool], called: str) -> Tool:
    """The tool that a model means. Instructions often name a tool without its namespace, so that counts too."""
    if tool := tools.get(called):
        return tool
    meant = [tool for tool in tools.values() if called in (tool.name, f"{tool.namespace}.{tool.name}")]
    return meant[0] if len(meant) == 1 else Tool("function_call", called)


def chat_name(name: str, namespace: str | None) -> str:
    """Depends on nothing else in the request, so an earlier call keeps its name, and the prompt its cached prefix."""
    if not namespace:
        return name
    joined = f"{namespace.removesuffix('__')}__{name}"
    if len(joined) <= _MAX_NAME_CHARS:
        return joined
    digest = xxh3_64_hexdigest(joined.encode())[:8]
    return f"{digest}_{joined[len(digest) + 1 - _MAX_NAME_CHARS :]}"


def chat_call(item: Json) -> Json:
    """A call item as an entry of `tool_calls`."""
    if item["type"] == "custom_tool_call":
        arguments = _encode({"input": item["input"]})
    elif item["type"] == "tool_search_call":
        arguments = _encode(item["arguments"])
    elif parse_arguments(item["arguments"]) is not None:
        arguments = item["arguments"]
    else:
        # Engines parse earlier calls, so one malformed call would fail every later turn of its conversation.
        arguments = _encode({"malformed_arguments": item["arguments"]} if item["arguments"] else {})
    function = {"name": chat_name(item.get("name", _SEARCH), item.get("namespace")), "arguments": arguments}
    return {"id": item["call_id"], "type": "function", "function": function}


def search_result(item: Json) -> str:
    """What the model reads of a `tool_search_output`. The definitions themselves join the request's tools."""
    names = ", ".join(Toolbox([], [item]).tools)
    return f"These tools can now be called: {names}" if names else "No tool was found."


def parse_arguments(arguments: str) -> Json | None:
    """None unless the text is a whole JSON object."""
    try:
        parsed = json_body.decode(_object_decoder, arguments.encode())
        json_body.check_depth(parsed)
    except (ValueError, RecursionError):
        return None
    return parsed


def is_truncated(arguments: str) -> bool:
    """Whether the text is the start of a JSON object, with its end missing."""
    try:
        _object_decoder.decode(arguments.encode())
    except (ValueError, RecursionError) as error:
        return arguments.lstrip().startswith("{") and "truncated" in str(error)
    return False


def _is_hosted(tool: Json) -> bool:
    return str(tool.get("type")).startswith(_HOSTED) and tool.get("execution") != "client"


def _describe(function: Json, more: str) -> None:
    function["description"] = f"{function.get('description', '')}\n\n{more}".strip()


def _input_format(given: Any) -> str:
    text = "Pass the tool's raw text as the string `input`."
    if isinstance(given, dict) and given.get("type") == "grammar":
        return f"{text} That text must match this {given.get('syntax')} grammar:\n{given.get('definition')}"
    return text


def _encode(value: object) -> str:
    return msgspec.json.encode(value).decode()
