"""The few fields of a request that Fleet reads. The rest of the body stays bytes."""

from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any

import msgspec
from msgspec import Raw, Struct
from xxhash import xxh3_64_hexdigest

from frontends.api import multipart
from frontends.api.errors import unreadable_body
from frontends.http import json_body
from frontends.http.headers import value_in
from ipc.routing_key import namespace

# With these, a client could steer a KV transfer: they name hosts that an engine dials, and other requests' KV.
KV_FIELDS = (
    "kv_transfer_params",
    "ec_transfer_params",
    "bootstrap_host",
    "bootstrap_port",
    "bootstrap_room",
    "bootstrap_pair_key",
    "decode_tp_size",
    "disagg_prefill_dp_rank",
    "disaggregated_params",
    "kv_hints",
    "encoder_handoff",
    "encoder_urls",
    "supernode_peer",
)
# Engines also read those fields from inside these objects.
KV_FIELD_HOLDERS = ("sampling_params", "custom_params", "vllm_xargs")
# These make the answer follow a schema or a grammar.
CONSTRAINT_FIELDS = (
    *("response_format", "structured_outputs", "structural_tag", "grammar", "json_schema", "regex", "ebnf"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)
# With these, an engine may think without showing it.
_REASONING_FIELDS = ("reasoning_effort", "include_reasoning", "stream_reasoning", "thinking")
_ABSENT = Raw()
_MAX_PARSED_BYTES = 2**16


class _StreamOptions(Struct, gc=False):
    include_usage: Raw = _ABSENT


class RequestFields(Struct, gc=False):
    """Any field that could be a tree stays raw, because building a huge tree would stall every stream."""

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
    tool_choice: Raw = _ABSENT
    include_reasoning: Raw = _ABSENT
    cache_salt: Raw = _ABSENT
    extra_key: Raw = _ABSENT
    lora_path: Raw = _ABSENT
    priority: Raw = _ABSENT
    prompt_cache_key: Raw = _ABSENT
    conversation_params: Raw = _ABSENT


class FormFields(RequestFields, gc=False):
    """The fields of a multipart form."""


# The decoder looks for the rarer fields in the same pass, which spares a second pass over the body.
_RARE_FIELDS = [
    (name, Raw, _ABSENT) for name in (*KV_FIELDS, *KV_FIELD_HOLDERS, *CONSTRAINT_FIELDS, *_REASONING_FIELDS)
]
_AllFields = msgspec.defstruct("_AllFields", _RARE_FIELDS, bases=(RequestFields,))
_decoder: "msgspec.json.Decoder[RequestFields]" = msgspec.json.Decoder(_AllFields, strict=False)
_any_decoder = msgspec.json.Decoder()
kv_fields_of = attrgetter(*KV_FIELDS, *KV_FIELD_HOLDERS)
NO_KV_FIELDS = (_ABSENT,) * (len(KV_FIELDS) + len(KV_FIELD_HOLDERS))
constraints_of = attrgetter(*CONSTRAINT_FIELDS)
reasoning_options_of = attrgetter(*_REASONING_FIELDS)


def read_fields(headers: bytes, body: bytes) -> RequestFields:
    """Raises `ApiError`."""
    try:
        return json_body.decode(_decoder, body)
    except (ValueError, RecursionError) as error:
        spans = _form_spans(headers, body)
        if spans is None:
            raise unreadable_body(error, body) from None
    values = {name: body[spans[name]].decode(errors="replace") for name in (b"model", b"stream") if name in spans}
    return FormFields(model=values.get(b"model"), stream=values.get(b"stream", "").lower() in ("true", "1"))


def with_model(headers: bytes, body: bytes, model: str) -> bytes:
    """The body, naming that model. Raises `ValueError` or `RecursionError` for a body that cannot be read."""
    try:
        return json_body.edit(body, {"model": model})
    except ValueError:
        if _form_spans(headers, body) is None:
            raise
    return multipart.with_field(body, value_in(headers, b"content-type"), b"model", model.encode())


def with_fields(body: bytes, changes: Mapping[str, object], remove: Iterable[str] = ()) -> bytes:
    """A JSON body with those fields set and removed. Raises `ApiError`."""
    try:
        return json_body.edit(body, changes, remove)
    except (ValueError, RecursionError) as error:
        raise unreadable_body(error, body) from None


def is_constraint(value: object) -> bool:
    """Whether this value of one of the `CONSTRAINT_FIELDS` constrains anything."""
    return bool(value) and value != {"type": "text"}


def forces_call(tool_choice: object) -> bool:
    """Whether this `tool_choice`, of a chat or a Messages request, demands a tool call."""
    kind = tool_choice.get("type") if isinstance(tool_choice, dict) else tool_choice
    return kind not in (None, "auto", "none")


def small_value(raw: Raw) -> Any:
    """A field's value, or a digest of a value that is too large to mean anything but its identity."""
    if len(raw) > _MAX_PARSED_BYTES:
        return xxh3_64_hexdigest(memoryview(raw))
    try:
        return json_body.decode(_any_decoder, bytes(raw))
    except (ValueError, RecursionError):
        return None


def namespace_of(fields: RequestFields, model: str) -> int:
    """The first link of the prompt's chain of hashes, from the fields by which engines keep caches apart."""
    lora, salt, extra = (str(small_value(raw) or "") for raw in (fields.lora_path, fields.cache_salt, fields.extra_key))
    return namespace(model, lora, f"{salt}\0{extra}" if extra else salt)


def _form_spans(headers: bytes, body: bytes) -> dict[bytes, slice] | None:
    content_type = value_in(headers, b"content-type")
    if not multipart.is_form(content_type):
        return None
    return multipart.field_spans(body, content_type)
