"""The engines of tasks other than generating text. Each is made as `Class(config, task)`, and used from one thread."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]


@dataclass(frozen=True, kw_only=True)
class EncoderInfo:
    """What a loaded encoder tells Fleet about its model."""

    vocab_size: int
    max_context: int
    width: int  # of a token's state
    step_tokens: int  # the default for the most tokens in one step


class Encoder(Protocol):
    """The engine of `EMBED` and `RERANK`."""

    info: EncoderInfo

    def encode(self, tokens: Integers, token_types: Integers, lengths: Integers) -> Floats:
        """Takes rows of tokens that are padded on the right.

        Returns states of the shape (rows, tokens, width) for `EMBED`, and logits of the shape (rows, 1) for `RERANK`.
        """


def default_step_tokens(parameters: int, threads: int) -> int:
    """About a fifth of a second of work on a CPU, within the range in which batching pays."""
    return max(256, min(int(8e9 * threads / parameters), 2048))
