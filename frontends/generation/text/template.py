"""Chat templates. They come with a model, so they run in a sandbox, with the helpers that transformers gives them."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

# Ends in a space, to show whether the template trims the message.
_CONTINUE_HERE = "FLEET_CONTINUES_HERE "


class TemplateError(ValueError):
    """The template is broken, or broke on this conversation."""


class TemplateRefusal(TemplateError):
    """The template itself turned the conversation down."""


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's text for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _refuse(message: object) -> NoReturn:
    raise TemplateRefusal(str(message))


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise TemplateError(f"line {error.lineno}: {error.message}") from None
        self._defaults = {"tools": None, "documents": None, **special_tokens}
        self.source = source

    def render(
        self,
        messages: list[dict[str, Any]],
        variables: Mapping[str, Any],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> str:
        if "developer" not in self.source:  # OpenAI's newer name for the system role
            messages = [{**m, "role": "system"} if m["role"] == "developer" else m for m in messages]
        if continue_final_message:
            messages = [*messages[:-1], {**messages[-1], "content": messages[-1]["content"] + _CONTINUE_HERE}]
        context = {**self._defaults, **variables, "messages": messages, "add_generation_prompt": add_generation_prompt}
        try:
            text = self._template.render(context)
        except TemplateRefusal:
            raise
        except Exception as error:  # A template is a program, and can raise anything.
            raise TemplateError(f"{type(error).__name__}: {error}") from None
        if not continue_final_message:
            return text
        before, found, after = text.rpartition(_CONTINUE_HERE.rstrip())
        if not found:
            raise TemplateRefusal("it leaves out the final message, which therefore cannot be continued")
        return before if after.startswith(" ") else before.rstrip()
