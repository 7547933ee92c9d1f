"""Reads a worker's reply as JSON documents: the whole body, or each event's data. No I/O."""

import json
from typing import Any

import msgspec

from frontends.http.sse import SseFramer, data_of, split_events

DONE = b"[DONE]"
MAX_BYTES = 256 * 2**20
# What reading a document of another shape than the expected one raises.
PARSE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
_validator = msgspec.json.Decoder(msgspec.Raw)


class ReplyTooLarge(ValueError):
    pass


class JsonReader:
    def __init__(self, events: bool) -> None:
        self.events = events
        self._framer = SseFramer()
        self._body = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        """The documents that `data` completes."""
        if len(self._body) + len(self._framer.pending) > MAX_BYTES:
            raise ReplyTooLarge(f"its reply is over {MAX_BYTES // 2**20} MiB")
        if not self.events:
            self._body += data
            return []
        return [found.strip() for event in split_events(self._framer.feed(data)) if (found := data_of(event))]

    def end(self) -> list[bytes]:
        """A last event may lack its blank line. Half an event is dropped."""
        if not self.events:
            return [bytes(self._body)]
        return [document for document in self.feed(b"\n\n") if document == DONE or is_json(document)]


def is_json(document: bytes) -> bool:
    try:
        _validator.decode(document)
    except (ValueError, RecursionError):
        return _parsed(document) is not None  # Python's engines also write NaN and Infinity.
    return True


def error_status(document: bytes) -> int:
    """The status of an error that came under a 200, or 0. SGLang's /generate reports one as a finish reason."""
    if b'"error"' not in document and b'"abort"' not in document:
        return 0
    parsed = _parsed(document)
    for item in parsed if isinstance(parsed, list) else [parsed]:
        match item:
            case (
                {"error": {"code": int(code)}}
                | {"object": "error", "code": int(code)}
                | {"meta_info": {"finish_reason": {"status_code": int(code)}}}
            ):
                return code if 400 <= code < 600 else 500
            case {"error": dict() | str()} | {"meta_info": {"finish_reason": {"type": "abort"}}}:
                return 500
            case {"choices": [{"finish_reason": "abort" | "error"}, *_]}:
                return 500
    return 0


def _parsed(document: bytes) -> Any:
    try:
        return json.loads(document)
    except (ValueError, RecursionError):
        return None
