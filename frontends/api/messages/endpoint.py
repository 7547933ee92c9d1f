"""/v1/messages and its token count."""

from frontends.api.endpoint import Endpoint, PromptEndpoint
from frontends.api.engine_errors import ABORTED, EngineError, error_details, error_in
from frontends.http import json_body
from frontends.http.headers import without_prefixed
from frontends.http.json_body import value_of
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


class AnthropicEndpoint(Endpoint):
    """Gives errors Anthropic's shape. The error object keeps OpenAI's `code` and `param`."""

    def error_reply(self, reply: WholeReply) -> WholeReply:
        fields = json_body.fields_or_none(reply.body) or {}
        if bytes(fields.get("type", b"")) == b'"error"':
            return reply
        kind = _ERROR_TYPES.get(reply.status, "invalid_request_error" if reply.status < 500 else "api_error")
        error = error_details(reply.status, reply.body) | {"type": kind}
        headers = without_prefixed(reply.headers, (b"content-type:",)) + JSON_HEADERS
        return WholeReply(reply.status, headers, bytes(json_body.raw({"type": "error", "error": error})))

    def error_event(self, reply: WholeReply) -> bytes:
        return named_event("error", b" ".join(self.error_reply(reply).body.splitlines()))


class MessagesEndpoint(AnthropicEndpoint, PromptEndpoint):
    event_start = ord("e")
    event_markers = (b'_tokens"', b'"error"', b'"message_')

    def error_in(self, document: bytes) -> EngineError | None:
        # An engine that aborts a request ends the message with no stop reason.
        if b'"message_delta"' in document:
            fields = json_body.fields_or_none(document) or {}
            delta = value_of(fields, "delta")
            if value_of(fields, "type") == "message_delta" and isinstance(delta, dict) and not delta.get("stop_reason"):
                return ABORTED
        return error_in(document)

    def was_aborted(self, body: bytes) -> bool:
        fields = json_body.fields_or_none(body) or {}
        return value_of(fields, "type") == "message" and not value_of(fields, "stop_reason")


MESSAGES = MessagesEndpoint("/v1/messages", frozenset({"message_stop"}))
COUNT_TOKENS = AnthropicEndpoint("/v1/messages/count_tokens")
