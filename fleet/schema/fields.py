"""What a struct's fields mean as settings. A field is a setting if it has a description."""

import builtins
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec import NODEFAULT, Struct, inspect

from ipc.settings.kinds import Kind


class SettingField(NamedTuple):
    """A struct's field, as a setting."""

    name: str
    type: inspect.Type
    description: str
    default: Any  # `NODEFAULT` when it is required
    kind: Kind

    @property
    def required(self) -> bool:
        return self.default is NODEFAULT

    @property
    def section(self) -> builtins.type[Struct] | None:
        return self.type.cls if isinstance(self.type, inspect.StructType) else None


def unwrap(type_: inspect.Type) -> inspect.Type:
    return unwrap(type_.type) if isinstance(type_, inspect.Metadata) else type_


def alternatives(type_: inspect.Type) -> list[inspect.Type]:
    """The types that a value may have, None aside."""
    type_ = unwrap(type_)
    members = [unwrap(member) for member in type_.types] if isinstance(type_, inspect.UnionType) else [type_]
    return [member for member in members if not isinstance(member, inspect.NoneType)]


@functools.cache
def fields_of(struct: type[Struct]) -> dict[str, SettingField]:
    """A struct with no descriptions at all is a plain value, and all of its fields can be set."""
    info = inspect.type_info(struct)
    assert isinstance(info, inspect.StructType)
    fields = {}
    for field in info.fields:
        meta = field.type if isinstance(field.type, inspect.Metadata) else inspect.Metadata(field.type)
        fields[field.name] = SettingField(
            name=field.name,
            type=unwrap(field.type),
            description=(meta.extra_json_schema or {}).get("description", ""),
            default=field.default if field.default_factory is NODEFAULT else field.default_factory(),
            kind=(meta.extra or {}).get("kind", "plain"),
        )
    return {name: field for name, field in fields.items() if field.description} or fields


def paths_in(value: object) -> Iterator[str]:
    """The value of every path setting in a struct, its sections and its lists of entries."""
    if isinstance(value, tuple):
        for item in value:
            yield from paths_in(item)
    elif isinstance(value, Struct):
        for field in fields_of(type(value)).values():
            item = getattr(value, field.name)
            yield from [item] if item and field.kind == "path" else paths_in(item)


def describe_type(type_: inspect.Type) -> str:
    """A type in an operator's words."""
    type_ = unwrap(type_)
    match type_:
        case inspect.UnionType():
            return " or ".join(describe_type(member) for member in alternatives(type_))
        case inspect.BoolType():
            return "true or false"
        case inspect.IntType() | inspect.FloatType():
            return ("a whole number" if isinstance(type_, inspect.IntType) else "a number") + _range(type_)
        case inspect.LiteralType():
            return "one of " + ", ".join(str(value) for value in type_.values)
        case inspect.StrType():
            return f"text that matches {type_.pattern}" if type_.pattern else "text"
        case inspect.CollectionType():
            return "a list"
        case inspect.DictType() | inspect.StructType():
            return "a map"
    return "any value"


def _range(type_: inspect.IntType | inspect.FloatType) -> str:
    if type_.ge is not None and type_.le is not None:
        return f" from {type_.ge} to {type_.le}"
    limits = {"above": type_.gt, "at least": type_.ge, "below": type_.lt, "at most": type_.le}
    stated = " and ".join(f"{words} {limit}" for words, limit in limits.items() if limit is not None)
    return f", {stated}" if stated else ""
