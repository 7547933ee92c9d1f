"""Reads and edits a JSON object's top-level fields, and leaves every other byte of their values alone."""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

T = TypeVar("T")
Fields = dict[str, Raw]
Pieces = list[bytes | memoryview]

_fields_decoder = msgspec.json.Decoder(Fields)
# A surrogate pair, half of one, or any other escape.
_ESCAPE = re.compile(rb"\\(?:ud[89ab]\w\w\\ud[c-f]\w\w|ud[89a-f][0-9a-f]{2}|.)", re.DOTALL | re.IGNORECASE)
_STRING_OR_NON_NUMBER = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|-?Infinity|NaN', re.DOTALL)
_LENIENT_BYTES = 4 * 2**20  # The second reading is slow, and runs on the event loop.
_MAX_DEPTH = 128  # far below the interpreter's own limit


def decode(decoder: "msgspec.json.Decoder[T]", body: bytes) -> T:
    """Like `decoder.decode`, but it reads what Python's `json`, and so most engines, would.

    A byte order mark is skipped, NaN and Infinity read as null, and half an emoji as U+FFFD.
    """
    try:
        return decoder.decode(body)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        if len(body) > _LENIENT_BYTES:
            raise
    body = body.removeprefix(BOM_UTF8)
    if b"Infinity" in body or b"NaN" in body:
        body = _STRING_OR_NON_NUMBER.sub(lambda match: match[0] if match[0][0] == 34 else b"null", body)
    if b"\\ud" in body or b"\\uD" in body:
        body = _ESCAPE.sub(lambda match: rb"\ufffd" if len(match[0]) == 6 else match[0], body)
    return decoder.decode(body)


def fields_of(body: bytes) -> Fields:
    """Raises `ValueError` if `body` is not a JSON object."""
    try:
        return _fields_decoder.decode(body)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        # Python's `json` takes lone surrogates and NaN, which engines written in Python both read and write.
        parsed = json.loads(body)
        if not isinstance(parsed, dict):
            raise
        return {name: raw(value) for name, value in parsed.items()}


def fields_or_none(body: bytes) -> Fields | None:
    try:
        return fields_of(body)
    except (ValueError, RecursionError):
        return None


def check_depth(parsed: dict[str, Any] | list[Any]) -> None:
    """Raises `RecursionError` for a value that could be read, but perhaps not written again inside another."""
    level = [parsed]
    for _ in range(_MAX_DEPTH):
        values = (value for holder in level for value in (holder.values() if isinstance(holder, dict) else holder))
        if not (level := [value for value in values if isinstance(value, dict | list)]):
            return
    raise RecursionError(f"it is nested more than {_MAX_DEPTH} deep")


def raw(value: object) -> Raw:
    if isinstance(value, Raw):
        return value
    try:
        return Raw(json.dumps(value, separators=(",", ":")).encode())
    except TypeError:  # It holds a `Raw`.
        return Raw(msgspec.json.encode(value))


def value_of(fields: Fields, name: str, default: Any = None) -> Any:
    """A field, parsed; `default` if it is absent or null."""
    value = json.loads(bytes(fields[name])) if name in fields else None
    return default if value is None else value


def encode(fields: Fields) -> bytes:
    """Copies each value once, since one may be most of a large body."""
    pieces: list[bytes | Raw] = []
    for name, value in fields.items():
        pieces += (b",", json.dumps(name).encode(), b":", value)
    return b"".join((b"{", *pieces[1:], b"}"))


def continuation(start: bytes, fields: Fields) -> Pieces:
    """What follows `start`, which is an object without its last brace, to give it these fields too. Copies no value."""
    pieces: Pieces = []
    for name, value in fields.items():
        separator = b"," if pieces or start != b"{" else b""
        pieces += (b"%b%b:" % (separator, json.dumps(name).encode()), memoryview(value))
    return [*pieces, b"}"]


def edit(body: bytes, changes: Mapping[str, object], remove: Iterable[str] = ()) -> bytes:
    fields = fields_of(body)
    for name in remove:
        fields.pop(name, None)
    fields.update((name, raw(value)) for name, value in changes.items())
    return encode(fields)
