"""Turns a Messages request into a chat completion request. No I/O."""

import json
from itertools import groupby
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from frontends.api.chunks import Json
from frontends.api.errors import ApiError, unreadable_body
from frontends.api.turns import BILLING_BLOCK
from frontends.http import json_body

_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_EFFORTS = {"low": "low", "medium": "medium"}  # Chat's highest common effort, "high", stands for all the others.
# A chat template has no place for these blocks, and the conversation makes sense without them.
_LEFT_OUT = ("redacted_thinking", "server_tool_use", "web_search_tool_result", "web_fetch_tool_result")


class _Source(Struct):
    type: str = "base64"
    media_type: str = ""
    data: str = ""
    url: str = ""


class _Block(Struct):
    type: str
    text: str = ""
    thinking: str = ""
    source: _Source | str | None = None
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    tool_name: str = ""
    content: Any = None  # Its shape depends on the type.


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]


class _Tool(Struct):
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None  # Anthropic's own tools have none.
    strict: bool | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: str


class _Format(Struct):
    schema: Json


class _OutputConfig(Struct):
    effort: str | None = None
    format: _Format | None = None


class _Request(Struct):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    system: str | list[_Block] | None = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None
    stop_sequences: list[str] | None = None
    # Chat has the rest under the same names.
    model: str | None = None
    max_tokens: int | None = None
    stream: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    cache_salt: str | None = None
    priority: int | None = None
    chat_template_kwargs: Json | None = None


_SAME_FIELDS = _Request.__struct_fields__[_Request.__struct_fields__.index("model") :]
_decoder = msgspec.json.Decoder(_Request)


def to_chat(body: bytes) -> Json:
    """Raises `ApiError`."""
    try:
        return _chat_request(json_body.decode(_decoder, body))
    except (ValueError, RecursionError) as error:
        raise unreadable_body(error, body) from None


def _chat_request(request: _Request) -> Json:
    chat: Json = {name: getattr(request, name) for name in _SAME_FIELDS}
    chat["messages"] = messages = _messages(request)
    chat["stop"] = request.stop_sequences or None
    chat |= _tool_fields(request)
    if messages and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
        chat["continue_final_message"] = True
        chat["add_generation_prompt"] = False
    if request.thinking:
        thinks = request.thinking.type != "disabled"
        # Templates know the switch by either name.
        switches = {"enable_thinking": thinks, "thinking": thinks}
        chat["chat_template_kwargs"] = switches | (request.chat_template_kwargs or {})
    config = request.output_config or _OutputConfig()
    if config.effort:
        chat["reasoning_effort"] = _EFFORTS.get(config.effort, "high")
    if output := config.format or request.output_format:
        chat["response_format"] = {"type": "json_schema", "json_schema": {"name": "output", "schema": output.schema}}
    return _without_nulls(chat)


def _tool_fields(request: _Request) -> Json:
    """Leaves out Anthropic's own tools, such as web search, which no engine can run."""
    tools = [tool for tool in request.tools or () if tool.input_schema is not None]
    choice = request.tool_choice or _ToolChoice("auto")
    if choice.type == "tool" and all(tool.name != choice.name for tool in tools):
        message = f"`tool_choice` demands {choice.name[:100]!r}, which is not a tool with an `input_schema`."
        raise ApiError(400, message, param="tool_choice")
    if choice.type == "any" and not tools:
        raise ApiError(400, "`tool_choice` demands a tool, and no tool has an `input_schema`.", param="tool_choice")
    if not tools:
        return {}
    return {
        "tools": [_function(tool) for tool in tools],
        "tool_choice": _TOOL_CHOICES.get(choice.type) or {"type": "function", "function": {"name": choice.name}},
        "parallel_tool_calls": False if choice.disable_parallel_tool_use else None,
    }


def _function(tool: _Tool) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    return {"type": "function", "function": _without_nulls(function | {"strict": tool.strict})}


def _messages(request: _Request) -> list[Json]:
    messages: list[Json] = []
    if system := _system_text(request.system or ""):
        messages.append({"role": "system", "content": system})
    for role, run in groupby(request.messages, lambda message: message.role):
        turns = [_blocks(message.content) for message in run]
        if role == "assistant":  # Consecutive messages are one turn, whose calls must stand before their results.
            messages.append(_assistant_message([block for blocks in turns for block in blocks]))
            continue
        for blocks in turns:
            if role == "user":
                _add_user_turn(messages, blocks)
            elif text := _system_text(blocks):
                # Many templates refuse a system message anywhere but first.
                _add_user_turn(messages, _blocks(text))
    for each in messages:
        parts = each["content"]
        if isinstance(parts, list) and len(parts) == 1 and parts[0]["type"] == "text":
            each["content"] = parts[0]["text"]
    return messages


def _system_text(content: str | list[_Block]) -> str:
    if isinstance(content, str):
        return content
    return "".join(block.text for block in content if not block.text.startswith(BILLING_BLOCK))


def _assistant_message(blocks: list[_Block]) -> Json:
    rest = [block for block in blocks if block.type not in ("thinking", "tool_use")]
    message: Json = {"role": "assistant", "content": _parts(rest) or ""}
    if reasoning := "".join(block.thinking for block in blocks):
        message["reasoning_content"] = reasoning
    if calls := [_tool_call(block) for block in blocks if block.type == "tool_use"]:
        message["tool_calls"] = calls
    return message


def _tool_call(block: _Block) -> Json:
    arguments = json.dumps(block.input or {}, ensure_ascii=False)
    return {"id": block.id, "type": "function", "function": {"name": block.name, "arguments": arguments}}


def _add_user_turn(messages: list[Json], blocks: list[_Block]) -> None:
    """Tool results come first, as chat demands. Their images follow as the user's, since a tool message holds text."""
    parts: list[Json] = []
    for block in blocks:
        if block.type != "tool_result":
            parts += _parts([block])
            continue
        result = _parts(_blocks(_result_content(block)))
        text = "\n".join(part["text"] for part in result if part["type"] == "text")
        messages.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": text})
        parts += [part for part in result if part["type"] != "text"]
    if messages and messages[-1]["role"] == "user":  # Some templates refuse two user messages in a row.
        messages[-1]["content"] += parts
    elif parts:
        messages.append({"role": "user", "content": parts})


def _result_content(block: _Block) -> str | list[_Block]:
    if not block.content or isinstance(block.content, str):
        return block.content or ""
    try:
        return msgspec.convert(block.content, list[_Block])
    except msgspec.ValidationError as error:
        raise _unsupported(f"a {block.type} whose content cannot be read ({error})") from None


def _blocks(content: str | list[_Block]) -> list[_Block]:
    return [_Block("text", content)] if isinstance(content, str) else content


def _parts(blocks: list[_Block]) -> list[Json]:
    return [part for block in blocks for part in _parts_of(block)]


def _parts_of(block: _Block) -> list[Json]:
    match block.type, block.source:
        case "text", _:
            return [{"type": "text", "text": block.text}] if block.text else []
        case "image", _Source(type="base64", media_type=media_type, data=data):
            return [{"type": "image_url", "image_url": {"url": f"data:{media_type};base64,{data}"}}]
        case "image", _Source(type="url", url=url):
            return [{"type": "image_url", "image_url": {"url": url}}]
        case "document", _Source(type="text", data=text):
            return [{"type": "text", "text": text}]
        case "search_result", _:
            return _parts(_blocks(_result_content(block)))
        case "tool_reference", _:
            return [{"type": "text", "text": block.tool_name}]
        case kind, _ if kind in _LEFT_OUT:
            return []
        case kind, _Source(type=source_type):
            raise _unsupported(f"a block of type {kind[:40]!r} with a source of type {source_type[:40]!r}")
        case kind, _:
            raise _unsupported(f"a block of type {kind[:40]!r}")


def _unsupported(what: str) -> ApiError:
    message = f"`messages` has {what}, which this model's engine cannot take there."
    return ApiError(400, message, code="unsupported_value", param="messages")


def _without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
