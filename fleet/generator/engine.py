"""The public engine interface, for `--engine package.module:Class`.

An engine computes; Fleet does the batching, caching, sampling and KV transfer around it. Fleet calls
`Class(config)` and then every method from one thread, and names each sequence with a number of its own.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from fleet.generator.errors import ModelError
from ipc.settings.generator import Precision

__all__ = [
    "Completion",
    "Engine",
    "EngineConfig",
    "EngineInfo",
    "KvBytes",
    "ModelError",
    "Page",
    "Prediction",
    "TensorPage",
]

KvBytes = NDArray[np.uint8]
# Float logits, of shape (sequences, vocabulary). Or, for a next token that is certain, its id: shape (sequences,).
Prediction = NDArray[Any]


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """What Fleet passes to an engine's constructor."""

    directory: Path
    options: Mapping[str, Any] = field(default_factory=dict)
    precision: Precision | None = None  # None: the engine's choice
    threads: int = 1
    max_context: int | None = None
    max_sequences: int | None = None
    running_bytes: int = 2**31  # Fleet keeps the KV of all open sequences within it.
    progress: Callable[[str], None] = lambda text: None
    # The KV transport can move device memory, so the engine may keep its pages there: see `EngineInfo.page_device`.
    tensor_pages: bool = False
    index: int = 0  # numbers this machine's generators, so that each can take a device of its own


@dataclass(frozen=True, kw_only=True)
class EngineInfo:
    """What a loaded engine tells Fleet about its model and its limits."""

    vocab_size: int
    max_context: int
    kv_bytes_per_token: int
    # Names the KV's shape and dtype. Two generators exchange KV only if their formats are equal. An engine that
    # leaves it empty needs no `save_kv` and `load_kv`, and gets no prefix caching and no KV transfer.
    kv_format: str = ""
    max_sequences: int = 32  # open at a time
    prefill_chunk: int = 128  # the default for the most tokens in one `prefill`
    # Set it only under `EngineConfig.tensor_pages`: a torch device, either "cpu" or such as "cuda:0". `save_kv` then
    # returns a `TensorPage` on that device, and `load_kv` gets torch tensors of bytes there.
    page_device: str = ""


class Completion(Protocol):
    """Like `threading.Event`. Any thread may wait on it."""

    def wait(self, timeout: float, /) -> bool: ...


class Page:
    """The KV of a few consecutive tokens, in a layout of the engine's choice.

    A copy from a device may still be filling `data`; `written` then says when it has finished.
    """

    __slots__ = ("_data", "_written")

    def __init__(self, data: NDArray[Any], written: Completion | None = None) -> None:
        if not data.flags.c_contiguous:
            raise ValueError("a page's data must be contiguous")
        self._data: KvBytes = data.reshape(-1).view(np.uint8)
        self._written = written

    @property
    def size(self) -> int:
        """In bytes."""
        return len(self._data)

    def read(self, timeout: float) -> KvBytes | None:
        """Waits for the bytes to be written and returns them, or returns None after `timeout` seconds."""
        if (written := self._written) is not None:
            if not written.wait(timeout):
                return None
            self._written = None
        return self._data


class TensorPage(Page):
    """A page in a torch tensor, which `read` returns. Fleet reads it on another CUDA stream, once it is `written`."""

    __slots__ = ()

    def __init__(self, data: Any, written: Completion | None = None) -> None:
        if data.dim() != 1 or data.element_size() != 1 or not data.is_contiguous():
            raise ValueError("a page's tensor must be one contiguous row of bytes")
        self._data = data
        self._written = written


class Engine(Protocol):
    """Raise `ModelError` from the constructor for what the operator can fix."""

    info: EngineInfo

    def open(self, sequence: int) -> None:
        """Starts an empty sequence."""

    def close(self, sequence: int) -> None:
        """Frees the sequence. Pages that were saved from it stay valid."""

    def prefill(self, sequence: int, tokens: Sequence[int]) -> Prediction:
        """Appends tokens to one sequence, and predicts the next: a batch of one."""

    def decode(self, sequences: Sequence[int], tokens: Sequence[int]) -> Prediction:
        """Appends one token to each of these sequences, which may be any of the open ones, and predicts the next."""

    def save_kv(self, sequence: int, start: int, end: int) -> Page:
        """A copy of the KV of the tokens from `start` up to `end`."""

    def load_kv(self, sequence: int, pages: Sequence[KvBytes]) -> None:
        """Appends saved pages, as if their tokens had been computed. The pages must not be changed."""
