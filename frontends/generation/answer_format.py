"""What a request demands of its answer, under OpenAI's and vLLM's names."""

from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from frontends.api.chunks import Json
from frontends.generation.fields import Body, Field, invalid
from frontends.generation.schemas import WHITESPACE, schema_part
from ipc.generation.messages import GrammarPart


class _JsonSchema(Struct):
    schema: Json | None = None


class _ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _JsonSchema | None = None


class _StructuredOutputs(Struct):
    json: Json | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: str | None = None
    structural_tag: str | None = None
    disable_any_whitespace: bool | None = None
    whitespace_pattern: str | None = None


_RESPONSE_FORMAT = Field("response_format", _ResponseFormat, _ResponseFormat())
_STRUCTURED_OUTPUTS = Field("structured_outputs", _StructuredOutputs, _StructuredOutputs())
_GUIDED_JSON = Field[Json | str]("guided_json", Json | str, "")
_GUIDED_REGEX = Field("guided_regex", str, "")
_GUIDED_CHOICE = Field[list[str]]("guided_choice", list[str], [])
_GUIDED_GRAMMAR = Field("guided_grammar", str, "")
_GUIDED_WHITESPACE = Field("guided_whitespace_pattern", str, "")
_ANY_OBJECT = {"type": "object"}


class AnswerFormat(NamedTuple):
    param: str
    part: GrammarPart


def read_answer_format(body: Body) -> AnswerFormat | None:
    """None for free text."""
    found = list(_formats(body))
    if len(found) > 1:
        first, second = (each.param for each in found[:2])
        raise invalid(second, f"The answer can have one constraint, and has one in `{first}` and one in `{second}`.")
    return found[0] if found else None


def _formats(body: Body) -> Iterator[AnswerFormat]:
    options = body[_STRUCTURED_OUTPUTS]
    if options.structural_tag:
        message = "`structured_outputs.structural_tag` is not supported by this model's engine. Use `tools`."
        raise invalid("structured_outputs", message, "unsupported_parameter")
    whitespace = options.whitespace_pattern or body[_GUIDED_WHITESPACE] or WHITESPACE
    if options.disable_any_whitespace:
        whitespace = ""
    schemas = (
        ("response_format", _response_schema(body[_RESPONSE_FORMAT])),
        ("structured_outputs", options.json),
        ("structured_outputs", _ANY_OBJECT if options.json_object else None),
        ("guided_json", body[_GUIDED_JSON] or None),
    )
    for param, schema in schemas:
        if schema is not None:
            yield AnswerFormat(param, schema_part(_as_object(schema, param), whitespace))
    for param, regex in (("structured_outputs", options.regex), ("guided_regex", body[_GUIDED_REGEX] or None)):
        if regex is not None:
            yield AnswerFormat(param, GrammarPart("regex", regex))
    for param, choices in (("structured_outputs", options.choice), ("guided_choice", body[_GUIDED_CHOICE])):
        if choices:
            yield AnswerFormat(param, GrammarPart("choice", msgspec.json.encode(choices).decode()))
    for param, grammar in (("structured_outputs", options.grammar), ("guided_grammar", body[_GUIDED_GRAMMAR] or None)):
        if grammar is not None:
            yield AnswerFormat(param, GrammarPart("grammar", grammar))


def _response_schema(given: _ResponseFormat) -> Json | None:
    if given.type != "json_schema":
        return _ANY_OBJECT if given.type == "json_object" else None
    if given.json_schema is None or given.json_schema.schema is None:
        message = "`response_format.json_schema.schema` is required."
        raise invalid("response_format", message, "missing_required_parameter")
    return given.json_schema.schema


def _as_object(schema: Json | str, param: str) -> Json:
    if isinstance(schema, dict):
        return schema
    try:
        return msgspec.json.decode(schema, type=Json)
    except (ValueError, RecursionError) as error:
        raise invalid(param, f"Invalid `{param}`: its text is not a JSON object ({str(error)[:200]}).") from None
