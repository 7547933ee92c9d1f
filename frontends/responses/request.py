"""A request to create a response, and the chat completion request that it becomes. No I/O."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from frontends.api.chunks import Json
from frontends.api.errors import ApiError, unreadable_body
from frontends.http import json_body
from frontends.responses.conversation import chat_messages
from frontends.responses.items import invalid, present, shown, unsupported
from frontends.responses.tools import Toolbox

Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]], Meta(max_length=16)
]

# Fields that would change the answer and that chat completions cannot carry.
_UNSUPPORTED = {
    "conversation": "the Conversations API (use `previous_response_id`)",
    "prompt": "a stored prompt template (use `input`)",
    "context_management": "compaction",
    "moderation": "moderation",
    "messages": "this field of chat completions (use `input`)",
    "n": "more than one answer",
}
# Hints to OpenAI's own service, and limits on its built-in tools.
_IGNORED = frozenset(
    {
        "access_programs",
        "background_options",
        "client_metadata",
        "image",
        "max_tool_calls",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "storage_routing",
        "stream_options",
    }
)
# The time and the memory of a translation go by the number of values, and not by their bytes.
_MAX_VALUES = 2**20
_decoder = msgspec.json.Decoder(Json)


class _Text(Struct):
    format: Json | None = None
    verbosity: str | None = None


class _Reasoning(Struct):
    effort: str | None = None
    summary: str | None = None


class CreateRequest(Struct, kw_only=True):
    model: str | None = None
    input: str | list[Json] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    stream: bool = False
    store: bool = True
    background: bool = False
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_logprobs: Annotated[int, Meta(ge=0)] | None = None
    include: list[str] = []
    tools: list[Json] = []
    tool_choice: Literal["auto", "none", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    text: _Text = msgspec.field(default_factory=_Text)
    reasoning: _Reasoning = msgspec.field(default_factory=_Reasoning)
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: Metadata = {}
    prompt_cache_key: str | None = None
    user: str | None = None


def read_request(body: bytes) -> tuple[CreateRequest, Json]:
    """The request, and all of its chat request but for the messages and the tools."""
    if len(body) > _MAX_VALUES and sum(map(body.count, (b",", b"[", b"{"))) > _MAX_VALUES:
        raise ApiError(413, f"The request body has more than {_MAX_VALUES} commas and brackets.", code="too_large")
    try:
        fields = {name: value for name, value in json_body.decode(_decoder, body).items() if value is not None}
        json_body.check_depth(fields)
        request = msgspec.convert(fields, CreateRequest)
    except (ValueError, RecursionError) as error:
        raise unreadable_body(error, body, code="invalid_value") from None
    for name, what in _UNSUPPORTED.items():
        if fields.get(name) and (name, fields[name]) != ("n", 1):
            raise unsupported(name, what)
    if request.truncation == "auto":
        raise unsupported("truncation", "dropping input that does not fit")
    if request.background and not request.store:
        raise invalid("store", "true for a background response")
    if request.input in (None, []) and not request.previous_response_id:
        raise invalid("input", "a string or a list of at least one item")
    # An engine's own parameters, such as `top_k` or `chat_template_kwargs`, go to it as they are.
    own = _IGNORED.union(_UNSUPPORTED, CreateRequest.__struct_fields__)
    extras = {name: value for name, value in fields.items() if name not in own}
    return request, extras | _chat_options(request)


def chat_request(request: CreateRequest, options: Json, items: list[Json]) -> tuple[Json, Toolbox]:
    """The whole chat request for a conversation of these items, and the tools that its reply may call."""
    toolbox = Toolbox(request.tools, items)
    tools = toolbox.chat_options(request.tool_choice, request.parallel_tool_calls)
    return options | tools | {"messages": chat_messages(request.instructions, items)}, toolbox


def new_response(request: CreateRequest, response_id: str, model: str, now: float) -> Json:
    return {
        "id": response_id,
        "object": "response",
        "created_at": int(now),
        "completed_at": None,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "model": model,
        "output": [],
        "usage": None,
        "background": request.background,
        "store": request.store,
        "instructions": request.instructions,
        "previous_response_id": request.previous_response_id,
        "max_output_tokens": request.max_output_tokens,
        "temperature": request.temperature,
        "top_p": request.top_p,
        "top_logprobs": request.top_logprobs,
        "tools": request.tools,
        "tool_choice": request.tool_choice or "auto",
        "parallel_tool_calls": request.parallel_tool_calls is not False,
        "text": {"format": request.text.format or {"type": "text"}, "verbosity": request.text.verbosity},
        "reasoning": {"effort": request.reasoning.effort, "summary": None},
        "truncation": request.truncation,
        "metadata": request.metadata,
        "prompt_cache_key": request.prompt_cache_key,
        "user": request.user,
    }


def _chat_options(request: CreateRequest) -> Json:
    options: Json = {
        "model": request.model,
        "stream": request.stream,
        "stream_options": {"include_usage": True} if request.stream else None,
        "max_tokens": request.max_output_tokens,  # Every engine knows this name; not all know the newer one.
        "temperature": request.temperature,
        "top_p": request.top_p,
        "logprobs": True if request.top_logprobs or "message.output_text.logprobs" in request.include else None,
        "top_logprobs": request.top_logprobs or None,
        "response_format": _response_format(request.text.format or {"type": "text"}),
        "verbosity": request.text.verbosity,
        "reasoning_effort": request.reasoning.effort,
        "prompt_cache_key": request.prompt_cache_key,
        "user": request.user,
    }
    return {name: value for name, value in options.items() if value is not None}


def _response_format(given: Json) -> Json | None:
    match given.get("type"):
        case "text":
            return None
        case "json_object":
            return {"type": "json_object"}
        case "json_schema":
            if not isinstance(given.get("schema"), dict):
                raise invalid("text.format.schema", "a JSON schema")
            schema = {"name": "response", **present(given, "name", "description", "schema", "strict")}
            return {"type": "json_schema", "json_schema": schema}
    raise unsupported("text.format.type", f"the format {shown(given.get('type'))}")
