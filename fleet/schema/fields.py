"""What a struct's fields mean as settings. A field with a description is one; its name says how it is handled."""

import builtins
import functools
import re
from typing import Any, NamedTuple

from msgspec import NODEFAULT, Struct, inspect

_PATH = re.compile(r".*_(file|dir)|tls_cert|tls_key")
SECRET_WORDS = "key|keys|token|secret|password|headers"
_SECRET = re.compile(rf"(.*[_-])?({SECRET_WORDS})", re.IGNORECASE)


class SettingField(NamedTuple):
    """A struct's field, as a setting."""

    name: str
    type: inspect.Type
    description: str
    default: Any  # `NODEFAULT` when it is required

    @property
    def required(self) -> bool:
        return self.default is NODEFAULT

    @property
    def section(self) -> builtins.type[Struct] | None:
        return self.type.cls if isinstance(self.type, inspect.StructType) else None


def is_path(name: str) -> bool:
    return bool(_PATH.fullmatch(name))


def is_secret(name: str) -> bool:
    return bool(_SECRET.fullmatch(name)) and not is_path(name)


def unwrap(kind: inspect.Type) -> inspect.Type:
    return unwrap(kind.type) if isinstance(kind, inspect.Metadata) else kind


def alternatives(kind: inspect.Type) -> list[inspect.Type]:
    """The types that a value may have, None aside."""
    kind = unwrap(kind)
    members = [unwrap(member) for member in kind.types] if isinstance(kind, inspect.UnionType) else [kind]
    return [member for member in members if not isinstance(member, inspect.NoneType)]


@functools.cache
def fields_of(struct: type[Struct]) -> dict[str, SettingField]:
    """A struct with no descriptions at all is a plain value, and all of its fields can be set."""
    info = inspect.type_info(struct)
    assert isinstance(info, inspect.StructType)
    fields = {}
    for field in info.fields:
        schema = field.type.extra_json_schema if isinstance(field.type, inspect.Metadata) else None
        default = field.default if field.default_factory is NODEFAULT else field.default_factory()
        fields[field.name] = SettingField(
            field.name, unwrap(field.type), (schema or {}).get("description", ""), default
        )
    return {name: field for name, field in fields.items() if field.description} or fields


def describe_type(kind: inspect.Type) -> str:
    """A type in an operator's words."""
    kind = unwrap(kind)
    match kind:
        case inspect.UnionType():
            return " or ".join(describe_type(member) for member in alternatives(kind))
        case inspect.BoolType():
            return "true or false"
        case inspect.IntType() | inspect.FloatType():
            return ("a whole number" if isinstance(kind, inspect.IntType) else "a number") + _range(kind)
        case inspect.LiteralType():
            return "one of " + ", ".join(str(value) for value in kind.values)
        case inspect.StrType():
            return f"text that matches {kind.pattern}" if kind.pattern else "text"
        case inspect.CollectionType():
            return "a list"
        case inspect.DictType() | inspect.StructType():
            return "a map"
    return "any value"


def _range(kind: inspect.IntType | inspect.FloatType) -> str:
    if kind.ge is not None and kind.le is not None:
        return f" from {kind.ge} to {kind.le}"
    limits = {"above": kind.gt, "at least": kind.ge, "below": kind.lt, "at most": kind.le}
    stated = " and ".join(f"{words} {limit}" for words, limit in limits.items() if limit is not None)
    return f", {stated}" if stated else ""
