"""Valid requests and replies that use every field which Fleet reads."""

SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "enum": ["Oslo"]}}, "required": ["city"]}
IMAGE = "data:image/png;base64,AAAA"
CALL = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
USAGE = {
    "prompt_tokens": 9,
    "completion_tokens": 4,
    "prompt_tokens_details": {"cached_tokens": 2},
    "completion_tokens_details": {"reasoning_tokens": 1},
}
LOGPROBS = {"content": [{"token": "a", "logprob": -0.5, "bytes": [97], "top_logprobs": [{"token": "a", "logprob": 0}]}]}

_SAMPLING = {
    "model": "m",
    "stream": True,
    "stream_options": {"include_usage": False},
    "max_tokens": 40,
    "temperature": 0,
    "top_p": 0.9,
    "seed": 1,
    "n": 1,
    "stop": ["END"],
    "logit_bias": {"5": 1},
    "priority": 1,
    "cache_salt": "salt",
    "prompt_cache_key": "key",
}
PLAIN_CHAT = {"model": "m", "stream": True, "max_tokens": 40, "messages": [{"role": "user", "content": "Hello"}]}
CHAT = {
    **_SAMPLING,
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Weather?"}]},
        {"role": "assistant", "content": None, "reasoning_content": "Look.", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "call_1", "content": "Rain"},
    ],
    "tools": [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA, "strict": True}}],
    "tool_choice": "auto",
    "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}},
    "chat_template_kwargs": {"enable_thinking": False},
}
COMPLETION = {**_SAMPLING, "prompt": "Hello", "echo": False, "logprobs": 1}
ENGINE_FIELDS = {
    "lora_path": None,
    "extra_key": "a",
    "conversation_params": {"conversation_id": "c"},
    "sampling_params": {"max_new_tokens": 4, "custom_params": {}},
    "kv_transfer_params": None,
}
GENERATE = {"model": "m", "stream": True, "text": "Hello", **ENGINE_FIELDS}

MESSAGES = {
    "model": "m",
    "stream": True,
    "max_tokens": 40,
    "temperature": 0.5,
    "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
    "messages": [
        {"role": "user", "content": "Weather?"},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Look.", "signature": "s"},
                {"type": "tool_use", "id": "call_1", "name": "weather", "input": {"city": "Oslo"}},
            ],
        },
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "call_1", "content": [{"type": "text", "text": "Rain"}]},
                {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
                {"type": "search_result", "content": [{"type": "text", "text": "Found"}]},
            ],
        },
    ],
    "tools": [{"name": "weather", "description": "Tells it.", "input_schema": SCHEMA}],
    "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
    "thinking": {"type": "enabled"},
    "output_config": {"effort": "low"},
    "stop_sequences": ["END"],
    "chat_template_kwargs": {"a": 1},
}

_FUNCTION = {"type": "function", "name": "weather", "description": "Tells it.", "parameters": SCHEMA}
RESPONSES = {
    "model": "m",
    "stream": True,
    "instructions": "Be brief.",
    "input": [
        {
            "role": "user",
            "content": [{"type": "input_text", "text": "Hi"}, {"type": "input_image", "image_url": IMAGE}],
        },
        {"type": "reasoning", "id": "rs_1", "content": [{"type": "reasoning_text", "text": "Look."}]},
        {"type": "function_call", "call_id": "a", "name": "weather", "namespace": "n", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "text"},
        {"type": "tool_search_call", "call_id": "c", "execution": "client", "arguments": {"query": "a"}},
        {"type": "function_call_output", "call_id": "a", "output": "Rain"},
        {"type": "custom_tool_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "Done"}]},
        {"type": "tool_search_output", "call_id": "c", "tools": [{**_FUNCTION, "name": "found"}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wet."}]},
    ],
    "tools": [
        _FUNCTION,
        {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "a"}},
        {"type": "namespace", "name": "n", "description": "More.", "tools": [_FUNCTION]},
        {"type": "tool_search", "execution": "client"},
    ],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "weather"}]},
    "text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}},
    "reasoning": {"effort": "low"},
    "metadata": {"a": "b"},
    "max_output_tokens": 40,
    "top_k": 3,
}


def _chunk(finish_reason=None, logprobs=None, **delta):
    choice = {"index": 0, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}
    return {"id": "c", "created": 1, "model": "m", "choices": [choice]}


CHAT_CHUNKS = [
    _chunk(role="assistant"),
    _chunk(reasoning_content="Hm."),
    _chunk(content="It is", logprobs=LOGPROBS),
    _chunk(content=" wet."),
    _chunk(tool_calls=[{"index": 0, "id": "call_2", "function": {"name": "weather", "arguments": '{"city":'}}]),
    _chunk(tool_calls=[{"index": 0, "function": {"arguments": '"Oslo"}'}}]),
    _chunk("tool_calls"),
    {"id": "c", "choices": [], "usage": USAGE},
]
COMPLETION_CHUNKS = [
    {"id": "c", "choices": [{"index": 0, "text": "It is", "logprobs": None, "finish_reason": None}]},
    {"id": "c", "choices": [{"index": 0, "text": " wet.", "finish_reason": "stop", "stop_reason": "END"}]},
    {"id": "c", "choices": [], "usage": USAGE},
]
GENERATE_CHUNKS = [
    {"text": "It", "index": 0, "meta_info": {"prompt_tokens": 9, "completion_tokens": 1, "finish_reason": None}},
    {"text": "It is", "meta_info": {"cached_tokens": 2, "completion_tokens": 2, "finish_reason": {"type": "length"}}},
]
MESSAGE_EVENTS = [
    {"type": "message_start", "message": {"id": "m", "usage": {"input_tokens": 9, "cache_read_input_tokens": 2}}},
    {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "It is wet."}},
    {"type": "content_block_stop", "index": 0},
    {"type": "content_block_start", "index": 1, "content_block": {"type": "tool_use", "name": "weather", "input": {}}},
    {"type": "content_block_delta", "index": 1, "delta": {"type": "input_json_delta", "partial_json": "{}"}},
    {"type": "content_block_stop", "index": 1},
    {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 4}},
    {"type": "message_stop"},
]
_SAID = {"role": "assistant", "content": "It is wet.", "reasoning": "Hm.", "tool_calls": [CALL]}
CHAT_REPLY = {
    "id": "c",
    "choices": [{"index": 0, "message": _SAID, "logprobs": LOGPROBS, "finish_reason": "stop", "stop_reason": None}],
    "usage": USAGE,
}
MESSAGE_REPLY = {"type": "message", "content": [], "stop_reason": "end_turn", "usage": {"input_tokens": 9}}
ERRORS = [
    {"error": {"message": "maximum context length", "type": "BadRequestError", "param": "a", "code": 400}},
    {"object": "error", "message": "No.", "code": 503},
    {"type": "error", "error": {"type": "overloaded_error", "message": "No."}},
    {"detail": [{"type": "extra_forbidden", "loc": ["body", "seed"], "msg": "Extra inputs are not permitted"}]},
    {"meta_info": {"finish_reason": {"type": "abort", "status_code": 500, "message": "No."}}},
]
