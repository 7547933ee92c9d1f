"""Prepares a client's JSON schema for llguidance."""

from collections.abc import Iterator
from typing import Any

import msgspec

from frontends.api.chunks import Json
from ipc.generation.messages import GrammarPart

# One space, or a new line with its indent. With no bound, a small model may write white space until its limit.
WHITESPACE = r" |\n[ \t]{0,32}"
_HOLDS_ONE = ("items", "additionalProperties")
_HOLDS_LIST = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_HOLDS_MAP = ("properties", "patternProperties", "$defs", "definitions")
_COMBINERS = {"anyOf", "oneOf", "allOf", "$ref"}
_ADMITS_MORE = {"additionalProperties", "patternProperties", "minProperties"}


def schema_part(schema: Json, whitespace: str = WHITESPACE, *, lenient: bool = False) -> GrammarPart:
    """`whitespace` is a regular expression. With `lenient`, keywords that llguidance lacks are ignored."""
    _close_objects(schema)
    spacing = {"whitespace_pattern": whitespace} if whitespace else {"whitespace_flexible": False}
    text = msgspec.json.encode({**schema, "x-guidance": {**spacing, "lenient": lenient}})
    return GrammarPart("json_schema", text.decode())


def call_schema(name: str, key: str, parameters: Json) -> Json:
    """The schema of `{"name": name, key: arguments}`."""
    for schema in _subschemas(parameters):
        reference = schema.get("$ref")
        if isinstance(reference, str) and (reference == "#" or reference.startswith("#/")):
            schema["$ref"] = f"#/properties/{key}{reference[1:]}"
    # An `$id` would make the arguments the root for their references again.
    arguments = {keyword: value for keyword, value in parameters.items() if keyword not in ("$id", "$schema")}
    return {"type": "object", "properties": {"name": {"const": name}, key: arguments}, "required": ["name", key]}


def _close_objects(root: Json) -> None:
    """Forbids the properties that an object's schema does not list, unless the schema asks for more.

    JSON Schema allows them by default, but a client that lists properties expects those, and a model that may invent
    more often never stops. What matches the closed schema also matches the client's.
    """
    schemas = list(_subschemas(root))
    if any(map(_is_intersection, schemas)):  # Each side of one would forbid the other side's properties.
        return
    for schema in schemas:
        listed = schema.get("properties")
        required = schema.get("required", [])
        if not (isinstance(listed, dict) and isinstance(required, list)) or _ADMITS_MORE & schema.keys():
            continue
        if all(isinstance(name, str) and name in listed for name in required):
            schema["additionalProperties"] = False


def _is_intersection(schema: Json) -> bool:
    combiners = _COMBINERS & schema.keys()
    all_of = schema.get("allOf")
    if len(combiners) > 1 or (isinstance(all_of, list) and len(all_of) > 1):
        return True
    return bool(combiners and {"properties", "required", "items", "prefixItems", *_ADMITS_MORE} & schema.keys())


def _subschemas(root: Json) -> Iterator[Json]:
    stack: list[Any] = [root]
    while stack:
        schema = stack.pop()
        if not isinstance(schema, dict):
            continue
        yield schema
        for keyword, value in schema.items():
            if keyword in _HOLDS_LIST and isinstance(value, list):
                stack += value
            elif keyword in _HOLDS_MAP and isinstance(value, dict):
                stack += value.values()
            elif keyword in _HOLDS_ONE:
                stack.append(value)
