"""Splits a command's text into words, by a POSIX shell's rules for quotes, comments and continuation lines.

Nothing is expanded, and a line break is a space. `shlex` is not used because it has no continuation lines, and takes
the `#` in `a#b` for a comment.
"""

import re

_PIECE = r"""'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^ \t\r\n'"\\]"""
_TOKEN = re.compile(
    rf"(?:[ \t\r\n]|\\\n|\\\Z)+|(?P<comment>#[^\n]*)|(?P<word>(?:{_PIECE})+)|(?P<open_quote>.)", re.DOTALL
)
_OPERATOR = re.compile(r"\|\|?|&&?|;|<|[12&]?>>?(&[12]|/.*)?")
_ASSIGNMENT = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)=")


class ShellSyntaxError(ValueError):
    """The message completes a sentence that starts with the setting's name."""


def split_command(text: str, *, folded: bool = False) -> list[str]:
    """`folded` says that YAML has joined the text's lines, so that the end of a comment is no longer known."""
    words: list[str] = []
    for token in _TOKEN.finditer(text):
        word = token["word"] or ""
        if token["open_quote"]:
            raise ShellSyntaxError("has a quote that is not closed")
        if folded and (token["comment"] or word.startswith("\\ ")):
            raise ShellSyntaxError("has a comment or a `\\` on lines that YAML joins; write it as `command: |`")
        if word == "\\ ":
            raise ShellSyntaxError("has a space after a `\\`; remove it to continue the line")
        if _OPERATOR.fullmatch(word):
            raise ShellSyntaxError(f"has the operator {word}, but no shell runs it; quote that, or use `sh -c`")
        if not words and (assignment := _ASSIGNMENT.match(word)):
            raise ShellSyntaxError(f"starts by setting {assignment[1]}, but no shell runs it; put that under `env`")
        if word:
            words.append("".join(map(_unquote, re.findall(_PIECE, word, re.DOTALL))))
    return words


def _unquote(piece: str) -> str:
    if piece[0] == "'":
        return piece[1:-1]
    if piece[0] == '"':
        return re.sub(r'\\(?:\n|([$`"\\]))', r"\1", piece[1:-1])
    return "" if piece == "\\\n" else piece[-1]
