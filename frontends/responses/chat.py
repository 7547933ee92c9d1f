"""What is read of an engine's chat completion. A whole reply and a stream's chunk share one shape."""

from typing import Any

import msgspec
from msgspec import Struct

from frontends.api.errors import ApiError
from frontends.http import json_body
from frontends.responses.items import Json


class Function(Struct):
    name: str | None = None
    arguments: str | Json | None = None  # Some engines give a whole call's arguments as an object.


class ToolCall(Struct):
    index: int | None = None
    id: str | None = None
    function: Function | None = None


class Message(Struct):
    content: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's newer name
    tool_calls: list[ToolCall] | None = None


class Logprobs(Struct):
    content: list[Json] | None = None


class Choice(Struct):
    delta: Message | None = None
    message: Message | None = None
    logprobs: Logprobs | None = None
    finish_reason: str | None = None


class UsageDetails(Struct):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


class Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: UsageDetails | None = None
    completion_tokens_details: UsageDetails | None = None
    reasoning_tokens: int | None = None  # SGLang's place for it


class Completion(Struct):
    choices: list[Choice] | None = None
    usage: Usage | None = None
    error: Any = None


_decoder = msgspec.json.Decoder(Completion)


def read_completion(data: bytes) -> Completion:
    try:
        completion = json_body.decode(_decoder, data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ApiError(502, f"The worker's reply is not a chat completion: {error}") from None
    if completion.error:
        raise read_error(502, data)
    return completion


def read_error(status: int, body: bytes) -> ApiError:
    """An engine's error, in any of the shapes that engines use."""
    try:
        found = msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        found = body[:500].decode(errors="replace")
    for key in ("error", "message", "detail"):
        if isinstance(found, dict) and found.get(key):
            found = found[key]
    return ApiError(status, found if isinstance(found, str) and found else f"The worker answered with status {status}.")
