"""What every translation from chat completions to another API shares."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import msgspec
from msgspec import Struct

from frontends.api.chunks import ChatMessage, Choice, Chunk, Json
from frontends.api.engine_errors import error_details, error_in, is_context_overflow
from frontends.api.errors import CONTEXT_OVERFLOW, ApiError
from frontends.api.transcript import Transcript
from frontends.http import json_body
from frontends.http.sse import DONE, data_of, split_events


class ReplyFilter(Protocol):
    """Turns one request's chat reply into the client's API. Errors do not pass through it. Raises `ApiError`."""

    def events(self, events: bytes) -> bytes:
        """Takes whole events, and returns any number of them."""

    def end(self) -> bytes:
        """The last events, once the chat stream is complete. Empty if it is called again."""

    def reply(self, body: bytes) -> bytes:
        """For a reply that does not stream."""


class Translation(NamedTuple):
    """How a worker that has only chat completions serves another API."""

    to_chat: Callable[[bytes], Json]  # Raises `ApiError`.
    # Takes the request's id and model, and what the client already has from a worker with the API itself.
    new_filter: Callable[[int, str, Transcript | None], ReplyFilter]


class _Logprobs(Struct):
    content: list[Json] | None = None


_chunk_decoder = msgspec.json.Decoder(Chunk[ChatMessage])
_logprobs_decoder: "msgspec.json.Decoder[_Logprobs | None]" = msgspec.json.Decoder(_Logprobs | None)


def read_completion(data: bytes) -> Chunk[ChatMessage]:
    """A whole chat completion, or one chunk of it. Raises `ApiError` for anything else."""
    try:
        chunk = json_body.decode(_chunk_decoder, data)
    except (ValueError, RecursionError) as cause:
        raise ApiError(502, f"The worker's reply is not a chat completion: {cause}") from None
    if chunk.error:
        error = error_in(data)
        raise read_error(error.status if error else 502, data)
    return chunk


def read_completions(events: bytes) -> list[Chunk[ChatMessage]]:
    """The chunks of any number of whole events. Raises `ApiError`."""
    # Most reads hold one event, of one line.
    if events.startswith(b"data: {") and events.find(b"\n") == len(events) - 2 and events.find(b"\r") < 0:
        return [read_completion(events[6:])]
    documents = filter(None, map(data_of, split_events(events)))
    return [read_completion(data) for data in documents if data.strip() != DONE]


def read_error(status: int, body: bytes) -> ApiError:
    details = error_details(status, body)
    message = details["message"]
    if is_context_overflow(details):
        return ApiError(400, message, code=CONTEXT_OVERFLOW)
    return ApiError(status, message)


def logprobs_of(choice: Choice[ChatMessage]) -> list[Json]:
    try:
        logprobs = _logprobs_decoder.decode(choice.logprobs) if choice.logprobs else None
        entries = (logprobs.content or []) if logprobs else []
        if entries:
            json_body.check_depth(entries)
    except (ValueError, RecursionError) as error:
        raise ApiError(502, f"The worker's logprobs cannot be read: {error}") from None
    return entries
