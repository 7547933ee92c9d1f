"""Reads an engine's error, in any of the shapes that engines use."""

import contextlib
import json
import re
from typing import Any, NamedTuple, TypedDict

import msgspec

from frontends.api.chunks import Json
from frontends.api.errors import CONTEXT_OVERFLOW
from frontends.http import json_body
from frontends.http.messages import JSON_HEADERS, WholeReply

# Finish reasons of a reply that the engine broke off, because it was paused, put to sleep or stopped.
ABORT_REASONS = ("abort", "server_interrupted")
# A document with none of these strings holds no error, and need not be parsed.
ERROR_MARKERS = (b'"error"', *(b'"%b"' % reason.encode() for reason in ABORT_REASONS))
_STATUS_BY_TYPE = {
    "invalid_request_error": 400,
    "BadRequestError": 400,
    "rate_limit_error": 429,
    "overloaded_error": 503,
}
# Engines have no common code for a prompt that is too long, so their messages are read.
_OVERFLOW = re.compile(
    r"maximum (context|model|allowed) length|(exceeds|longer than) the (model's|available) context|prompt is too long"
    r"|should not exceed max_(seq_len|num_tokens|input_len)|> ?max_req_total_len"
)


_LARGE_BYTES = 2**16


class _Ending(TypedDict, total=False):
    finish_reason: Any


class _Outline(TypedDict, total=False):
    """The fields that can report an error."""

    error: Any
    object: Any
    message: Any
    type: Any
    code: Any
    meta_info: _Ending | None
    choices: list[_Ending] | None


_decode_outline = msgspec.json.Decoder(_Outline | list[_Outline]).decode


class EngineError(NamedTuple):
    """An error that came under the status 200."""

    status: int
    details: Json  # OpenAI's `error` object
    is_standard: bool = False  # Clients already see the document as an error, so it can pass unchanged.
    aborted: bool = False

    def reply(self, more_headers: bytes = b"") -> WholeReply:
        return WholeReply(self.status, JSON_HEADERS + more_headers, bytes(json_body.raw({"error": self.details})))


ABORTED = EngineError(503, {"message": "The worker aborted the request.", "type": "server_error"}, aborted=True)


def error_in(document: bytes) -> EngineError | None:
    """The error that a whole reply or an event's data reports, if any."""
    if max(map(document.find, ERROR_MARKERS)) < 0:
        return None
    parsed = _outline(document) if len(document) > _LARGE_BYTES else _parse(document)
    items = parsed if isinstance(parsed, list) else [parsed]
    return next(filter(None, map(_error_in_item, items)), None)


def error_details(status: int, body: bytes) -> Json:
    """OpenAI's `error` object for an error reply. It always has a message."""
    found = _parse(body)
    if found is None:
        found = body[:500].decode(errors="replace")
    if isinstance(found, dict):
        found = found.get("error") or found.get("detail") or found
    if isinstance(found, dict) and found.get("message") and isinstance(found["message"], str):
        return found
    message = found if found and isinstance(found, str) else f"The worker answered with status {status}."
    return {"message": message, "type": "server_error" if status >= 500 else "invalid_request_error", "code": status}


def is_context_overflow(details: Json) -> bool:
    """Whether the error says that the prompt is too long for the model."""
    return details.get("code") == CONTEXT_OVERFLOW or _OVERFLOW.search(details["message"]) is not None


def _error_in_item(item: Any) -> EngineError | None:
    match item:
        case {"error": dict(details)} if details:
            return EngineError(_status_of(details), details, is_standard=True)
        case {"error": message} if message:
            return EngineError(500, {"message": str(message)}, is_standard=True)
        case {"object": "error"}:
            return EngineError(_status_of(item), item)
        case {"meta_info": {"finish_reason": {"status_code": int(code)} as details}}:
            return EngineError(_status_of({"code": code}), details, is_standard=True)
        case {"meta_info": {"finish_reason": {"type": "abort"}}}:
            return ABORTED
        case {"choices": list(choices)}:
            reasons = [choice.get("finish_reason") for choice in choices if isinstance(choice, dict)]
            if "error" in reasons:
                return EngineError(500, {"message": "The worker gave up on the request.", "type": "server_error"})
            if any(reason in ABORT_REASONS for reason in reasons):
                return ABORTED
    return None


def _status_of(details: Json) -> int:
    code = details.get("code")
    if type(code) is int and 400 <= code < 600:
        return code
    return _STATUS_BY_TYPE.get(str(details.get("type")), 500)


def _outline(document: bytes) -> Any:
    """Builds no tree of the output. Long log-probabilities often have a marker, as "error" is a token."""
    with contextlib.suppress(ValueError, RecursionError):
        return _decode_outline(document)
    return _parse(document)


def _parse(document: bytes) -> Any:
    try:
        return json.loads(document)
    except (ValueError, RecursionError):
        return None
