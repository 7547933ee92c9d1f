"""Writes the grammar of a whole reply: any reasoning, and then tool calls or the answer.

The client's own schemas and grammars stay apart from these rules, so that they can neither break nor extend them.
"""

import json

from frontends.api.chunks import Json
from frontends.generation.answer_format import AnswerFormat
from frontends.generation.fields import invalid
from frontends.generation.schemas import call_schema, schema_part
from frontends.generation.text.markup import ARGUMENTS, ToolFormat
from frontends.generation.text.model import TextModel
from frontends.generation.text.parser import CallSyntax, ReasoningSyntax, ReplySyntax
from frontends.generation.tools import Function, ToolUse
from ipc.generation.messages import Grammar, GrammarPart

_MAX_UNLEARNT_CALLS = 4  # in a reply of a model whose template has no tools
_TERMINALS = {
    "TEXT": "/(?s:.*)/",
    "TEXT_BUT_NO_OBJECT": r"/\s*[^\s{](?s:.*)/",
    "SPACE": r"/[ \n]/",
    "BLANK_LINE": r"/\n{1,2}/",
}


def reply_grammar(
    model: TextModel, syntax: ReplySyntax, tools: ToolUse | None, answer: AnswerFormat | None
) -> Grammar | None:
    """None if the request leaves the model free."""
    if not (answer or (tools and (tools.is_forced or any(function.strict for function in tools.functions)))):
        return None
    writer = _GrammarWriter(model)
    replies = []
    if tools and syntax.calls:
        replies.append(writer.calls(syntax.calls, tools.functions))
    if tools and tools.is_forced:
        answer = None
    elif answer:
        replies.append(writer.part(answer.part))
    elif syntax.calls:
        replies.append(writer.text_or_later_calls(syntax.calls.format))
    reasoning = writer.reasoning(syntax.reasoning) if syntax.reasoning else ""
    rules = {"start": f"{reasoning} ({' | '.join(replies)})", **writer.rules, **_TERMINALS}
    text = "".join(f"{name}: {body}\n" for name, body in rules.items())
    return Grammar(answer.param if answer else "tools", text, tuple(writer.parts))


class _GrammarWriter:
    """Each method adds the rules and parts that it needs, and returns an expression in Lark."""

    def __init__(self, model: TextModel) -> None:
        self.rules: dict[str, str] = {}
        self.parts: list[GrammarPart] = []
        self._model = model

    def part(self, part: GrammarPart) -> str:
        self.parts.append(part)
        return f"@part{len(self.parts) - 1}"

    def reasoning(self, syntax: ReasoningSyntax) -> str:
        rest = f"{self._text_through(syntax.markers.closing, 'thought')} BLANK_LINE?"
        return rest if syntax.is_open else f"({self._marker(syntax.markers.opening)} {rest})?"

    def calls(self, syntax: CallSyntax, functions: list[Function]) -> str:
        form = syntax.format
        self.rules["opening"] = self._marker(form.opening)
        if form.closing:
            self.rules["closing"] = self._marker(form.closing)
        self.rules["call"] = " | ".join(self._call(form, function, syntax.is_forced) for function in functions)
        repeats = "*" if self._model.tool_format else f"{{0,{_MAX_UNLEARNT_CALLS - 1}}}"
        more = "" if syntax.is_single else f"({form.next_call}){repeats}"
        self.rules["calls"] = f"{form.first_call} {more} {form.ending}"
        return "opening? calls" if form.opening_is_optional else "opening calls"

    def text_or_later_calls(self, form: ToolFormat) -> str:
        if form.opening_is_optional:
            return "TEXT_BUT_NO_OBJECT"
        return f"TEXT | {self._text_through(form.opening, 'text_and_opening')} calls"

    def _call(self, form: ToolFormat, function: Function, is_forced: bool) -> str:
        schema = _arguments_schema(function) if is_forced or function.strict else {"type": "object"}
        lenient = not function.strict
        if form.name_first:
            arguments = self.part(schema_part(schema, lenient=lenient))
            return f"{_literal(function.name)} {self._marker(ARGUMENTS)} {arguments}"
        return self.part(schema_part(call_schema(function.name, form.arguments_key, schema), lenient=lenient))

    def _marker(self, marker: str) -> str:
        token = self._model.added_tokens.get(marker)
        return _literal(marker) if token is None else f"<[{token}]>"

    def _text_through(self, marker: str, rule: str) -> str:
        """Any text, up to and with the marker. The parser also takes a marker that is spelled out, so this does too."""
        self.rules[f"{rule}[lazy]"] = f"TEXT {_literal(marker)}"
        return f"({rule} | TEXT {self._marker(marker)})" if marker in self._model.added_tokens else rule


def _arguments_schema(function: Function) -> Json:
    """It shares its subschemas with the function, and `schemas` changes those. So render the prompt first."""
    schema: Json = {"type": "object", **(function.parameters or {"properties": {}})}
    if schema["type"] != "object":
        raise invalid("tools", f"Invalid `tools`: the `parameters` of {function.name!r} must have the type object.")
    return schema


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
