"""Reads from a request the few fields that routing needs, and makes the two edits that the relay may make."""

import re
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import msgspec
from msgspec import Raw, Struct
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from frontends.api.errors import ApiError
from frontends.http import json_body, multipart
from frontends.http.headers import value_in
from frontends.proxy.ports import CHAT, COMPLETIONS, ProxyRequest
from frontends.proxy.topology import ModelView, TopologyView
from frontends.upstream.kv_fields import TRANSFER_FIELDS
from ipc.routing_key import RoutingKey, namespace, text_key

_ABSENT = Raw()
_ASK_FOR_USAGE = b',"stream_options":{"include_usage":true}}'
_STEERING_HEADER = re.compile(rb"x-(?:override|trtllm)-")
_MAX_ID_CHARS = 256
_MAX_PARSED_BYTES = 2**16
# Routes whose prompt is a prefix that an engine may have cached. On the others, only the size counts.
_CACHEABLE = frozenset((CHAT, COMPLETIONS, b"/v1/messages", b"/generate"))


class _StreamOptions(Struct, gc=False):
    include_usage: Raw = _ABSENT


class _Fields(Struct, gc=False):
    """Whatever could be a tree stays raw: building a huge one would stall every stream of the frontend."""

    model: str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    messages: Raw = _ABSENT
    prompt: Raw = _ABSENT
    text: Raw = _ABSENT
    input_ids: Raw = _ABSENT
    inputs: Raw = _ABSENT
    system: Raw = _ABSENT
    tools: Raw = _ABSENT
    cache_salt: Raw = _ABSENT
    lora_path: Raw = _ABSENT
    priority: Raw = _ABSENT
    prompt_cache_key: Raw = _ABSENT
    conversation_params: Raw = _ABSENT


# Looking for the transfer fields in the same pass spares a second one over the body.
_WithTransfer = msgspec.defstruct("_WithTransfer", [(name, Raw, _ABSENT) for name in TRANSFER_FIELDS], bases=(_Fields,))
_decoder: "msgspec.json.Decoder[_Fields]" = msgspec.json.Decoder(_WithTransfer, strict=False)
_any_decoder = msgspec.json.Decoder()
_transfer_fields = attrgetter(*TRANSFER_FIELDS)


def read_call(call: ProxyRequest, view: TopologyView, ask_for_usage: bool) -> ModelView:
    """Fills in the call's model, stream flag and routing key."""
    try:
        fields = json_body.decode(_decoder, call.body)
    except (ValueError, RecursionError) as error:
        content_type = value_in(call.headers, b"content-type")
        if content_type.lower().startswith(b"multipart/form-data"):
            return _read_form(call, view, content_type)
        raise _unreadable(error, call.body) from None
    model = view.models.get(fields.model or "")
    if model is None or fields.model in view.aliases:
        model = view.resolve(fields.model)
        if fields.model:
            _edit(call, json_body.edit, {"model": model.name})
    call.model = model.name
    call.key = _routing_key(call, fields, model)
    call.may_have_kv_fields = any(_transfer_fields(fields)) or _STEERING_HEADER.search(call.headers) is not None
    if fields.priority and type(priority := _small(fields.priority)) is int:
        call.priority = max(-(2**31), min(priority, 2**31 - 1))
    if fields.stream:
        call.stream = True
        options = fields.stream_options
        if call.path in (CHAT, COMPLETIONS) and not (options and _small(options.include_usage)):
            call.hide_usage = ask_for_usage or bool(model.generator_ids)
            if ask_for_usage and model.engine_ids:
                _edit(call, _with_usage, options is not None)
    return model


def _routing_key(call: ProxyRequest, fields: _Fields, model: ModelView) -> RoutingKey:
    prompt = fields.messages or fields.prompt or fields.text or fields.input_ids or fields.inputs
    if call.path in _CACHEABLE:
        seed = model.seed
        if fields.cache_salt or fields.lora_path:
            seed = namespace(model.name, str(_small(fields.lora_path) or ""), str(_small(fields.cache_salt) or ""))
        # Templates put these ahead of the messages, so prompts that differ in them share nothing.
        if fields.tools:
            seed = xxh3_64_intdigest(memoryview(fields.tools), seed)
        if fields.system:
            seed = xxh3_64_intdigest(memoryview(fields.system), seed)
        key = text_key(seed, memoryview(prompt))
        if fields.tools or fields.system:
            key.num_tokens += (len(fields.tools) + len(fields.system)) // 4
    else:
        key = RoutingKey(len(call.body) // 4 + 1)
    if call.conversation or fields.conversation_params or fields.prompt_cache_key:
        key.conversation_id = call.conversation = _conversation(call, fields)
    return key


def _conversation(call: ProxyRequest, fields: _Fields) -> str | None:
    params = _small(fields.conversation_params)
    in_body = params.get("conversation_id") if isinstance(params, dict) else None
    for name in (in_body, call.conversation, _small(fields.prompt_cache_key)):
        if isinstance(name, str) and (name := name.strip()):
            return name if len(name) <= _MAX_ID_CHARS else xxh3_64_hexdigest(name.encode())
    return None


def _small(raw: Raw) -> Any:
    """A field's value. A digest stands for one that is too large to mean anything but its identity."""
    if len(raw) > _MAX_PARSED_BYTES:
        return xxh3_64_hexdigest(memoryview(raw))
    try:
        return json_body.decode(_any_decoder, bytes(raw))
    except (ValueError, RecursionError):
        return None


def _with_usage(body: bytes, has_options: bool) -> bytes:
    if not has_options and b'"stream_options"' not in body:
        return b"".join((memoryview(body)[: body.rindex(b"}")], _ASK_FOR_USAGE))
    fields = json_body.fields_of(body)
    options = json_body.edit(bytes(fields["stream_options"]) if has_options else b"{}", {"include_usage": True})
    return json_body.encode(fields | {"stream_options": Raw(options)})


def _edit(call: ProxyRequest, change: Callable[..., bytes], argument: object) -> None:
    try:
        call.body = change(call.body, argument)
    except (ValueError, RecursionError) as error:
        raise _unreadable(error, call.body) from None


def _read_form(call: ProxyRequest, view: TopologyView, content_type: bytes) -> ModelView:
    spans = multipart.field_spans(call.body, content_type)
    values = {name: call.body[spans[name]].decode(errors="replace") for name in (b"model", b"stream") if name in spans}
    model = view.resolve(values.get(b"model"))
    if values.get(b"model", model.name) != model.name:
        span = spans[b"model"]
        call.body = call.body[: span.start] + model.name.encode() + call.body[span.stop :]
    call.model, call.key = model.name, RoutingKey(1)
    call.stream = values.get(b"stream", "").lower() in ("true", "1")
    return model


def _unreadable(error: Exception, body: bytes) -> ApiError:
    if isinstance(error, RecursionError):
        return ApiError(400, "The request's JSON is nested too deeply.", code="invalid_json")
    if isinstance(error, msgspec.ValidationError):
        problem, _, place = str(error).partition(" - at ")
        if name := re.match(r"`\$\.(\w+)", place):
            return ApiError(400, f"`{name[1]}` has the wrong type: {problem}.", code="invalid_type", param=name[1])
        return ApiError(400, f"The request body must be a JSON object: {problem}.", code="invalid_json")
    return ApiError(
        400, f"The request body is not valid JSON: {error if body else 'it is empty'}.", code="invalid_json"
    )
