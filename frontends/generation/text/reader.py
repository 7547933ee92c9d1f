"""Reads a text that is still arriving.

A method that may need more text is a generator, which yields until the text is there or has ended. So a parser that
calls them with `yield from` reads from top to bottom, and gives the same result however the text is cut.
"""

from collections.abc import Callable, Generator
from typing import TypeVar

from frontends.generation.text.stops import overlap

T = TypeVar("T")
Waiting = Generator[None, None, T]
Emit = Callable[[str], None]


class TextReader:
    __slots__ = ("text", "ended", "taken")

    def __init__(self) -> None:
        self.text = ""  # has arrived, and has not been taken
        self.ended = False
        self.taken: list[str] = []  # since the caller last cleared it

    def take(self, length: int) -> str:
        piece = self.text[:length]
        self.text = self.text[length:]
        self.taken.append(piece)
        return piece

    def peek(self) -> Waiting[str]:
        """The next character that is not white space, or "" at the end."""
        while not (self.text.strip() or self.ended):
            yield
        return self.text.lstrip()[:1]

    def skip_space(self) -> Waiting[None]:
        yield from self.peek()
        self.take(len(self.text) - len(self.text.lstrip()))

    def skip_newline(self) -> Waiting[None]:
        while not (self.text or self.ended):
            yield
        if self.text.startswith("\n"):
            self.take(1)

    def skip(self, expected: str) -> Waiting[bool]:
        """Takes `expected` and any white space before it. Takes nothing if something else comes."""
        while not (rest := self.text.lstrip()).startswith(expected):
            if self.ended or not expected.startswith(rest):
                return False
            yield
        self.take(len(self.text) - len(rest) + len(expected))
        return True

    def until(self, marker: str, emit: Emit) -> Waiting[bool]:
        """Takes the text up to the marker or the end, except for the white space before it. True at the marker."""
        while True:
            at = self.text.find(marker)
            held = 0 if self.ended else overlap(self.text, marker, 0)
            safe = at if at >= 0 else len(self.text) - held
            emit(self.take(len(self.text[:safe].rstrip())))
            if at >= 0 or self.ended:
                return at >= 0
            yield

    def word(self, delimiters: str) -> Waiting[str]:
        """Takes the characters up to white space, a delimiter or the end."""
        yield from self.skip_space()
        length = 0
        while True:
            while length == len(self.text) and not self.ended:
                yield
            if length == len(self.text) or self.text[length].isspace() or self.text[length] in delimiters:
                return self.take(length)
            length += 1

    def json_value(self, emit: Emit) -> Waiting[bool]:
        """Takes one JSON value, and returns whether it is whole. Only its quotes and brackets are checked."""
        if (yield from self.peek()) not in ('"', "{", "["):
            scalar = yield from self.word(",}]<")
            emit(scalar)
            return bool(scalar)
        yield from self.skip_space()
        depth = 0
        in_string = is_escaped = False
        while True:
            for at, character in enumerate(self.text):
                if is_escaped:
                    is_escaped = False
                elif in_string:
                    is_escaped = character == "\\"
                    in_string = character != '"'
                elif character == "<":  # A closing marker has come too early.
                    emit(self.take(at))
                    return False
                else:
                    in_string = character == '"'
                    depth += (character in "{[") - (character in "}]")
                if not (depth or in_string):
                    emit(self.take(at + 1))
                    return True
            emit(self.take(len(self.text)))
            if self.ended:
                return False
            yield
