"""Models with any other state, such as Mamba's. Such state cannot be paged or padded, so sequences run singly."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fleet.generator.engine import KvBytes, Page, Prediction
from fleet.generator.engines.transformers.forward import Forward


class RecurrentSequences:
    """The open sequences of a model whose state is opaque."""

    kv_format = ""

    def __init__(self, forward: Forward) -> None:
        config = forward.model.config.get_text_config()
        # A model does not report its state's size, so take the size under full attention as an upper estimate.
        self.kv_bytes_per_token: int = 2 * config.num_hidden_layers * config.hidden_size * forward.model.dtype.itemsize
        self._forward = forward
        self._caches: dict[int, Any] = {}
        self._tokens: dict[int, list[int]] = {}
        self._takes_chunks = self._continues_in_chunks()

    def open(self, sequence: int) -> None:
        self._caches[sequence] = None
        self._tokens[sequence] = []

    def close(self, sequence: int) -> None:
        del self._caches[sequence], self._tokens[sequence]

    def prefill(self, sequence: int, tokens: Sequence[int]) -> Prediction:
        self._tokens[sequence] += tokens
        cache = self._caches[sequence]
        if cache is None:  # the first chunk, or a model that keeps no state at all
            pieces: list[Sequence[int]] = [self._tokens[sequence]]
        else:
            pieces = [tokens] if self._takes_chunks else [[token] for token in tokens]
        for piece in pieces:
            logits, cache = self._forward([piece], cache)
        self._caches[sequence] = cache
        return np.asarray(logits)

    def decode(self, sequences: Sequence[int], tokens: Sequence[int]) -> Prediction:
        return np.concatenate([self.prefill(each, [token]) for each, token in zip(sequences, tokens, strict=True)])

    def save_kv(self, sequence: int, start: int, end: int) -> Page:
        raise TypeError("this model's state has no pages")

    def load_kv(self, sequence: int, pages: Sequence[KvBytes]) -> None:
        raise TypeError("this model's state has no pages")

    def _continues_in_chunks(self) -> bool:
        """Tests whether the model can append several tokens to a state. Some raise, or silently drop the state."""
        tokens = list(range(1, 9))
        whole = self._forward([tokens], None)[0]
        try:
            continued = self._forward([tokens[6:]], self._forward([tokens[:6]], None)[1])[0]
        except Exception:
            return False
        restarted = self._forward([tokens[6:]], None)[0]
        return bool(np.abs(continued - whole).max() < np.abs(restarted - whole).max() / 100)
