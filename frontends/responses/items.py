"""Conversation items, checked and brought to one form. No I/O."""

from frontends.api.chunks import Json
from frontends.api.errors import ApiError

_ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
    "tool_search_call": "tsc",
    "tool_search_output": "tso",
    "additional_tools": "at",
}
# What hosted tools left in a conversation that began at OpenAI. The answers that they led to are items of their own.
_HOSTED_ITEMS = (
    "code_interpreter_call",
    "file_search_call",
    "image_generation_call",
    "mcp_call",
    "mcp_list_tools",
    "web_search_call",
)
_ROLES = ("user", "assistant", "system", "developer")
_TEXT_FIELDS = {"input_text": "text", "output_text": "text", "refusal": "refusal"}


def invalid(param: str, expected: str) -> ApiError:
    return ApiError(400, f"`{param}` must be {expected}.", code="invalid_value", param=param)


def unsupported(param: str, what: str) -> ApiError:
    return ApiError(400, f"`{param}`: {what} is not supported.", code="unsupported_parameter", param=param)


def too_large(limit: int) -> ApiError:
    return ApiError(413, f"The conversation is over the limit of {limit} bytes.", code="too_large")


def shown(value: object) -> str:
    return f"'{value[:60]}'" if isinstance(value, str) else "this value"


def text_at(holder: Json, field: str, where: str) -> str:
    value = holder.get(field)
    if not isinstance(value, str):
        raise invalid(f"{where}.{field}", "a string")
    return value


def objects_at(holder: Json, field: str, where: str) -> list[Json]:
    return _objects(holder.get(field), f"{where}.{field}", "a list of objects")


def present(source: Json, *names: str) -> Json:
    return {name: source[name] for name in names if source.get(name) is not None}


def item_id(kind: str, response_id: str, place: str) -> str:
    """The id names its response, so that an `item_reference` needs no index of items."""
    return f"{_ID_PREFIXES[kind]}_{response_id.removeprefix('resp_')}_{place}"


def response_of(item: str) -> str:
    return "resp_" + item.partition("_")[2].partition("_")[0]


def read_input(value: str | list[Json], response_id: str) -> list[Json]:
    """The items as `input_items` lists them. An `item_reference` is left for the caller to look up."""
    given = [{"role": "user", "content": value}] if isinstance(value, str) else value
    items = []
    for index, item in enumerate(given):
        if item.get("type") in _HOSTED_ITEMS or item.get("execution") == "server":
            continue
        checked = _read_item(item, f"input[{index}]")
        own_id = item.get("id")
        checked["id"] = own_id if isinstance(own_id, str) else item_id(checked["type"], response_id, f"i{index}")
        items.append(checked)
    return items


def _read_item(item: Json, where: str) -> Json:
    kind = item.get("type") or ("item_reference" if item.keys() - {"type"} == {"id"} else "message")
    checked: Json = {"type": kind, "status": "completed"}
    match kind:
        case "message":
            if item.get("role") not in _ROLES:
                raise invalid(f"{where}.role", "one of " + ", ".join(_ROLES))
            parts = _read_content(item.get("content"), f"{where}.content", item["role"] == "assistant")
            return checked | {"role": item["role"], "content": parts}
        case "agent_message":  # from another of Codex's agents
            parts = _read_content(item.get("content"), f"{where}.content", False)
            return checked | {"type": "message", "role": "user", "content": parts}
        case "function_call" | "custom_tool_call":
            fields = ["call_id", "name", "arguments" if kind == "function_call" else "input"]
            fields += present(item, "namespace")
            return checked | {field: text_at(item, field, where) for field in fields}
        case "tool_search_call":
            arguments = item.get("arguments") or {}
            return checked | {"call_id": text_at(item, "call_id", where), "execution": "client", "arguments": arguments}
        case "tool_search_output":
            tools = objects_at(item, "tools", where)
            return checked | {"call_id": text_at(item, "call_id", where), "execution": "client", "tools": tools}
        case "additional_tools":
            return {"type": kind, "role": "developer", "tools": objects_at(item, "tools", where)}
        case "function_call_output" | "custom_tool_call_output":
            output = item.get("output")
            output = output if isinstance(output, str) else _read_content(output, f"{where}.output", False)
            return checked | {"call_id": text_at(item, "call_id", where), "output": output}
        case "reasoning":
            parts = _objects(item.get("content") or [], f"{where}.content")
            content = [{"type": "reasoning_text", "text": text_at(part, "text", f"{where}.content")} for part in parts]
            return checked | {"summary": [], "content": content}
        case "item_reference":
            return {"type": kind, "id": text_at(item, "id", where)}
    raise unsupported(f"{where}.type", f"an item of type {shown(kind)}")


def _objects(value: object, where: str, expected: str = "a string or a list of content parts") -> list[Json]:
    if not isinstance(value, list) or not all(isinstance(part, dict) for part in value):
        raise invalid(where, expected)
    return value


def _read_content(content: object, where: str, from_assistant: bool) -> list[Json]:
    given = [{"type": "input_text", "text": content}] if isinstance(content, str) else _objects(content, where)
    parts: list[Json] = []
    for index, part in enumerate(given):
        at = f"{where}[{index}]"
        kind = text_at(part, "type", at)
        if kind in _TEXT_FIELDS:
            text = text_at(part, _TEXT_FIELDS[kind], at)
            shape = {"type": "output_text", "annotations": []} if from_assistant else {"type": "input_text"}
            parts.append({**shape, "text": text})
        elif kind != "input_image" or from_assistant:
            raise unsupported(f"{at}.type", f"content of type {shown(kind)}")
        elif part.get("file_id") is not None:
            raise unsupported(f"{at}.file_id", "an uploaded file (send `image_url`, which may be a data URL)")
        else:
            detail = part.get("detail") or "auto"
            parts.append({"type": kind, "image_url": text_at(part, "image_url", at), "detail": detail})
    return parts
