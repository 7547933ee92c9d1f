"""Reads from a client's request what routing needs."""

import re

from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from frontends.api.endpoint import PromptEndpoint
from frontends.api.request_fields import (
    NO_KV_FIELDS,
    FormFields,
    RequestFields,
    constraints_of,
    forces_call,
    is_constraint,
    kv_fields_of,
    read_fields,
    reasoning_options_of,
    small_value,
    with_fields,
)
from frontends.http.headers import value_in, without_prefixed
from frontends.proxy.key_rules import RequestRules, salt_of
from frontends.proxy.request import ProxyRequest
from frontends.proxy.topology import ModelView, TopologyView
from frontends.proxy.weighted import pick

# One search finds both the headers that steer a KV transfer and the one that sets a priority.
_ENGINE_HEADER = re.compile(rb"x-(?:override-|trtllm-|sgl-supernode-|vllm-priority)")
_PRIORITY_HEADER = b"x-vllm-priority"
_INTEGER = re.compile(rb"[-+]?\d{1,20}")
_MAX_ID_CHARS = 256


def parse_request(request: ProxyRequest, topology: TopologyView, model: ModelView | None = None) -> ProxyRequest:
    """The request with its model, stream flag and routing key. `model` overrules the body's. Raises `ApiError`."""
    endpoint = request.endpoint
    fields = read_fields(request.headers, request.body)
    named = fields.model
    rules = request.rules
    if model is None:
        if rules:
            request, fields = _within_rules(request, rules, fields, topology)
        model = topology.models.get(named or "")
        if named in topology.weights:
            name, split = pick(named, topology.weights[named], fields, _conversation(request, fields), request.id)
            model = topology.models[name]
            request = replace(request, split=split)
        elif model is None or named in topology.aliases:
            model = topology.resolve(named)
    if model.fallbacks:
        fallbacks = (name for name in model.fallbacks if not rules or rules.may_reach(name, named, topology))
        request = replace(request, fallbacks=tuple(fallbacks))
    if fields.lora_path:
        chosen = small_value(fields.lora_path)
        adapter = _adapter_in(chosen, model, topology)
        if adapter and isinstance(chosen, str):
            return parse_request(_naming_adapter(request, adapter), topology, adapter)
        model = adapter or model
    key = endpoint.routing_key(fields, request.body, model.name, model.seed)
    if request.conversation or fields.conversation_params or fields.prompt_cache_key:
        key.conversation_id = _conversation(request, fields)
    stream = bool(fields.stream)
    options = fields.stream_options
    is_json = type(fields) is not FormFields
    has_engine_header = _ENGINE_HEADER.search(request.headers) is not None
    if stream and is_json and (fields.tools or any(constraints_of(fields)) or any(reasoning_options_of(fields))):
        request = _with_output_kind(request, fields)
    return replace(
        request,
        model=model.name,
        renames_model=(named != model.name if named else endpoint.has_model) or model.base is not None,
        stream=stream,
        lacks_usage=stream and endpoint.usage_on_request and not (options and small_value(options.include_usage)),
        key=key,
        priority=_priority(request, fields) if fields.priority or has_engine_header or rules else 0,
        may_have_kv_fields=(is_json and kv_fields_of(fields) != NO_KV_FIELDS) or has_engine_header,
    )


def with_choices(request: ProxyRequest) -> ProxyRequest:
    """For a heavy request, whose body must not be read when its stream ends."""
    return replace(request, choices=min(max(request.expected_choices(), 1), 2**31)) if request.stream else request


def _within_rules(
    request: ProxyRequest, rules: RequestRules, fields: RequestFields, topology: TopologyView
) -> tuple[ProxyRequest, RequestFields]:
    """Refuses a model that the key may not use, and gives engines the key's priority and salt. Raises `ApiError`."""
    rules.check(fields.model, topology)
    rules.check_adapters(fields, topology)
    if type(fields) is FormFields:
        return request, fields
    rules.check_spelling(request.body)
    changes: dict[str, object] = {}
    headers = request.headers
    # Only a priority that the client has set is changed: an engine with no priority scheduling may refuse any.
    has_priority = fields.priority or value_in(headers, _PRIORITY_HEADER)
    if rules.priority is not None and has_priority:
        changes["priority"] = _priority(request, fields)
        headers = without_prefixed(headers, (_PRIORITY_HEADER,))
    endpoint = request.endpoint
    if rules.salts_cache and (isinstance(endpoint, PromptEndpoint) or endpoint.translation or fields.cache_salt):
        changes["cache_salt"] = salt_of(request.tenant, small_value(fields.cache_salt))
    if not changes:
        return request, fields
    body = with_fields(request.body, changes)
    return replace(request, headers=headers, body=body), read_fields(headers, body)


def _with_output_kind(request: ProxyRequest, fields: RequestFields) -> ProxyRequest:
    has_tools = len(fields.tools) > len(b"null")
    is_constrained = any(is_constraint(small_value(raw)) for raw in constraints_of(fields) if raw)
    is_forced = bool(fields.tool_choice) and forces_call(small_value(fields.tool_choice))
    return replace(
        request,
        has_tools=has_tools,
        may_pause=has_tools or any(reasoning_options_of(fields)),
        needs_replay=is_constrained or is_forced or bytes(fields.include_reasoning) == b"false",
    )


def _adapter_in(lora_path: object, model: ModelView, topology: TopologyView) -> ModelView | None:
    """The model's adapter that `lora_path` names. Of a batch's adapters, it is the one that fewest workers hold."""
    names = lora_path if isinstance(lora_path, list) else [lora_path]
    named = (topology.models.get(name) for name in names if isinstance(name, str))
    adapters = [each for each in named if each and each.base == model.name]
    return min(adapters, key=lambda adapter: len(adapter.serving), default=None)


def _naming_adapter(request: ProxyRequest, adapter: ModelView) -> ProxyRequest:
    """Moves the adapter from `lora_path` to `model`, so that both spellings are routed and keyed alike."""
    return replace(request, body=with_fields(request.body, {"model": adapter.name}, remove=["lora_path"]))


def _priority(request: ProxyRequest, fields: RequestFields) -> int:
    """As in vLLM, the header overrides the field. The key's own limit overrides both."""
    header = value_in(request.headers, _PRIORITY_HEADER).strip()
    priority = int(header) if _INTEGER.fullmatch(header) else small_value(fields.priority)
    most_urgent = request.rules.priority if request.rules and request.rules.priority is not None else -(2**31)
    return max(most_urgent, min(priority, 2**31 - 1) if type(priority) is int else 0)


def _conversation(request: ProxyRequest, fields: RequestFields) -> str | None:
    params = small_value(fields.conversation_params)
    in_body = params.get("conversation_id") if isinstance(params, dict) else None
    for name in (in_body, request.conversation, small_value(fields.prompt_cache_key)):
        if isinstance(name, str) and (name := name.strip()):
            return name if len(name) <= _MAX_ID_CHARS else xxh3_64_hexdigest(name.encode())
    return None
