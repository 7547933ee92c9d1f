"""Puts a chat's reasoning and text so far back into its prompt, so that an engine goes on from there.

The markers around reasoning differ by model, so the engine's own chat template is asked to write them. A template
that drops the reasoning, or that does not put it after the prompt, is found out here.
"""

from typing import NamedTuple

from frontends.api.chunks import Json
from frontends.http.json_body import Fields, value_of
from frontends.proxy.continuation import CONTINUE, Prefill
from frontends.proxy.engine_tokens import EngineTokenizer
from frontends.proxy.splice import REASONING_FIELDS
from ipc.engines import ReasoningPrefill

_TEMPLATE_FIELDS = (
    *("tools", "tool_choice", "documents", "response_format"),
    *("chat_template", "chat_template_kwargs", "reasoning_effort"),
)
# Marks the place of the cut in the rendered message, and keeps a template from trimming the space before it.
_CUT = "FLEETCUTHERE"


class _Chat(NamedTuple):
    options: Json
    messages: list[Json]
    reasoning: str
    text: str


async def prefill_reasoning(
    engine: EngineTokenizer, way: ReasoningPrefill, fields: Fields, reasoning: str, text: str
) -> Prefill | None:
    """None if the engine would not read the output so far as the start of its reply."""
    messages = value_of(fields, "messages")
    if not (isinstance(messages, list) and messages and all(map(_is_text_message, messages))):
        return None
    if messages[-1].get("role") == "assistant":
        return None
    options = {name: value for name in _TEMPLATE_FIELDS if (value := value_of(fields, name)) is not None}
    chat = _Chat(options, messages, reasoning, text)
    return await (_as_message(engine, chat) if way == "message" else _with_markers(engine, chat, way))


async def _as_message(engine: EngineTokenizer, chat: _Chat) -> Prefill | None:
    reply = {"role": "assistant", "reasoning_content": chat.reasoning, "content": chat.text}
    changes = {"messages": [*chat.messages, reply], **CONTINUE}
    prompt = await engine.apply_template(chat.options | {"messages": chat.messages})
    whole = await engine.apply_template(chat.options | changes)
    output = whole.removeprefix(prompt)
    if output == whole or chat.reasoning not in output or not output.endswith(chat.text or chat.reasoning):
        return None
    tokens = (await engine.tokenize(output)).total
    return Prefill(lambda _: changes, tokens) if tokens else None


async def _with_markers(engine: EngineTokenizer, chat: _Chat, way: ReasoningPrefill) -> Prefill | None:
    history = list(map(_with_both_names, chat.messages))
    reply = {"role": "assistant", "reasoning": chat.reasoning, "content": chat.text}
    reply["content" if chat.text else "reasoning"] += _CUT
    conversation = [*history, _with_both_names(reply)]
    prompt = await engine.render(chat.options | {"messages": history, "add_generation_prompt": True})
    whole = prompt and await engine.render(chat.options | {"messages": conversation, "add_generation_prompt": False})
    if not (prompt and whole and whole.text.startswith(prompt.text)):
        return None
    output, has_cut, _ = whole.text[len(prompt.text) :].rpartition(_CUT)
    if not (has_cut and chat.reasoning.strip() in output and (ids := (await engine.tokenize(output)).ids)):
        return None
    if way == "tokens":
        return Prefill(lambda _: {"kv_transfer_params": {"prompt_token_ids": prompt.ids + ids}}, len(ids))
    messages = [*chat.messages, {"role": "assistant", "content": output}]
    return Prefill(lambda _: {"messages": messages, **CONTINUE}, len(ids))


def _is_text_message(message: object) -> bool:
    if not isinstance(message, dict):
        return False
    parts = message.get("content")
    return not isinstance(parts, list) or all(isinstance(part, dict) and part.get("type") == "text" for part in parts)


def _with_both_names(message: Json) -> Json:
    """An engine's `/tokenize` may know only one of the names of a message's reasoning."""
    reasoning = next(filter(None, map(message.get, REASONING_FIELDS)), None)
    return message | dict.fromkeys(REASONING_FIELDS, reasoning) if reasoning else message
