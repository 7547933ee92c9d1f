"""Models whose state is a key and a value for each token and layer: they batch, and their KV can be saved.

A sequence's KV is one matrix with a row per token, so a page is a slice of it. For a forward pass, the rows
of a batch are padded on the left into the cache that transformers expects.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from fleet.generator.engine import KvBytes, Page, Prediction, TensorPage
from fleet.generator.engines.transformers.forward import Forward

_GROWTH_TOKENS = 256
_POLL_SECONDS = 0.0005


def is_per_token(cache: Any, tokens: int) -> bool:
    plain = (DynamicLayer, DynamicSlidingWindowLayer)
    return type(cache) is DynamicCache and all(
        type(layer) in plain and layer.keys is not None and layer.keys.shape[2:3] == (tokens,) for layer in cache.layers
    )


def _tensors(cache: Any) -> list[Any]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


class _StreamEvent:
    """Completes once the work that is now in the current CUDA stream has run."""

    def __init__(self) -> None:
        self._event = torch.cuda.current_stream().record_event()

    def wait(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while not self._event.query():  # CUDA's own wait has no timeout.
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True


@dataclass
class _Kv:
    rows: Any
    length: int = 0

    def append(self, rows: Any) -> None:
        end = self.length + len(rows)
        if end > len(self.rows):
            grown = self.rows.new_empty((end + _GROWTH_TOKENS, self.rows.shape[1]))
            grown[: self.length] = self.rows[: self.length]
            self.rows = grown
        self.rows[self.length : end] = rows
        self.length = end


class AttentionSequences:
    """The open sequences of a model with a per-token KV cache."""

    def __init__(self, forward: Forward, sample_cache: Any, tensor_pages: bool) -> None:
        self._tensor_pages = tensor_pages
        self._forward = forward
        tensors = _tensors(sample_cache)
        self._shapes = [(tensor.shape[1], tensor.shape[3]) for tensor in tensors]
        self._widths = [heads * size for heads, size in self._shapes]
        self._no_rows = tensors[0].new_empty((0, sum(self._widths)))
        self.kv_bytes_per_token: int = sum(self._widths) * self._no_rows.element_size()
        self.kv_format = f"{self._no_rows.dtype}[tokens, {len(tensors)} of {sorted(set(self._shapes))}]"
        # Batch only if padding cannot change the result. That takes explicit positions, and a rope that does not
        # scale with the longest sequence in the batch.
        rope = str(getattr(forward.model.config.get_text_config(), "rope_parameters", ""))
        self._can_batch = forward.takes_positions and "dynamic" not in rope and "longrope" not in rope
        self._kvs: dict[int, _Kv] = {}
        # The last decode's padded caches, keyed by sequences and lengths. Most steps repeat the batch and reuse them.
        self._padded: dict[tuple[tuple[int, int], ...], Any] = {}

    def open(self, sequence: int) -> None:
        self._kvs[sequence] = _Kv(self._no_rows)

    def close(self, sequence: int) -> None:
        del self._kvs[sequence]
        self._padded = {key: cache for key, cache in self._padded.items() if sequence not in dict(key)}

    def prefill(self, sequence: int, tokens: Sequence[int]) -> Prediction:
        return self._run([sequence], [tokens], None)[0]

    def decode(self, sequences: Sequence[int], tokens: Sequence[int]) -> Prediction:
        token_of = dict(zip(sequences, tokens, strict=True))
        logits_of: dict[int, Prediction] = {}
        groups = self._groups(sequences)
        caches = [self._padded.get(self._key(group)) for group in groups]
        self._padded = {}
        for group, cache in zip(groups, caches, strict=True):
            logits, cache = self._run(group, [[token_of[sequence]] for sequence in group], cache)
            self._padded[self._key(group)] = cache
            logits_of.update(zip(group, logits, strict=True))
        return np.stack([logits_of[sequence] for sequence in sequences])

    def save_kv(self, sequence: int, start: int, end: int) -> Page:
        data = self._kvs[sequence].rows[start:end].view(torch.uint8).flatten()
        if not self._tensor_pages:
            return Page(data.to("cpu", copy=True).numpy())
        copy = data.clone()
        return TensorPage(copy, _StreamEvent() if copy.is_cuda else None)

    def load_kv(self, sequence: int, pages: Sequence[KvBytes]) -> None:
        data = torch.cat(list(pages)) if self._tensor_pages else torch.from_numpy(np.concatenate(pages))
        self._kvs[sequence].append(data.view(self._no_rows.dtype).view(-1, self._no_rows.shape[1]))

    def _key(self, group: list[int]) -> tuple[tuple[int, int], ...]:
        return tuple((sequence, self._kvs[sequence].length) for sequence in group)

    def _groups(self, sequences: Sequence[int]) -> list[list[int]]:
        """Batches of like lengths, so that one long sequence does not pad all the others to its size."""
        groups: list[list[int]] = []
        longest = 0
        for sequence in sorted(sequences, key=lambda sequence: (-self._kvs[sequence].length, sequence)):
            length = self._kvs[sequence].length
            if not (groups and self._can_batch) or 2 * length + _GROWTH_TOKENS < longest:
                groups.append([])
                longest = length
            groups[-1].append(sequence)
        return groups

    def _run(self, group: list[int], tokens: Sequence[Sequence[int]], cache: Any) -> tuple[Prediction, Any]:
        kvs = [self._kvs[sequence] for sequence in group]
        new = len(tokens[0])
        device = self._forward.device
        lengths = torch.tensor([kv.length for kv in kvs], device=device)[:, None]
        longest = max(kv.length for kv in kvs)
        inputs = {"attention_mask": (torch.arange(longest + new, device=device) >= longest - lengths).long()}
        if self._forward.takes_positions:
            inputs["position_ids"] = lengths + torch.arange(new, device=device)
        logits, cache = self._forward(tokens, self._pad(kvs, longest) if cache is None else cache, **inputs)
        added = torch.cat([tensor[:, :, -new:].transpose(1, 2).flatten(2) for tensor in _tensors(cache)], dim=2)
        for kv, rows in zip(kvs, added, strict=True):
            kv.append(rows)
        return logits, cache

    def _pad(self, kvs: list[_Kv], longest: int) -> Any:
        # With no config, sliding layers keep every token too; the model's mask still applies the window.
        cache = DynamicCache()
        if longest:
            padded = self._no_rows.new_zeros((len(kvs), longest, self._no_rows.shape[1]))
            for rows, kv in zip(padded, kvs, strict=True):
                rows[longest - kv.length :] = kv.rows[: kv.length]
            parts = zip(padded.split(self._widths, dim=2), self._shapes, strict=True)
            tensors = [part.unflatten(2, shape).transpose(1, 2) for part, shape in parts]
            for layer in range(len(tensors) // 2):
                cache.update(tensors[2 * layer], tensors[2 * layer + 1], layer)
        return cache
