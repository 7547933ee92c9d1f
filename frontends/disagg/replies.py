"""Reads a worker's reply as JSON documents: the whole body, or each event's data. No I/O."""

import io
import json
import re
from collections.abc import Iterable

import msgspec

from frontends.http.json_body import raw
from frontends.http.sse import DONE, SseFramer, data_of, split_events

MAX_BYTES = 256 * 2**20
# What reading a document of another shape than the expected one raises.
PARSE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
_ARRAY_START = re.compile(rb"\s*\[")
_validator = msgspec.json.Decoder(msgspec.Raw)
_decode_items = msgspec.json.Decoder(list[msgspec.Raw]).decode


class ReplyTooLarge(ValueError):
    pass


class JsonReader:
    """Cuts a body into documents as it arrives."""

    def __init__(self, events: bool) -> None:
        self.events = events
        self._framer = SseFramer()
        self._body = io.BytesIO()

    def feed(self, data: bytes) -> list[bytes]:
        """The documents that `data` completes."""
        if self._body.tell() + len(self._framer.pending) > MAX_BYTES:
            raise ReplyTooLarge(f"its reply is over {MAX_BYTES // 2**20} MiB")
        if not self.events:
            self._body.write(data)
            return []
        return [found.strip() for event in split_events(self._framer.feed(data)) if (found := data_of(event))]

    def end(self) -> list[bytes]:
        """A last event may lack its blank line. Half an event is dropped."""
        if not self.events:
            with self._body as body:
                return [body.getvalue()]
        return [document for document in self.feed(b"\n\n") if document == DONE or is_json(document)]


def is_array(document: bytes) -> bool:
    return _ARRAY_START.match(document) is not None


def items_of(array: bytes | msgspec.Raw) -> list[msgspec.Raw]:
    """The items of a JSON array, with no tree built for them. Raises `ValueError` for anything else."""
    try:
        return _decode_items(array)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:  # It may hold NaN or Infinity.
        return [raw(item) for item in msgspec.convert(json.loads(bytes(array)), list)]


def array_of(items: Iterable[bytes | msgspec.Raw]) -> msgspec.Raw:
    return msgspec.Raw(b"[%b]" % b",".join(items))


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
