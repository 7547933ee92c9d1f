"""The open sequences' KV, laid out as onnxruntime's attention wants it: dense, a row for each sequence.

Every row has address space for a whole context, and takes memory only as far as it is filled. A batch has to
be the first rows, so sequences move when the batch changes.
"""

import mmap
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from fleet.generator.engine import KvBytes
from fleet.generator.errors import ModelError

_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


class KvRows:
    """The KV buffers, and the row that each open sequence has in them."""

    def __init__(self, buffers: int, rows: int, heads: int, capacity: int, head_size: int) -> None:
        """`capacity` must make a row of one buffer a whole number of memory pages."""
        self._row_bytes = heads * capacity * head_size * 4
        size = buffers * rows * self._row_bytes
        try:
            self._memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
        except (OSError, OverflowError) as error:
            raise ModelError(
                f"cannot reserve {size / 2**30:.0f} GiB of address space for KV ({error}): "
                "lower max_context or batching.max_sequences"
            ) from None
        with suppress(OSError):  # from a kernel with no huge pages
            self._memory.madvise(mmap.MADV_NOHUGEPAGE)  # One token would otherwise take a whole huge page.
        self.buffers: NDArray[np.float32] = np.frombuffer(self._memory, np.float32).reshape(
            buffers, rows, heads, capacity, head_size
        )
        self.lengths: dict[int, int] = {}
        self.rows: dict[int, int] = {}
        self._sequence_by_row: list[int | None] = [None] * rows

    def open(self, sequence: int) -> None:
        self._place(sequence, self._sequence_by_row.index(None))
        self.lengths[sequence] = 0

    def close(self, sequence: int) -> None:
        del self.lengths[sequence]
        self._clear_row(self.rows.pop(sequence))

    def reserve(self, sequence: int, tokens: int) -> int:
        """Counts `tokens` more in the sequence, and returns its new length."""
        length = self.lengths[sequence] + tokens
        if length > self.buffers.shape[3]:
            raise ValueError(f"a sequence of {length} tokens is over the context length")
        self.lengths[sequence] = length
        return length

    def gather(self, sequences: Sequence[int]) -> list[int]:
        """Moves the sequences into the first rows, and returns the row of each."""
        if outside := [sequence for sequence in sequences if self.rows[sequence] >= len(sequences)]:
            batch = set(sequences)
            spare = [row for row in range(len(sequences)) if self._sequence_by_row[row] not in batch]
            for sequence, row in zip(outside, spare, strict=True):
                self._exchange(sequence, row)
        return [self.rows[sequence] for sequence in sequences]

    def save(self, sequence: int, start: int, end: int) -> NDArray[np.float32]:
        return self.buffers[:, self.rows[sequence], :, start:end].copy()

    def load(self, sequence: int, page: KvBytes) -> None:
        buffers, _, heads, _, head_size = self.buffers.shape
        values = page.view(np.float32).reshape(buffers, heads, -1, head_size)
        end = self.reserve(sequence, values.shape[2])
        self.buffers[:, self.rows[sequence], :, end - values.shape[2] : end] = values

    def _exchange(self, sequence: int, row: int) -> None:
        source = self.rows[sequence]
        length = self.lengths[sequence]
        other = self._sequence_by_row[row]
        other_length = 0 if other is None else self.lengths[other]
        for number, buffer in enumerate(self.buffers):
            moved_in = buffer[source, :, :length].copy()
            moved_out = buffer[row, :, :other_length].copy()
            self._free(number, source)
            if other_length > length:
                self._free(number, row)
            buffer[row, :, :length] = moved_in
            buffer[source, :, :other_length] = moved_out
        self._sequence_by_row[source] = None
        self._place(sequence, row)
        if other is not None:
            self._place(other, source)

    def _place(self, sequence: int, row: int) -> None:
        self.rows[sequence] = row
        self._sequence_by_row[row] = sequence

    def _clear_row(self, row: int) -> None:
        self._sequence_by_row[row] = None
        for number in range(len(self.buffers)):
            self._free(number, row)

    def _free(self, buffer: int, row: int) -> None:
        self._memory.madvise(
            mmap.MADV_DONTNEED, (buffer * len(self._sequence_by_row) + row) * self._row_bytes, self._row_bytes
        )
