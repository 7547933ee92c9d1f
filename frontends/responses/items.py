"""Conversation items: checked and brought to one form, then turned into chat messages. No I/O."""

from collections import defaultdict
from collections.abc import Iterable

from frontends.api.chunks import Json
from frontends.api.errors import ApiError

_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "function_call_output": "fco"}
_ROLES = ("user", "assistant", "system", "developer")
_TEXT_FIELDS = {"input_text": "text", "output_text": "text", "refusal": "refusal"}
_SEPARATORS = {"content": "\n\n", "reasoning_content": ""}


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
        case "function_call":
            return checked | {field: text_at(item, field, where) for field in ("call_id", "name", "arguments")}
        case "function_call_output":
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


def _objects(value: object, where: str) -> list[Json]:
    if not isinstance(value, list) or not all(isinstance(part, dict) for part in value):
        raise invalid(where, "a string or a list of content parts")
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


def chat_messages(instructions: str | None, items: Iterable[Json]) -> list[Json]:
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    calls: set[str] = set()
    reasoning: list[str] = []
    # Text for a field of an earlier message. Adding it piece by piece would copy that field each time.
    additions: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
    for item in items:
        last = messages[-1] if messages else {}
        match item["type"]:
            case "reasoning":
                reasoning += (part["text"] for part in item["content"] if part["text"])
            case "function_call":
                if last.get("role") != "assistant":
                    messages.append(last := {"role": "assistant", "content": None})
                function = {"name": item["name"], "arguments": item["arguments"]}
                call = {"id": item["call_id"], "type": "function", "function": function}
                last.setdefault("tool_calls", []).append(call)
                calls.add(item["call_id"])
                # Reasoning models need the thoughts behind a call again; their templates drop all others.
                if reasoning:
                    additions[len(messages) - 1, "reasoning_content"] += reasoning
                    reasoning = []
            case "function_call_output":
                if item["call_id"] not in calls:
                    message = f"No function call with the call_id {shown(item['call_id'])} comes before its output."
                    raise ApiError(400, message, code="invalid_value", param="input")
                messages.append(
                    {"role": "tool", "tool_call_id": item["call_id"], "content": _chat_content(item["output"])}
                )
            case _:
                role = "system" if item["role"] == "developer" else item["role"]
                content = _chat_content(item["content"])
                if role != "assistant":
                    reasoning = []
                if isinstance(content, str) and _takes_more(last, role):
                    additions[len(messages) - 1, "content"].append(content)
                else:
                    messages.append({"role": role, "content": content})
    for (index, field), texts in additions.items():
        messages[index][field] = _SEPARATORS[field].join(filter(None, [messages[index].get(field), *texts]))
    return messages


def _takes_more(last: Json, role: str) -> bool:
    """Many chat templates take only one system message, and nothing between a call and its result."""
    if last.get("role") != role or isinstance(last["content"], list):
        return False
    return role == "system" or "tool_calls" in last


def _chat_content(content: str | list[Json]) -> str | list[Json]:
    if isinstance(content, str):
        return content
    parts = [_chat_part(part) for part in content]
    # Every engine takes a string; not all take parts.
    return "\n".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts


def _chat_part(part: Json) -> Json:
    if part["type"] == "input_image":
        return {"type": "image_url", "image_url": {"url": part["image_url"], "detail": part["detail"]}}
    return {"type": "text", "text": part[_TEXT_FIELDS[part["type"]]]}
