"""Rewrites a request as the chat that an HTTP engine would give to its template, so that token keys match its cache.

Engines differ in how they join text parts, lay out tools and read Messages. `ChatStyle` names the differences.
"""

import re
from functools import cache
from typing import Any

import msgspec
from msgspec import Struct
from xxhash import xxh3_64_hexdigest

from frontends.api.chunks import Json
from frontends.api.media import linked_tokens
from frontends.api.messages.request import to_chat
from frontends.api.turns import BILLING_BLOCK
from frontends.generation.text.template import ChatTemplate, TemplateError
from frontends.http import json_body
from ipc.engines import ChatStyle, MessagesStyle
from ipc.routing_key import BYTES_PER_TOKEN

# What the engines render by rules that depend on the model, or that are not followed here.
_UNPREDICTABLE = re.compile(
    rb'"type"\s*:\s*"(?:image|(?:image|video|audio)_url|input_(?:audio|image)|file|document|search_result'
    rb'|tool_(?:reference|addition|removal))"|"(?:clear_at|defer_loading|signature|chat_template|extra_key)"\s*:'
)
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_object_decoder = msgspec.json.Decoder(Json)


class _Turn(Struct):
    role: str
    content: str | list[Json]


def is_predictable(body: bytes) -> bool:
    """Whether `engine_chat` can be expected to give the engine's own prompt."""
    return not _UNPREDICTABLE.search(body)


def engine_chat(body: bytes, style: ChatStyle, template: ChatTemplate, *, is_messages: bool) -> Json:
    """Raises `ApiError`, `ValueError` or `RecursionError` for a body that cannot be read."""
    if not is_messages:
        chat = json_body.decode(_object_decoder, body)
    elif style.messages is None:
        chat = to_chat(body)
    else:
        chat = _from_messages(json_body.decode(_object_decoder, body), style.messages, template)
    separator = _own_separator(template)
    chat["messages"] = _objects(chat.get("messages"))
    for message in chat["messages"]:
        if isinstance(message.get("content"), list):
            by_engine = separator is None or message.get("role") == "tool"
            texts = map(_text_of, _objects(message["content"]))
            message["content"] = (style.part_separator if by_engine else separator or "").join(texts)
    chat["tools"] = _tools(chat, style)
    chat["chat_template_kwargs"] = _template_variables(chat)
    return chat


def _objects(value: Any) -> list[Json]:
    return msgspec.convert(value, list[Json])


def _text_of(part: Json) -> str:
    """Media becomes a digest, and as many short words as it costs tokens."""
    if part.get("type") in _TEXT_PARTS:
        return str(part.get("text") or part.get("refusal") or "")
    media = msgspec.json.encode({name: value for name, value in part.items() if name != "cache_control"})
    return xxh3_64_hexdigest(media) + " a" * (len(media) // BYTES_PER_TOKEN + linked_tokens(media))


def _tools(chat: Json, style: ChatStyle) -> list[Json]:
    functions = _objects([tool.get("function") for tool in _objects(chat.get("tools") or [])])
    choice = chat.get("tool_choice")
    if style.shows_only_chosen_tools and choice == "none":
        return []
    if style.shows_only_chosen_tools and isinstance(choice, dict):
        name = msgspec.convert(choice.get("function"), Json).get("name")
        functions = [function for function in functions if function.get("name") == name]
    return [{"type": "function", "function": _function(function, style)} for function in functions]


def _function(given: Json, style: ChatStyle) -> Json:
    fields = {name: given.get(name) for name in ("name", "description", "parameters")}
    if given.get("strict") is not None:
        fields["strict"] = given["strict"]
    if style.keeps_tool_field_order:
        return {name: value for name, value in given.items() if name in fields} | fields
    return fields


def _template_variables(chat: Json) -> Json:
    variables = {name: chat[name] for name in ("documents", "reasoning_effort") if chat.get(name) is not None}
    if "reasoning_effort" in variables:
        variables["enable_thinking"] = variables["reasoning_effort"] != "none"
    return variables | msgspec.convert(chat.get("chat_template_kwargs") or {}, Json)


def _from_messages(request: Json, style: MessagesStyle, template: ChatTemplate) -> Json:
    """Translates each turn by itself, because engines merge no turns, and place system text in their own ways."""
    turns = msgspec.convert(request.get("messages"), list[_Turn])
    system = _system_texts(msgspec.convert(request.get("system") or "", str | list[Json]), style)
    messages: list[Json] = []
    for turn in turns:
        if turn.role != "system":
            messages += _translated({"messages": [_with_joined_results(turn, style)]})["messages"]
        elif not (texts := _system_texts(turn.content, style)):
            continue
        elif _takes_late_system(template):
            messages.append({"role": "system", "content": style.late_system_separator.join(texts)})
        elif style.late_system_tags is None or not messages:
            system += texts
        else:
            _add_tagged(messages, style.system_separator.join(map(str.strip, texts)).join(style.late_system_tags))
    if system:
        messages.insert(0, {"role": "system", "content": style.system_separator.join(system)})
    settings = _translated(request | {"system": None, "messages": [{"role": "user", "content": "-"}]})
    for tool in settings.get("tools") or ():
        tool["function"].setdefault("strict", style.default_strict)
    return settings | {"messages": messages}


def _translated(request: Json) -> Json:
    return to_chat(msgspec.json.encode(request))


def _system_texts(content: str | list[Json], style: MessagesStyle) -> list[str]:
    texts = [content] if isinstance(content, str) else [str(block.get("text") or "") for block in content]
    return [text for text in texts if text and not (style.drops_billing_block and text.startswith(BILLING_BLOCK))]


def _with_joined_results(turn: _Turn, style: MessagesStyle) -> _Turn:
    for block in turn.content if isinstance(turn.content, list) else ():
        if block.get("type") == "tool_result" and isinstance(block.get("content"), list):
            parts = _objects(block["content"])
            if all(part.get("type") == "text" for part in parts):
                block["content"] = style.result_separator.join(map(_text_of, parts))
    return turn


def _add_tagged(messages: list[Json], text: str) -> None:
    last = messages[-1]
    if last["role"] == "assistant":
        messages.append({"role": "user", "content": text})
    elif isinstance(last["content"], list):
        last["content"].append({"type": "text", "text": text})
    else:
        last["content"] = f"{last['content']}\n\n{text}" if last["content"] else text


@cache
def _own_separator(template: ChatTemplate) -> str | None:
    """What the template puts between text parts. None if it takes only strings, so that the engine joins the parts."""
    parts = [{"type": "text", "text": "FIRST_PART"}, {"type": "text", "text": "SECOND_PART"}]
    between = re.search(r"FIRST_PART(\s*)SECOND_PART", _rendered(template, [{"role": "user", "content": parts}]))
    return between[1] if between else None


@cache
def _takes_late_system(template: ChatTemplate) -> bool:
    turns = (("system", "a"), ("user", "b"), ("system", "LATE_SYSTEM"), ("user", "c"))
    return "LATE_SYSTEM" in _rendered(template, [{"role": role, "content": text} for role, text in turns])


def _rendered(template: ChatTemplate, messages: list[Json]) -> str:
    try:
        return template.render(messages, {})
    except TemplateError:
        return ""
