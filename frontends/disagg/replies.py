"""Reads a worker's reply as JSON documents: the whole body, or each event's data. No I/O."""

import json

import msgspec

from frontends.http.sse import DONE, SseFramer, data_of, split_events

MAX_BYTES = 256 * 2**20
# What reading a document of another shape than the expected one raises.
PARSE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
_validator = msgspec.json.Decoder(msgspec.Raw)


class ReplyTooLarge(ValueError):
    pass


class JsonReader:
    """Cuts a body into documents as it arrives."""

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
        # Engines written in Python also write NaN and Infinity, which only Python's `json` reads.
        try:
            json.loads(document)
        except (ValueError, RecursionError):
            return False
    return True
