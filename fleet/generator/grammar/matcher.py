"""The calls into llguidance."""

import json
import time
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
# A whole batch waits for each mask, so a sequence gets this much CPU time a token, and can save some up.
_SECONDS_PER_TOKEN = 0.025
_MAX_SPARE_SECONDS = 1.0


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


class GrammarMatcher:
    """One sequence's place in a grammar. It depends only on the output so far, so any generator can rebuild it.

    Each compiles the grammar for itself, because llguidance's copies share one lexer, with its limits and its errors.
    Compiling takes as much time, memory and stack as the grammar demands, so `checker` tries a grammar first.
    """

    def __init__(self, tokenizer: LLTokenizer, source: str, output: Sequence[int] = ()) -> None:
        """Raises `GrammarError`."""
        self._end_token = tokenizer.eos_token
        self._matcher = LLMatcher(tokenizer, source, log_level=0, limits=_LIMITS)
        self._unconsumed: list[int] = []
        self._spare_seconds = _MAX_SPARE_SECONDS
        # The first mask shows whether any text matches.
        self._matcher.compute_logit_bias()
        _raise_on_error(self._matcher)
        # Replay a mask for each token, because llguidance limits the work between two masks.
        for token in output:
            self.advance(token)
            self.next_tokens()

    def advance(self, token: int) -> None:
        """The work waits for `next_tokens`, on the engine's thread."""
        self._unconsumed.append(token)

    def next_tokens(self) -> tuple[TokenMask, bool]:
        began = time.thread_time()
        matcher = self._matcher
        matcher.consume_tokens(self._unconsumed)
        self._unconsumed.clear()
        allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8) != 0
        _raise_on_error(matcher)
        self._charge(time.thread_time() - began)
        may_end = bool(allowed[self._end_token])
        allowed[self._end_token] = False
        return allowed, may_end

    def _charge(self, seconds: float) -> None:
        self._spare_seconds = min(self._spare_seconds + _SECONDS_PER_TOKEN - seconds, _MAX_SPARE_SECONDS)
        if self._spare_seconds < 0:
            raise GrammarError(f"following it takes over {_SECONDS_PER_TOKEN * 1000:g} ms a token")


def _raise_on_error(matcher: LLMatcher) -> None:
    if matcher.is_error():
        error = matcher.get_error()
        raise GrammarError("no text can match it" if error.startswith("NoExtension") else _brief(error))


def _brief(error: str) -> str:
    """The cause without the grammar's text, which llguidance quotes around it."""
    lines = [line for line in error.splitlines() if line.strip() and line != "<non-verbose/>"]
    cause = next((line.removeprefix("error: ") for line in lines if line.startswith("error: ")), None)
    return (cause or next(iter(lines), ""))[:_MAX_ERROR_CHARS]
