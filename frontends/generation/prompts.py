"""From a body's `messages` or `prompt` to token ids, in two steps.

The first makes drafts. It uses no tokenizer, so it can run in a forked process. The second runs on a worker thread.
"""

import contextlib
import sys
from array import array
from math import inf
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from frontends.api.chunks import Json
from frontends.api.errors import ApiError
from frontends.generation.fields import Body, Field, invalid
from frontends.generation.text.model import TextModel
from frontends.generation.text.parser import ReasoningSyntax
from frontends.generation.text.template import TemplateError
from frontends.generation.tools import TOOLS, ToolUse, as_plain_text, for_template

MAX_SEQUENCES = 128
# More JSON than this for each token that could fit is refused unread.
_BYTES_PER_TOKEN = 64
_SPARE_BYTES = 4 * 2**20
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


class _Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class _Function(Struct):
    name: str
    arguments: Any = None


class _Call(Struct):
    function: _Function
    id: str | None = None


class _Message(Struct, omit_defaults=True):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[_Part | str] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None


# These two fields have no fixed size limit, because the model's context sets one.
MESSAGES = Field[list[_Message]]("messages", Annotated[list[_Message], Meta(min_length=1)], [], max_bytes=inf)
PROMPT = Field[str | list[Any]]("prompt", str | list[str | int | list[int]], "", max_bytes=inf)
CONTINUE_FINAL_MESSAGE = Field("continue_final_message", bool, False)
_ADD_GENERATION_PROMPT = Field[bool | None]("add_generation_prompt", bool, None)
_ADD_SPECIAL_TOKENS = Field[bool | None]("add_special_tokens", bool, None)
_TEMPLATE_VARIABLES = Field[dict[str, Any]]("chat_template_kwargs", dict[str, Any], {})
_REASONING_EFFORT = Field("reasoning_effort", Annotated[str, Meta(max_length=32)], "")
_INCLUDE_REASONING = Field("include_reasoning", bool, True)


class Prompt(NamedTuple):
    tokens: list[int]
    text: str | None = None  # where the client gave it as text
    reasoning: ReasoningSyntax | None = None  # where a chat's reply may begin with reasoning


class PromptDraft(NamedTuple):
    """A prompt that has been checked and rendered."""

    param: str
    limit: int  # of its tokens
    text: str | None
    add_special_tokens: bool = False
    token_ids: bytes = b""  # an array of them, where there is no text
    reasoning: ReasoningSyntax | None = None

    @property
    def size(self) -> int:
        return len(self.token_ids) if self.text is None else sys.getsizeof(self.text)


def most_tokens(draft: PromptDraft, model: TextModel) -> int:
    """For a draft with text. Refuses one that is far too long to be worth tokenizing."""
    tokens = model.most_tokens(draft.text or "", draft.limit)
    if tokens is None:
        raise too_long(draft.param, draft.limit)
    return tokens


def tokenized(draft: PromptDraft, model: TextModel) -> Prompt:
    if draft.text is None:
        return Prompt(array("I", draft.token_ids).tolist())
    tokens = model.encode(draft.text, add_special_tokens=draft.add_special_tokens)
    if len(tokens) > draft.limit:
        raise too_long(draft.param, draft.limit, len(tokens))
    return Prompt(tokens, draft.text if draft.param == PROMPT.name else None, draft.reasoning)


def too_long(param: str, limit: int, length: int | None = None) -> ApiError:
    found = f"has {length} tokens" if length else "is longer than that"
    message = f"This model's maximum context length is {limit} tokens, the reply included, and the prompt {found}."
    return invalid(param, message, "context_length_exceeded")


def max_prompt_bytes(limit: int) -> int:
    return _SPARE_BYTES + _BYTES_PER_TOKEN * limit


def chat_prompt(body: Body, model: TextModel, limit: int, tools: ToolUse | None) -> PromptDraft:
    """The prompt for generators."""
    messages = _messages(body, limit)
    variables = _template_variables(body)
    if model.tool_format:
        messages = for_template(messages, model.tool_format)
        variables["tools"] = tools.definitions if tools else None
    else:
        messages = as_plain_text(messages, tools)
    text = _render(body, model, messages, variables)
    continued = messages[-1]["content"] if body[CONTINUE_FINAL_MESSAGE] else None
    reasoning = _reasoning(body, model, text, continued, variables)
    return PromptDraft(MESSAGES.name, limit, text, bool(body[_ADD_SPECIAL_TOKENS]), reasoning=reasoning)


def engine_prompt(body: Body, model: TextModel, limit: int) -> PromptDraft:
    """The prompt of an HTTP engine, which gives the tools and messages to the template as they are."""
    text = _render(body, model, _messages(body, limit), _template_variables(body) | {"tools": body[TOOLS] or None})
    return PromptDraft(MESSAGES.name, limit, text, bool(body[_ADD_SPECIAL_TOKENS]))


def _messages(body: Body, limit: int) -> list[Json]:
    _require(body, MESSAGES, limit)
    given = body[MESSAGES]
    if len(given) > limit:
        raise too_long("messages", limit)
    return [_plain(message, index) for index, message in enumerate(given)]


def _template_variables(body: Body) -> Json:
    effort = body[_REASONING_EFFORT]
    from_effort = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
    return {**from_effort, **body[_TEMPLATE_VARIABLES], "tools": None}


def _render(body: Body, model: TextModel, messages: list[Json], variables: Json) -> str:
    template = model.tool_template if variables["tools"] else model.template
    if template is None:
        raise invalid("messages", f"The model {model.name} has no chat template. Use /v1/completions.")
    continued = body[CONTINUE_FINAL_MESSAGE]
    start_reply = body[_ADD_GENERATION_PROMPT]
    if continued and start_reply:
        raise invalid(
            "continue_final_message", "`continue_final_message` and `add_generation_prompt` cannot both be true."
        )
    try:
        return template.render(
            messages,
            variables,
            add_generation_prompt=not continued and start_reply is not False,
            continue_final_message=continued,
        )
    except TemplateError as error:
        raise invalid("messages", f"The model's chat template refused `messages`: {str(error)[:300]}") from None


def _reasoning(
    body: Body, model: TextModel, prompt: str, continued: str | None, variables: Json
) -> ReasoningSyntax | None:
    """Where the prompt leaves the reply: in its reasoning, before it, or past it (None)."""
    is_shown = body[_INCLUDE_REASONING]
    markers = model.reasoning_markers
    if markers is None:
        return None
    if continued:
        is_open = continued.rfind(markers.opening) > continued.rfind(markers.closing)
        return ReasoningSyntax(markers, True, is_shown) if is_open else None
    ending = prompt.rstrip()
    is_open = ending.endswith(markers.opening)
    if not is_open and (ending.endswith(markers.closing) or variables.get("enable_thinking") is False):
        return None
    return ReasoningSyntax(markers, is_open, is_shown)


def completion_prompts(body: Body, model: TextModel, limit: int) -> list[PromptDraft]:
    _require(body, PROMPT, limit)
    given = body[PROMPT]
    if isinstance(given, str) or not given or isinstance(given[0], int):
        given = [given]
    if len(given) > MAX_SEQUENCES:
        raise invalid("prompt", f"`prompt` holds {len(given)} prompts, and the limit is {MAX_SEQUENCES}.")
    special = body[_ADD_SPECIAL_TOKENS] is not False
    return [
        PromptDraft(PROMPT.name, limit, item, special)
        if isinstance(item, str)
        else PromptDraft(PROMPT.name, limit, None, token_ids=array("I", _token_prompt(item, model, limit)).tobytes())
        for item in given
    ]


def check_tokens(tokens: list[int], model: TextModel, param: str) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < model.vocab_size:
            raise invalid(param, f"`{param}` has the token id {token}; this model's are 0 to {model.vocab_size - 1}.")


def _require(body: Body, field: Field[Any], limit: int) -> None:
    if field not in body:
        raise invalid(field.name, f"`{field.name}` is required.", "missing_required_parameter")
    if body.size(field) > max_prompt_bytes(limit):
        raise too_long(field.name, limit)


def _token_prompt(item: object, model: TextModel, limit: int) -> list[int]:
    if isinstance(item, list) and len(item) > limit:
        raise too_long("prompt", limit, len(item))
    if not isinstance(item, list) or not set(map(type, item)) <= {int}:
        raise invalid("prompt", "`prompt` must be a string, a list of token ids, or a list of either.")
    check_tokens(item, model, "prompt")
    return item


def _plain(message: _Message, index: int) -> dict[str, Any]:
    """The message as templates expect it: text for content, no nulls, and tool arguments as objects."""
    if message.content is None and message.role != "assistant":
        raise invalid("messages", f"`messages[{index}].content` is required.", "missing_required_parameter")
    if not isinstance(message.content, str):
        message.content = "\n".join(_text(part, index) for part in message.content or ())
    message.reasoning = message.reasoning_content = message.reasoning or message.reasoning_content  # Templates vary.
    fields = msgspec.structs.asdict(message)
    fields["tool_calls"] = [_plain_call(call) for call in message.tool_calls or ()] or None
    return {name: value for name, value in fields.items() if value is not None}


def _plain_call(call: _Call) -> Json:
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            arguments = msgspec.json.decode(arguments)
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id or "", "type": "function", "function": function}


def _text(part: _Part | str, index: int) -> str:
    if isinstance(part, str):
        return part
    if part.type not in _TEXT_KEYS:
        message = f"`messages[{index}].content` has a part of type {part.type[:40]!r}, and this model takes only text."
        raise invalid("messages", message, "unsupported_value")
    text: str | None = getattr(part, _TEXT_KEYS[part.type])
    if text is None:
        raise invalid("messages", f"`messages[{index}].content` has a part with no `{_TEXT_KEYS[part.type]}`.")
    return text
