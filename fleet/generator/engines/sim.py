"""A weightless engine with set speeds, for tests and load tests.

Its next token is a word of the model's vocabulary, picked by a rolling hash of all the tokens before it. A token's
KV is the token itself, so a page that is lost, repeated or damaged on its way changes the rest of the text.
"""

import re
import time
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from fleet.generator.engine import EngineConfig, EngineInfo, KvBytes, ModelError, Page, Prediction
from fleet.generator.engines.catalog import SimOptions, parse_options
from fleet.generator.fetch import CONFIG, TOKENIZER, read_json

_MULTIPLIER = 0x9E3779B97F4A7C15
_MODULUS = 2**61 - 1
_CHUNK_SECONDS = 0.05
# How much of the time that Fleet spent between two calls counts towards the set speed.
_CATCH_UP_SECONDS = 0.002


def continuation(directory: str | Path, prompt: Sequence[int], count: int) -> list[int]:
    """The next `count` tokens that the engine gives after `prompt`, with `mean_reply_tokens` at 0."""
    words = _vocabulary(Path(directory))[0]
    state = _rolling_hash(0, prompt)
    tokens = []
    for _ in range(count):
        tokens.append(words[state % len(words)])
        state = _rolling_hash(state, tokens[-1:])
    return tokens


def _rolling_hash(state: int, tokens: Iterable[int]) -> int:
    for token in tokens:
        state = (state + token + 1) * _MULTIPLIER % _MODULUS
    return state


@cache
def _vocabulary(directory: Path) -> tuple[list[int], int]:
    """The tokens to choose from, and the size of the whole vocabulary."""
    try:
        tokenizer = Tokenizer.from_file(str(directory / TOKENIZER))
    except Exception as error:  # The library raises nothing narrower.
        raise ModelError(f"cannot read {directory / TOKENIZER}: {error}") from None
    vocabulary: dict[str, int] = tokenizer.get_vocab()
    # Words after a space come first, as their text gives the same tokens again.
    for pattern in ("[Ġ▁][a-z]{2,}", "[A-Za-z0-9]+"):
        is_word = re.compile(pattern).fullmatch
        if words := sorted(number for token, number in vocabulary.items() if is_word(token)):
            return words, max(vocabulary.values()) + 1
    raise ModelError(f"the sim engine found no printable tokens in {directory / TOKENIZER}")


@dataclass(slots=True)
class _SequenceState:
    tokens: "array[int]" = field(default_factory=lambda: array("q"))
    state: int = 0


class SimEngine:
    """The `sim` engine. It sleeps for as long as its set speeds require."""

    def __init__(self, config: EngineConfig) -> None:
        options = self._options = parse_options(SimOptions, config.options)
        model = read_json(config.directory / CONFIG) if (config.directory / CONFIG).exists() else {}
        self._words, vocab_size = _vocabulary(config.directory)
        end = model.get("eos_token_id")
        self._end_token = end[0] if isinstance(end, list) and end else end
        if options.mean_reply_tokens and not isinstance(self._end_token, int):
            raise ModelError(f"mean_reply_tokens needs an eos_token_id in {config.directory / CONFIG}")
        self._width = options.kv_bytes_per_token // 8
        self._states: dict[int, _SequenceState] = {}
        self._free_at = 0.0
        self.info = EngineInfo(
            vocab_size=max(vocab_size, model.get("vocab_size") or 0),
            max_context=2**31,  # Frontends hold requests to the model's own.
            kv_bytes_per_token=options.kv_bytes_per_token,
            kv_format=f"int64[tokens, {self._width}]",
            max_sequences=config.max_sequences or 4096,
            prefill_chunk=max(1, int(min(options.prefill_tokens_per_second * _CHUNK_SECONDS, 4096))),
        )

    def open(self, sequence: int) -> None:
        self._states[sequence] = _SequenceState()

    def close(self, sequence: int) -> None:
        del self._states[sequence]

    def prefill(self, sequence: int, tokens: Sequence[int]) -> Prediction:
        self._pace(len(tokens) / self._options.prefill_tokens_per_second)
        return self._predict([self._extend(sequence, tokens)])

    def decode(self, sequences: Sequence[int], tokens: Sequence[int]) -> Prediction:
        self._pace(1 / self._options.decode_tokens_per_second)
        return self._predict(
            [self._extend(sequence, (token,)) for sequence, token in zip(sequences, tokens, strict=True)]
        )

    def save_kv(self, sequence: int, start: int, end: int) -> Page:
        return Page(np.repeat(np.array(self._states[sequence].tokens[start:end]), self._width))

    def load_kv(self, sequence: int, pages: Sequence[KvBytes]) -> None:
        for page in pages:
            self._extend(sequence, page.view(np.int64).reshape(-1, self._width).max(axis=1).tolist())

    def _extend(self, sequence: int, tokens: Sequence[int]) -> int:
        text = self._states[sequence]
        text.tokens.extend(tokens)
        text.state = _rolling_hash(text.state, tokens)
        return text.state

    def _predict(self, states: list[int]) -> Prediction:
        words = self._words
        mean = self._options.mean_reply_tokens
        return np.array(
            [self._end_token if mean and not (state >> 24) % mean else words[state % len(words)] for state in states]
        )

    def _pace(self, seconds: float) -> None:
        now = time.monotonic()
        self._free_at = max(self._free_at, now - _CATCH_UP_SECONDS) + seconds
        if self._free_at > now:
            time.sleep(self._free_at - now)
