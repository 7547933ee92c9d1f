"""Splits a reply into reasoning, content and tool calls, as it arrives.

Only a grammar makes a model keep to its format, so the parser takes what it can. What turns out not to be a call is
content. A call is announced once its name is known, and its arguments then pass on as the model writes them.
"""

import secrets
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from frontends.generation.text.markup import ARGUMENTS, CALL_ID, ReasoningMarkers, ToolFormat
from frontends.generation.text.reader import TextReader, Waiting

SHORT_ID_CHARS = 9
_ARGUMENT_KEYS = ("arguments", "parameters")
_CALL_KEYS = ("name", "type", *_ARGUMENT_KEYS)


class ReasoningSyntax(NamedTuple):
    markers: ReasoningMarkers
    is_open: bool  # The prompt has opened the reasoning. Otherwise the reply may begin by doing so.
    is_shown: bool = True


class CallSyntax(NamedTuple):
    format: ToolFormat
    names: frozenset[str]
    is_forced: bool  # The reply has no content.
    is_single: bool  # A second call ends the reply.
    only_at_start: bool  # A reply that begins with content is content throughout.


class ReplySyntax(NamedTuple):
    """What a reply may hold besides content."""

    reasoning: ReasoningSyntax | None
    calls: CallSyntax | None

    @property
    def markers(self) -> frozenset[str]:
        """The parser must see these even where they are special tokens."""
        reasoning = self.reasoning.markers if self.reasoning else ()
        return frozenset((*reasoning, *(self.calls.format.markers if self.calls else ())))


@dataclass(slots=True)
class CallPart:
    """The start of a call, or with no id, more of its arguments."""

    index: int
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)


class ReplyParts:
    """What has been parsed, and not yet sent."""

    def __init__(self, syntax: ReplySyntax) -> None:
        self.reasoning: list[str] = []
        self.content: list[str] = []
        self.calls: list[CallPart] = []
        self.is_reasoning = bool(syntax.reasoning and syntax.reasoning.is_open)
        self.call_count = 0
        self.last_call_is_whole = False
        self.has_extra_call = False  # The model has begun a call beyond the one allowed, and the rest is dropped.
        self._shows_reasoning = bool(syntax.reasoning and syntax.reasoning.is_shown)
        self._shows_content = not (syntax.calls and syntax.calls.is_forced)

    def mark_sent(self) -> None:
        self.reasoning.clear()
        self.content.clear()
        self.calls.clear()

    def add_reasoning(self, text: str) -> None:
        if text and self._shows_reasoning:
            self.reasoning.append(text)

    def add_content(self, text: str) -> None:
        if text and self._shows_content and not self.has_extra_call:
            self.content.append(text)

    def start_call(self, name: str, syntax: CallSyntax) -> None:
        if syntax.is_single and self.call_count:
            self.has_extra_call = True
            return
        random = secrets.token_hex(12)
        call_id = random[:SHORT_ID_CHARS] if syntax.format.short_ids else f"call_{random}"
        self.calls.append(CallPart(self.call_count, call_id, name))
        self.call_count += 1
        self.last_call_is_whole = False

    def add_arguments(self, text: str) -> None:
        if text and not self.has_extra_call:
            if not self.calls:
                self.calls.append(CallPart(self.call_count - 1))
            self.calls[-1].arguments.append(text)


class ReplyParser:
    """The steps are functions rather than methods, so that the running generator makes no reference cycle."""

    def __init__(self, syntax: ReplySyntax, parts: ReplyParts) -> None:
        self._reader = TextReader()
        self._steps = _reply(self._reader, parts, syntax)

    def feed(self, text: str, *, is_last: bool = False) -> None:
        self._reader.text += text
        self._reader.ended = is_last
        next(self._steps, None)


def _reply(reader: TextReader, parts: ReplyParts, syntax: ReplySyntax) -> Waiting[None]:
    if syntax.reasoning:
        yield from _reasoning(reader, parts, syntax.reasoning)
    if syntax.calls:
        yield from _content_and_calls(reader, parts, syntax.calls)
    while True:
        parts.add_content(reader.text)
        reader.text = ""
        yield


def _reasoning(reader: TextReader, parts: ReplyParts, syntax: ReasoningSyntax) -> Waiting[None]:
    opening, closing = syntax.markers
    if not ((yield from reader.skip(opening)) or syntax.is_open):
        return
    parts.is_reasoning = True
    yield from reader.skip_space()
    if not (yield from reader.until(closing, parts.add_reasoning)):
        yield from reader.skip_space()
        return
    yield from reader.skip(closing)
    parts.is_reasoning = False
    # Templates put a blank line before the answer. Further white space may belong to the answer's grammar.
    yield from reader.skip_newline()
    yield from reader.skip_newline()


def _content_and_calls(reader: TextReader, parts: ReplyParts, syntax: CallSyntax) -> Waiting[None]:
    yield from _calls(reader, parts, syntax)
    if syntax.only_at_start and not parts.call_count:
        return
    while (yield from reader.until(syntax.format.opening, parts.add_content)):
        yield from _calls(reader, parts, syntax)
    if parts.call_count:
        yield from reader.skip_space()


def _calls(reader: TextReader, parts: ReplyParts, syntax: CallSyntax) -> Waiting[None]:
    """Reads the calls after one opening, if any come here."""
    form = syntax.format
    reader.taken.clear()
    has_opening = yield from reader.skip(form.opening)
    if not (has_opening or form.opening_is_optional):
        return
    if form.name_first and (yield from reader.peek()) != "[":
        if not (yield from _named_call(reader, parts, syntax)):
            parts.add_content("".join(reader.taken))
        return
    is_list = has_opening and (yield from reader.skip("["))
    while (yield from _object_call(reader, parts, syntax, is_marked=has_opening)):
        reader.taken.clear()
        if not ((yield from reader.skip(",")) or (yield from reader.skip(";"))):
            if is_list:
                yield from reader.skip("]")
            if form.closing:
                yield from reader.skip(form.closing)
            return
    parts.add_content("".join(reader.taken))


def _named_call(reader: TextReader, parts: ReplyParts, syntax: CallSyntax) -> Waiting[bool]:
    name = yield from reader.word("[{")
    if (yield from reader.skip(CALL_ID)):
        yield from reader.word("[{")
    yield from reader.skip(ARGUMENTS)
    if not name or (yield from reader.peek()) != "{":
        return False
    parts.start_call(name, syntax)
    parts.last_call_is_whole = yield from reader.json_value(parts.add_arguments)
    return True


def _object_call(reader: TextReader, parts: ReplyParts, syntax: CallSyntax, is_marked: bool) -> Waiting[bool]:
    """Returns whether it was a call. With no marker before it, an object is one only if it names one of the tools."""
    if not (yield from reader.skip("{")):
        return False
    name = ""
    arguments: str | None = None  # those that could not be passed on as they came
    has_started = False
    while (yield from reader.peek()) == '"':
        key = _decode((yield from _json_text(reader)))
        if not (yield from reader.skip(":")) or not (is_marked or has_started or key in _CALL_KEYS):
            return has_started
        if key in _ARGUMENT_KEYS and name and not has_started and (yield from reader.peek()) == "{":
            has_started = True
            parts.start_call(name, syntax)
            parts.last_call_is_whole = yield from reader.json_value(parts.add_arguments)
        elif not (text := (yield from _json_text(reader))):
            return has_started
        elif key in _ARGUMENT_KEYS:
            arguments = text
        elif key == "name" and not name:
            given = _decode(text)
            if not (isinstance(given, str) and (is_marked or given in syntax.names)):
                return False
            name = given
        yield from reader.skip(",")
    is_closed = yield from reader.skip("}")
    if has_started or not (name and is_closed):
        return has_started
    parts.start_call(name, syntax)
    parts.add_arguments(_as_object(arguments))
    parts.last_call_is_whole = True
    return True


def _json_text(reader: TextReader) -> Waiting[str]:
    """The next JSON value as it is written, or "" if it is not whole."""
    pieces: list[str] = []
    is_whole = yield from reader.json_value(pieces.append)
    return "".join(pieces) if is_whole else ""


def _as_object(arguments: str | None) -> str:
    """Some models leave empty arguments out, and some put the arguments' JSON into a string."""
    if arguments is None or arguments == "null":
        return "{}"
    inner = _decode(arguments)
    return inner if isinstance(inner, str) else arguments


def _decode(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return None
