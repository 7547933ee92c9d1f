"""A request's JSON body, read one field at a time, so that an error can name its field."""

from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Raw

from frontends.errors import ApiError

T = TypeVar("T")
_decode_object = msgspec.json.Decoder(dict[str, Raw]).decode


def invalid(param: str, message: str, code: str = "invalid_value") -> ApiError:
    return ApiError(400, message, code=code, param=param)


class Field(Generic[T]):
    """A parameter with its type and range. Null counts as absent."""

    def __init__(self, name: str, kind: Any, default: T) -> None:
        self.name = name
        self.default = default
        self.decode = msgspec.json.Decoder(kind).decode


class Body:
    def __init__(self, body: bytes) -> None:
        try:
            self.raw = {name: raw for name, raw in _decode_object(body).items() if len(raw) != 4 or raw != _NULL}
        except RecursionError:
            raise ApiError(400, "The body's JSON is nested too deeply.", code="invalid_json") from None
        except (msgspec.DecodeError, UnicodeError) as error:
            raise ApiError(400, f"The body must be a JSON object: {error}", code="invalid_json") from None

    def __contains__(self, field: Field[Any]) -> bool:
        return field.name in self.raw

    def __getitem__(self, field: Field[T]) -> T:
        raw = self.raw.get(field.name)
        if raw is None:
            return field.default
        try:
            value: T = field.decode(raw)
        except RecursionError:
            raise invalid(field.name, f"`{field.name}` is nested too deeply.") from None
        except (msgspec.DecodeError, UnicodeError) as error:
            cause = str(error).replace("`$", f"`{field.name}")[:300]
            raise invalid(field.name, f"Invalid `{field.name}`: {cause}") from None
        return value

    def size(self, field: Field[Any]) -> int:
        return len(self.raw.get(field.name, b""))


_NULL = Raw(b"null")
