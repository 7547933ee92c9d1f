"""/v1/messages and its token count."""

from frontends.api.chunks import Json, read_chunk, read_chunks
from frontends.api.endpoint import Endpoint, PromptEndpoint
from frontends.api.engine_errors import ABORTED, EngineError, error_details, error_in, is_context_overflow
from frontends.api.messages.reply import MessageFilter, TokenCountFilter, parse_input
from frontends.api.messages.request import to_chat
from frontends.api.messages.transcript import FINAL_EVENTS, MessagesTranscript
from frontends.api.translation import Translation
from frontends.http import json_body
from frontends.http.headers import without_prefixed
from frontends.http.messages import JSON_HEADERS, WholeReply
from frontends.http.sse import named_event

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
    529: "overloaded_error",
}
# Claude Code compacts its history only after an error with these words.
_OVERFLOW_WORDS = "prompt is too long"
_FRAMING_EVENTS = ("message_start", "content_block_start", "content_block_stop", "message_delta", "ping")


class AnthropicEndpoint(Endpoint):
    """Gives errors Anthropic's shape. The error object keeps OpenAI's `code` and `param`."""

    def error_reply(self, reply: WholeReply) -> WholeReply:
        fields = json_body.fields_or_none(reply.body) or {}
        error = error_details(reply.status, reply.body)
        if reply.status == 400 and is_context_overflow(error) and _OVERFLOW_WORDS not in error["message"]:
            error["message"] = f"{_OVERFLOW_WORDS}: {error['message']}"
        elif bytes(fields.get("type", b"")) == b'"error"':
            return reply
        kind = _ERROR_TYPES.get(reply.status, "invalid_request_error" if reply.status < 500 else "api_error")
        error["type"] = kind
        headers = without_prefixed(reply.headers, (b"content-type:",)) + JSON_HEADERS
        return WholeReply(reply.status, headers, bytes(json_body.raw({"type": "error", "error": error})))

    def error_event(self, reply: WholeReply) -> bytes:
        return named_event("error", b" ".join(self.error_reply(reply).body.splitlines()))


class MessagesEndpoint(AnthropicEndpoint, PromptEndpoint):
    has_cache_marks = True
    event_start = ord("e")
    event_markers = (b'_tokens"', b'"error"', b'"message_', b"_block_st", b"signature_delta")
    keep_alive = named_event("ping", b'{"type":"ping"}')
    translation = Translation(to_chat, MessageFilter)

    def new_transcript(self) -> MessagesTranscript:
        return MessagesTranscript()

    def is_framing(self, data: bytes) -> bool:
        chunk = read_chunk(data)
        return chunk.type in _FRAMING_EVENTS or _field(chunk.delta, "type") == "signature_delta"

    def starts_tool_call(self, data: bytes) -> bool:
        return _field(read_chunk(data).content_block, "type") == "tool_use"

    def hides_abort(self, last_events: bytes | bytearray) -> bool:
        # Some engines end an aborted message with `end_turn`, even inside a tool call.
        chunks = read_chunks(bytes(last_events))
        if not any(_field(chunk.delta, "stop_reason") == "end_turn" for chunk in chunks):
            return False
        calls = [chunk for chunk in chunks if _field(chunk.content_block, "type") == "tool_use"]
        if not calls or _field(calls[-1].content_block, "input"):
            return False
        parts = (_field(chunk.delta, "partial_json") for chunk in chunks if chunk.index == calls[-1].index)
        return parse_input("".join(part for part in parts if isinstance(part, str))) is None

    def error_in(self, document: bytes) -> EngineError | None:
        # An engine that aborts a request ends the message with no stop reason.
        if b'"message_delta"' in document:
            chunk = read_chunk(document)
            if chunk.type == "message_delta" and isinstance(chunk.delta, dict) and not chunk.delta.get("stop_reason"):
                return ABORTED
        return error_in(document)

    def was_aborted(self, body: bytes) -> bool:
        fields = json_body.fields_or_none(body) or {}
        stop_reason = bytes(fields.get("stop_reason", b"null"))
        return bytes(fields.get("type", b"")) == b'"message"' and stop_reason in (b"null", b'""')


def _to_one_token_chat(body: bytes) -> Json:
    """No other route counts a chat's tokens on every engine."""
    return to_chat(body) | {"max_tokens": 1, "stream": False}


class CountTokensEndpoint(AnthropicEndpoint):
    translation = Translation(_to_one_token_chat, TokenCountFilter)


def _field(value: object, name: str) -> object:
    return value.get(name) if isinstance(value, dict) else None


MESSAGES = MessagesEndpoint("/v1/messages", FINAL_EVENTS)
COUNT_TOKENS = CountTokensEndpoint("/v1/messages/count_tokens")
