"""Turns a tree of text into typed structs, with errors that give the place, the setting and what it takes."""

import math
import os
import re
from dataclasses import replace
from typing import Any, TypeVar

from msgspec import Struct, inspect

from fleet.schema.fields import SettingField, alternatives, describe_type, fields_of
from fleet.schema.secrets import expand_variables, looks_secret
from fleet.schema.shell import ShellSyntaxError, split_command
from fleet.schema.sizes import parse_size
from fleet.schema.tree import ConfigNode, SettingsError, nearest
from ipc.settings.kinds import Kind

S = TypeVar("S", bound=Struct)

_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_LISTED_SETTINGS = 12
_SETTING_NAME = re.compile(r"[a-z]{2,12}(_[a-z]{2,12}){1,3}|models?|expires|priority|limits?")
_INTEGER = re.compile(r"[-+]?[0-9]{1,19}")
_NUMBER = re.compile(r"[-+]?([0-9]+(_[0-9]+)*\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


def convert(node: ConfigNode, struct: type[S], name: str = "", variables: set[str] | None = None) -> S:
    """`name` is the struct's place, such as `engines[0]`. `variables` gains the names that secrets refer to."""
    variables = set() if variables is None else variables
    fields = fields_of(struct)
    values: dict[str, Any] = {}
    if isinstance(node.value, str) and (first := _shorthand(fields)):
        node = replace(node, value={first: node})
    if not isinstance(node.value, dict | None):
        raise node.error(f"{name or 'the file'} must be a map of `name: value` lines")
    seen: dict[str, ConfigNode] = {}
    for key, item in (node.value or {}).items():
        if key.startswith("x-"):  # a home for YAML anchors, as in Compose files
            continue
        field = fields.get(key.replace("-", "_"))
        if field is None:
            raise _unknown(key, item, fields, name)
        if field.name in seen:
            raise item.error(f"{key!r} is set twice; it is also at {seen[field.name].where}")
        seen[field.name] = item
        label = f"{name}.{field.name}".lstrip(".")
        if item.value is not None:
            values[field.name] = _value(item, field.type, label, field.kind, variables)
        elif field.kind == "secret":
            raise item.error(f"{label} has no value; remove the line to go without it")
    for field in fields.values():
        if field.required and field.name not in values:
            raise node.error(f"{name} needs `{field.name}`")
    try:
        return struct(**values)
    except ValueError as error:
        raise node.error(f"{name}: {error}" if name else str(error)) from None


def untyped(node: ConfigNode) -> Any:
    """Untyped data, by YAML 1.2's rules: `no` and `12:30` are text."""
    if isinstance(node.value, dict):
        return {key: untyped(item) for key, item in node.value.items()}
    if isinstance(node.value, list):
        return [untyped(item) for item in node.value]
    if node.value is None or node.quoted:
        return node.value
    if node.value.lower() in ("true", "false"):
        return node.value.lower() == "true"
    if _INTEGER.fullmatch(node.value) and abs(int(node.value)) < 2**63:
        return int(node.value)
    return float(node.value) if _NUMBER.fullmatch(node.value) else node.value


def _shorthand(fields: dict[str, SettingField]) -> str | None:
    """A bare value stands for a struct's only required field, or for its `url`."""
    required = [name for name, field in fields.items() if field.required]
    return required[0] if len(required) == 1 else "url" if "url" in fields else None


def _unknown(key: str, item: ConfigNode, fields: dict[str, SettingField], name: str) -> SettingsError:
    sections = {section: fields_of(field.section) for section, field in fields.items() if field.section}
    nested = {inner: f"{section}.{inner}" for section, members in sections.items() for inner in members}
    spelt = key.strip().lower().replace("-", "_")
    match = spelt if spelt in nested and spelt not in fields else nearest(spelt, fields) or nearest(spelt, nested)
    if match:
        hint = f"did you mean {match if match in fields else nested[match]!r}?"
    else:
        few = len(fields) <= _LISTED_SETTINGS
        hint = f"the settings here are {', '.join(fields)}" if few else "docs/reference/settings.md lists the settings"
    # `api_key:secret`, with its space missing, is a key to YAML.
    shown = re.sub(r"([:= ]).+", r"\1...", key)[:60]
    # In an entry of `api_keys`, the text may be the secret, put in a name's place.
    may_be_secret = "key" in fields and not match and not _SETTING_NAME.fullmatch(key)
    shown = "" if may_be_secret else f" {shown!r}"
    return item.error(f"unknown setting{shown}{f' in {name}' if name else ''}; {hint}")


def _value(node: ConfigNode, type_: inspect.Type, label: str, kind: Kind, variables: set[str]) -> Any:
    members = alternatives(type_)
    if isinstance(members[0], inspect.AnyType):
        return untyped(node)
    if kind == "command" and isinstance(node.value, str):
        try:
            node = node.with_data(split_command(node.value, folded=node.folded))
        except ShellSyntaxError as error:
            raise node.error(f"{label} {error}") from None
    if kind == "size":
        if isinstance(node.value, str) and (size := parse_size(node.value)):
            return size
        raise node.error(f"{label} must be a size with its unit, such as 8GiB or 500MB")
    is_secret = kind in ("secret", "url_with_secret")
    for member in members:
        if (value := _structured(node, member, label, kind, variables)) is not None:
            return value
        if isinstance(node.value, str):
            text = expand_variables(node.value, node, label, variables) if is_secret else node.value
            if (value := _scalar(text, member)) is not None:
                return _path(node, value, label) if kind == "path" else value
    if isinstance(node.value, str):
        found = "" if is_secret else f", not {node.value[:80]!r}"
    else:
        found = ", not a map" if isinstance(node.value, dict) else ", not a list" if node.value else ", not empty"
    raise node.error(f"{label} must be {describe_type(type_)}{found}")


def _structured(node: ConfigNode, type_: inspect.Type, label: str, kind: Kind, variables: set[str]) -> Any:
    """Converts to a struct, a map or a list. None when the type is none of those, or the node does not fit."""
    if isinstance(type_, inspect.StructType) and node.value is not None:
        return convert(node, type_.cls, label, variables)
    if isinstance(type_, inspect.DictType) and isinstance(node.value, dict):
        entries = {}
        for key, item in node.value.items():
            typed_key = _value(replace(item, value=key), type_.key_type, f"a key of {label}", "plain", variables)
            item_kind: Kind = "secret" if kind == "environment" and looks_secret(key) else "plain"
            entries[typed_key] = _value(item, type_.value_type, f"{label}.{key}", item_kind, variables)
        return entries
    if isinstance(type_, inspect.CollectionType) and node.value is not None:
        items = node.value if isinstance(node.value, list) else [node]
        if len(items) >= (type_.min_length or 0):
            item_kind = "plain" if kind == "command" else kind
            values = [
                _value(item, type_.item_type, f"{label}[{index}]", item_kind, variables)
                for index, item in enumerate(items)
            ]
            return values if isinstance(type_, inspect.ListType) else tuple(values)
    return None


def _scalar(text: str, type_: inspect.Type) -> Any:
    """None when the text is not of that type."""
    word = text.strip().lower()
    match type_:
        case inspect.StrType():
            fits = len(text) >= (type_.min_length or 0) and (not type_.pattern or re.fullmatch(type_.pattern, text))
            return text if fits and not re.search(r"[\0\ud800-\udfff]", text) else None
        case inspect.BoolType():
            return _BOOLEANS.get(word)
        case inspect.LiteralType():
            return next((value for value in type_.values if str(value).lower() == word), None)
        case inspect.IntType() | inspect.FloatType() if _NUMBER.fullmatch(word):
            number: float = int(word) if _INTEGER.fullmatch(word) else float(word)
            if not math.isfinite(number) or abs(number) >= 2**63 or not _within(number, type_):
                return None
            if isinstance(type_, inspect.FloatType):
                return float(number)
            # "8.000" is eight thousand to some and eight to others.
            return int(number) if number == int(number) and not re.fullmatch(r".*\.[0-9]{3}", word) else None
    return None


def _within(number: float, type_: inspect.IntType | inspect.FloatType) -> bool:
    return (
        (type_.gt is None or number > type_.gt)
        and (type_.ge is None or number >= type_.ge)
        and (type_.lt is None or number < type_.lt)
        and (type_.le is None or number <= type_.le)
    )


def _path(node: ConfigNode, text: str, label: str) -> str:
    if not text.strip():
        raise node.error(f"{label} must be a path, not empty")
    return os.path.normpath(node.base / os.path.expanduser(text))
