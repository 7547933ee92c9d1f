"""The kinds of stream whose events are compared: what the client asks for, and what the engine can do."""

from typing import NamedTuple

_TOOL = {"type": "function", "function": {"name": "write", "parameters": {"type": "object"}}}


class Api(NamedTuple):
    path: str = "/v1/chat/completions"
    prompt_field: str = "messages"
    fields: dict[str, object] | None = None
    repeats: int = 1  # how many times a stream holds each word
    engine_has_messages: bool = True


CHAT = Api()
# The translated stream is last, because a frontend remembers that an engine lacks the route.
APIS = {
    "chat": CHAT,
    "tool_call": Api(fields={"tools": [_TOOL]}),
    "messages": Api("/v1/messages", fields={"max_tokens": 4096}),
    # The text comes in deltas, in three `done` events, and in the final response.
    "responses": Api("/v1/responses", "input", {"store": False}, repeats=5),
    "translated_messages": Api("/v1/messages", fields={"max_tokens": 4096}, engine_has_messages=False),
}
