"""Finds where a prompt departs from all earlier ones, with no search of any worker's index."""

import mmap
from collections.abc import Iterable

FILTERED_BLOCKS = 8  # of each prompt
_SLOT_MASK = 2**22 - 1
_GENERATION_SIZE = 2**19


class PrefixFilter:
    """A Bloom filter, with one hash, of the first blocks of the fleet's prompts.

    It has two generations, and so remembers at least the last half million blocks.
    """

    __slots__ = ("_young", "_old", "_young_size")

    def __init__(self) -> None:
        self._young = _zeroes()
        self._old = _zeroes()
        self._young_size = 0

    def add(self, blocks: list[int]) -> int:
        """Adds a prompt, and returns the greatest depth to which any worker can have held it before."""
        young = self._young
        max_depth = len(blocks)
        depth = 0
        for block in blocks[:FILTERED_BLOCKS]:
            slot = block & _SLOT_MASK
            if not young[slot]:
                young[slot] = 1
                self._young_size += 1
                if depth < max_depth and not self._old[slot]:
                    max_depth = depth
            depth += 1  # noqa: SIM113 (`enumerate` is slower)
        if self._young_size > _GENERATION_SIZE:
            self._old = young
            self._young = _zeroes()
            self._young_size = 0
        return max_depth

    def add_blocks(self, blocks: Iterable[int]) -> None:
        """Adds blocks of unknown depth. They go to the old generation, so unused ones are forgotten first."""
        old = self._old
        for block in blocks:
            old[block & _SLOT_MASK] = 1


def _zeroes() -> mmap.mmap:
    """Anonymous pages cost neither time nor memory until they are used, unlike a bytearray."""
    return mmap.mmap(-1, _SLOT_MASK + 1, mmap.MAP_PRIVATE)
