"""What every translation from chat completions to another API shares."""

import msgspec
from msgspec import Struct

from frontends.api.chunks import ChatMessage, Choice, Chunk, Json
from frontends.api.engine_errors import error_details
from frontends.api.errors import ApiError
from frontends.http import json_body


class _Logprobs(Struct):
    content: list[Json] | None = None


_chunk_decoder = msgspec.json.Decoder(Chunk[ChatMessage])
_logprobs_decoder: "msgspec.json.Decoder[_Logprobs | None]" = msgspec.json.Decoder(_Logprobs | None)


def read_completion(data: bytes) -> Chunk[ChatMessage]:
    """A whole chat completion, or one chunk of it. Raises `ApiError` for anything else."""
    try:
        chunk = json_body.decode(_chunk_decoder, data)
    except (ValueError, RecursionError) as error:
        raise ApiError(502, f"The worker's reply is not a chat completion: {error}") from None
    if chunk.error:
        raise read_error(502, data)
    return chunk


def read_error(status: int, body: bytes) -> ApiError:
    return ApiError(status, error_details(status, body)["message"])


def logprobs_of(choice: Choice[ChatMessage]) -> list[Json]:
    try:
        logprobs = _logprobs_decoder.decode(choice.logprobs) if choice.logprobs else None
    except ValueError as error:
        raise ApiError(502, f"The worker's logprobs cannot be read: {error}") from None
    return (logprobs.content or []) if logprobs else []
