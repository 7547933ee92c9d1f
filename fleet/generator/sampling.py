"""Sampling, keyed by seed and position: a token depends on the tokens before it and on no other state."""

from collections import Counter
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from ipc.generation.messages import Logprobs, Sampling

Logits = NDArray[np.float32]
TokenMask = NDArray[np.bool_]
Sampled = tuple[int, Logprobs | None]

_GREEDY_BELOW = 1e-5
_GROUP = 256
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity.
_LARGEST = float(np.finfo(np.float32).max)


class GrammarError(Exception):
    """A request's grammar cannot be compiled or followed. The client may read the message."""


class Matcher(Protocol):
    """A sequence's place in its grammar."""

    def next_tokens(self) -> tuple[TokenMask, bool]:
        """A new mask of the tokens that may come next, and whether the output may end here. Raises `GrammarError`."""

    def advance(self, token: int) -> None: ...


class Sampler:
    """Picks one sequence's tokens, and keeps the counts that its penalties need."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int], output: Sequence[int], min_tokens: int = 0) -> None:
        self.matcher: Matcher | None = None
        self._sampling = sampling
        self._may_stop_from = len(prompt) + min_tokens
        self._position = len(prompt) + len(output)
        self._counts = Counter(output) if sampling.presence_penalty or sampling.frequency_penalty else None
        self._seen = {*prompt, *output} if sampling.repetition_penalty != 1 else None

    def sample(self, logits: Logits) -> Sampled:
        if not np.isfinite(logits.max()):
            raise FloatingPointError("the model's logits are not finite")
        with np.errstate(over="ignore", under="ignore"):
            scores = self._adjust(logits)
            if (allowed := self._allowed(len(logits))) is not None:
                # Keep the allowed scores finite, because the model may have ruled all of those tokens out.
                scores = np.where(allowed, np.maximum(scores, -_LARGEST), np.float32(-np.inf))
            token = int(scores.argmax()) if self._sampling.temperature < _GREEDY_BELOW else self._draw(scores)
            logprobs = None if self._sampling.logprobs is None else _logprobs(logits, token, self._sampling.logprobs)
        self._advance(token)
        if self._counts is not None:
            self._counts[token] += 1
        if self._seen is not None:
            self._seen.add(token)
        return token, logprobs

    def forced(self, token: int, vocab_size: int) -> Sampled:
        """Takes a token that the engine chose itself. It has probability 1, so no sampling parameter applies.

        If the token is not allowed, its hash picks one of those that are.
        """
        allowed = self._allowed(vocab_size)
        if allowed is not None and not allowed[token]:
            candidates = np.flatnonzero(allowed)
            token = int(candidates[xxh3_64_intdigest(token.to_bytes(8), self._position) % len(candidates)])
        self._advance(token)
        wanted = self._sampling.logprobs
        if wanted is None:
            return token, None
        return token, Logprobs(0.0, [token], [0.0]) if wanted else Logprobs(0.0)

    def _advance(self, token: int) -> None:
        self._position += 1
        if self.matcher:
            self.matcher.advance(token)

    def _allowed(self, vocab_size: int) -> TokenMask | None:
        """The tokens that the grammar and `min_tokens` allow next; None for all. Raises `GrammarError`."""
        is_too_early = self._position < self._may_stop_from
        if not (self.matcher or is_too_early):
            return None
        allowed, may_end = self.matcher.next_tokens() if self.matcher else (np.ones(vocab_size, np.bool_), True)
        allowed = allowed[:vocab_size]
        stop_tokens = [token for token in self._sampling.stop_token_ids if 0 <= token < vocab_size]
        if is_too_early:
            allowed[stop_tokens] = False
        if may_end and not (is_too_early and allowed.any()):
            allowed[stop_tokens] = True
        if not allowed.any():
            raise GrammarError("it allows no token of this model")
        return allowed

    def _adjust(self, logits: Logits) -> Logits:
        sampling = self._sampling
        if not (self._seen or self._counts or sampling.logit_bias):
            return logits
        scores = logits.copy()
        if self._seen:
            tokens = np.fromiter(self._seen, np.intp, len(self._seen))
            seen = scores[tokens].astype(np.float64)
            penalty = sampling.repetition_penalty
            scores[tokens] = np.where(seen > 0, seen / penalty, seen * penalty).clip(-_LARGEST, _LARGEST)
        if self._counts:
            counts = np.fromiter(self._counts.values(), np.float32, len(self._counts))
            scores[list(self._counts)] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        if sampling.logit_bias:
            scores[list(sampling.logit_bias)] += np.fromiter(sampling.logit_bias.values(), np.float32)
        return scores

    def _draw(self, scores: Logits) -> int:
        """Samples by the Gumbel-max trick: the largest weight divided by exponential noise wins.

        Unlike a search in the cumulative distribution, the winner hardly ever changes with the rounding that
        differs between batches and machines. A group of tokens is drawn first and then a token in that group,
        which takes far fewer random numbers than one for each token.
        """
        groups = -(-len(scores) // _GROUP)
        padded = np.zeros(groups * _GROUP, np.float32)
        weights = np.exp((scores - scores.max()) / np.float32(self._sampling.temperature), out=padded[: len(scores)])
        if floor := self._min_weight(weights):
            weights[weights < floor] = 0
        # Use the generator's raw bits. numpy keeps those the same between releases, but not its distributions.
        bits = np.random.Philox(key=self._sampling.seed % 2**64, counter=self._position << 64).random_raw(
            groups + _GROUP
        )
        noise = -np.log(((bits >> 12) + 0.5) / 2**52)
        table = padded.reshape(groups, _GROUP)
        group = int((table.sum(axis=1) / noise[:groups]).argmax())
        return group * _GROUP + int((table[group] / noise[groups:]).argmax())

    def _min_weight(self, weights: Logits) -> float:
        """The lowest weight that passes top-k, top-p and min-p, in that order. The likeliest token weighs 1."""
        sampling = self._sampling
        floor = 0.0
        if 0 < sampling.top_k < len(weights):
            weights = np.partition(weights, -sampling.top_k)[-sampling.top_k :]
            floor = float(weights[0])
        if sampling.top_p < 1:
            total = float(weights.sum(dtype=np.float64))
            # Sort only the weights above this bound. The others together weigh less than top-p leaves out.
            bound = (1 - sampling.top_p) * total / len(weights) / 2
            ranked = np.sort(weights[weights >= bound])[::-1]
            last = int(np.searchsorted(ranked.cumsum(dtype=np.float64), sampling.top_p * total))
            floor = float(ranked[min(last, len(ranked) - 1)])
        return max(floor, min(sampling.min_p, 1.0))


def _logprobs(logits: Logits, token: int, alternatives: int) -> Logprobs:
    """The log-probabilities of the model's own distribution, before any penalty or temperature."""
    shifted = logits - logits.max()
    logprobs = np.maximum(shifted - np.log(np.exp(shifted).sum()), _LOWEST_LOGPROB)
    count = min(alternatives, len(logits))
    if not count:
        return Logprobs(float(logprobs[token]))
    top = np.argpartition(logprobs, -count)[-count:]
    top = top[np.lexsort((top, -logprobs[top]))]
    return Logprobs(float(logprobs[token]), top.tolist(), logprobs[top].tolist())
