"""Recovers what a model wrote from the reasoning and the text that its engine parsed out of it.

The markers around reasoning differ by model, so the engine's own chat template is asked to put them back.
"""

from typing import NamedTuple

from frontends.api.chunks import Json
from frontends.http.json_body import Fields, value_of
from frontends.proxy.engine_tokens import EngineTokenizer
from frontends.proxy.splice import REASONING_FIELDS

_TEMPLATE_FIELDS = (
    *("tools", "tool_choice", "documents", "response_format"),
    *("chat_template", "chat_template_kwargs", "reasoning_effort"),
)
# Marks the place of the cut in the rendered message, and keeps a template from trimming the space before it.
_CUT = "FLEETCUTHERE"


class RawOutput(NamedTuple):
    prompt_ids: list[int]
    text: str  # with its markers
    ids: list[int]


async def recover(engine: EngineTokenizer, fields: Fields, reasoning: str, text: str) -> RawOutput | None:
    """None unless the template renders a reply as the prompt, and then the reasoning and the text."""
    messages = value_of(fields, "messages")
    if not (isinstance(messages, list) and messages and all(map(_is_text_message, messages))):
        return None
    if messages[-1].get("role") == "assistant":
        return None
    chat = {name: value for name in _TEMPLATE_FIELDS if (value := value_of(fields, name)) is not None}
    history = list(map(_with_both_names, messages))
    reply = {"content": text + _CUT, "reasoning": reasoning} if text else {"content": "", "reasoning": reasoning + _CUT}
    conversation = [*history, _with_both_names({"role": "assistant", **reply})]
    prompt = await engine.render(chat | {"messages": history, "add_generation_prompt": True})
    whole = prompt and await engine.render(chat | {"messages": conversation, "add_generation_prompt": False})
    if not (prompt and whole and whole.text.startswith(prompt.text)):
        return None
    output, has_cut, _ = whole.text[len(prompt.text) :].rpartition(_CUT)
    if not (has_cut and reasoning.strip() in output):
        return None
    ids = (await engine.tokenize(output)).ids
    return RawOutput(prompt.ids, output, ids) if ids else None


def _is_text_message(message: object) -> bool:
    if not isinstance(message, dict):
        return False
    parts = message.get("content")
    return not isinstance(parts, list) or all(isinstance(part, dict) and part.get("type") == "text" for part in parts)


def _with_both_names(message: Json) -> Json:
    """An engine's `/tokenize` may know only one of the names of a message's reasoning."""
    reasoning = next(filter(None, map(message.get, REASONING_FIELDS)), None)
    return message | dict.fromkeys(REASONING_FIELDS, reasoning) if reasoning else message
