"""A request's JSON body, read one field at a time, so that an error can name its field."""

import re
from functools import lru_cache
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Raw, Struct

from frontends.api.errors import ApiError, unreadable_body
from frontends.http import json_body

T = TypeVar("T")
_NULL = Raw(b"null")
_FIELD_NAMES: set[str] = set()
# Limits a field's size, because its value is kept, or copied for each choice.
_MAX_FIELD_BYTES = 2**20
_WHOLE_NUMBER = re.compile(rb"(-?\d{1,20})\.0+")  # Clients that keep every number as a float write 40.0.
_NOT_A_NUMBER = re.compile(rb'"(\w{1,64})"\s*+:\s*+(NaN|-?Infinity)')


def invalid(param: str, message: str, code: str = "invalid_value") -> ApiError:
    return ApiError(400, message, code=code, param=param)


class Field(Generic[T]):
    """A parameter with its type and range. Null counts as absent."""

    def __init__(self, name: str, kind: Any, default: T, max_bytes: float = _MAX_FIELD_BYTES) -> None:
        _FIELD_NAMES.add(name)
        self.name = name
        self.default = default
        self.max_bytes = max_bytes
        self.decode = msgspec.json.Decoder(kind).decode


@lru_cache(maxsize=1)
def _splitter(names: int) -> "msgspec.json.Decoder[Struct]":
    """Takes out the fields that have been defined. It skips others, so that a million of them build nothing."""
    fields = [(name, Raw, _NULL) for name in sorted(_FIELD_NAMES)]
    return msgspec.json.Decoder(msgspec.defstruct("Body", fields))


def _split(body: bytes) -> Struct:
    splitter = _splitter(len(_FIELD_NAMES))
    try:
        return splitter.decode(body)
    except msgspec.DecodeError:
        fields = json_body.decode(splitter, body)
    # Refuse NaN and Infinity. The lenient decoder reads them as null, which would select the default.
    for match in _NOT_A_NUMBER.finditer(body):
        if (name := match[1].decode()) in _FIELD_NAMES and getattr(fields, name) == _NULL:
            raise invalid(name, f"Invalid `{name}`: {match[2].decode()} is not a JSON number.")
    return fields


class Body:
    def __init__(self, body: bytes) -> None:
        try:
            fields = msgspec.structs.asdict(_split(body))
        except (ValueError, RecursionError) as error:
            raise unreadable_body(error, body) from None
        self.raw: dict[str, Raw] = {name: raw for name, raw in fields.items() if raw is not _NULL and raw != _NULL}

    def __contains__(self, field: Field[Any]) -> bool:
        return field.name in self.raw

    def __getitem__(self, field: Field[T]) -> T:
        raw = self.raw.get(field.name)
        if raw is None:
            return field.default
        if len(raw) > field.max_bytes:
            raise invalid(field.name, f"`{field.name}` is over the limit of {field.max_bytes} bytes.")
        whole = _WHOLE_NUMBER.fullmatch(memoryview(raw))
        try:
            value: T = field.decode(whole[1] if whole else raw)
        except RecursionError:
            raise invalid(field.name, f"`{field.name}` is nested too deeply.") from None
        except (msgspec.DecodeError, UnicodeError) as error:
            cause = str(error).replace("`$", f"`{field.name}")[:300]
            raise invalid(field.name, f"Invalid `{field.name}`: {cause}") from None
        return value

    def get(self, field: Field[T], default: T) -> T:
        return self[field] if field.name in self.raw else default

    def size(self, field: Field[Any]) -> int:
        return len(self.raw.get(field.name, b""))
