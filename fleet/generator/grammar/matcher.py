"""The calls into llguidance."""

import json
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark
from msgspec import Struct

from fleet.generator.fetch import TOKENIZER
from fleet.generator.sampling import GrammarError, TokenMask
from ipc.generation.messages import Grammar, GrammarPart

# With forcing, llguidance expands all the text that a grammar dictates in one step, at a cost that has no limit.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
_LIMITS = LLParserLimits(verbose_errors=False)
_MAX_ERROR_CHARS = 300


class _AddedToken(Struct):
    id: int
    special: bool = False


class _TokenizerFile(Struct):
    added_tokens: list[_AddedToken] = []


def load_tokenizer(directory: Path, vocab_size: int) -> LLTokenizer:
    """Raises `GrammarError` for a tokenizer that llguidance cannot use. It holds the interpreter's lock throughout."""
    try:
        text = (directory / TOKENIZER).read_text(encoding="utf-8")
        added = msgspec.json.decode(text, type=_TokenizerFile).added_tokens
        special = [token.id for token in added if token.special]
        if not special:
            raise ValueError("it has no special token")
        # Any special token serves as llguidance's end token, because each request brings its own stop tokens.
        return LLTokenizer(text, n_vocab=max(vocab_size, *(token.id + 1 for token in added)), eos_token=special[0])
    except (OSError, ValueError) as error:
        raise GrammarError(f"this model's tokenizer cannot be used with grammars: {_brief(str(error))}") from None


def translate(grammar: Grammar) -> str:
    """The grammar in llguidance's own format. Raises `GrammarError`."""
    parts = [{"name": f"part{index}", **_translate_part(part)} for index, part in enumerate(grammar.parts)]
    return msgspec.json.encode({"grammars": [{"lark_grammar": _OPTIONS + grammar.rules}, *parts]}).decode()


def _translate_part(part: GrammarPart) -> dict[str, object]:
    if part.syntax == "json_schema":
        return {"json_schema": msgspec.Raw(part.text)}
    if part.syntax == "regex":
        # Digits and word characters are ASCII, as they are in a JSON schema's `pattern`.
        return {"lark_grammar": f"start: /{regex_to_lark(part.text, 'dw')}/"}
    if part.syntax == "choice":
        choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in json.loads(part.text))
        return {"lark_grammar": f"start: CHOICE\nCHOICE: {choices}"}
    try:
        return {"lark_grammar": any_to_lark(part.text)}
    except Exception as error:  # The converter raises nothing narrower.
        raise GrammarError(f"it is neither GBNF nor Lark with a `start` rule: {_brief(str(error))}") from None


class CompiledGrammar:
    """Compiling takes as much time, memory and stack as the grammar demands, so `checker` tries a grammar first."""

    def __init__(self, tokenizer: LLTokenizer, source: str) -> None:
        """Raises `GrammarError`."""
        self.end_token = tokenizer.eos_token
        self.matcher = LLMatcher(tokenizer, source, log_level=0, limits=_LIMITS)
        # The first mask shows whether any text matches, and builds lexer states that every copy then starts with.
        self.matcher.compute_logit_bias()
        _raise_on_error(self.matcher)


class GrammarMatcher:
    """One sequence's place in a grammar. It depends only on the output so far, so any generator can rebuild it.

    All work waits for `next_tokens`, which only the engine's thread calls.
    """

    def __init__(self, grammar: CompiledGrammar, output: Sequence[int]) -> None:
        self._grammar = grammar
        self._matcher: LLMatcher | None = None
        self._unconsumed = list(output)

    def advance(self, token: int) -> None:
        self._unconsumed.append(token)

    def next_tokens(self) -> tuple[TokenMask, bool]:
        if self._matcher is None:
            self._matcher = self._grammar.matcher.deep_copy()
        matcher = self._matcher
        matcher.consume_tokens(self._unconsumed)
        self._unconsumed.clear()
        allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8) != 0
        _raise_on_error(matcher)
        may_end = bool(allowed[self._grammar.end_token])
        allowed[self._grammar.end_token] = False
        return allowed, may_end


def _raise_on_error(matcher: LLMatcher) -> None:
    if matcher.is_error():
        error = matcher.get_error()
        raise GrammarError("no text can match it" if error.startswith("NoExtension") else _brief(error))


def _brief(error: str) -> str:
    """The cause without the grammar's text, which llguidance quotes around it."""
    lines = [line for line in error.splitlines() if line.strip() and line != "<non-verbose/>"]
    cause = next((line.removeprefix("error: ") for line in lines if line.startswith("error: ")), None)
    return (cause or next(iter(lines), ""))[:_MAX_ERROR_CHARS]
