"""The engines of tasks other than generating text. Each is made as `Class(config, task)`, and used from one thread."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ipc.generation.messages import End
from ipc.generation.tasks import RenderRequest

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]


class Refusal(Exception):
    """A request is not taken. A client may read the message."""

    def __init__(self, message: str, end: End = End.REJECTED) -> None:
        super().__init__(message)
        self.end = end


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


@dataclass(frozen=True, kw_only=True)
class Media:
    """Encoded images, or one encoded video."""

    files: list[bytes]
    size: tuple[int, int]
    seconds: float = 0.0


class Renderer(Protocol):
    """The engine of `IMAGE` and `VIDEO`."""

    def check(self, request: RenderRequest) -> None:
        """Raises `Refusal`. It is quick, as the main loop calls it, even while `render` runs."""

    def render(self, request: RenderRequest, on_step: Callable[[float], None]) -> Media:
        """Calls `on_step` after each step with the share that is done, and lets its exception through.

        Raises `Refusal` if the request turns out to be at fault.
        """
