"""The prompt prefixes that one worker is believed to hold.

An LRU cache keeps an entry until a certain amount of new data has been written after it. So each entry
is stamped with the number of tokens written so far, and counts as evicted once it is older than
`horizon`, which replies teach. Memory is bounded apart from that, by two generations of entries: when
the young one is full it replaces the old one. Both are small and hold only numbers, so neither a resize
nor the garbage collector can pause a selection for long.
"""

from collections.abc import Iterable
from math import inf

from ipc.routing_key import RoutingKey

# One prompt's entries share a stamp: (tokens written by then, its blocks, its tokens).
Stamp = tuple[float, int, int]

_DENSE_BLOCKS = 64


def is_landmark(depth: int) -> bool:
    """Whether the index keeps a chain's `depth`-th block: each of the first 64, then 32 to a doubling."""
    return depth <= _DENSE_BLOCKS or depth % _stride(depth) == 0


def _stride(depth: int) -> int:
    return 1 << ((depth - 1) // _DENSE_BLOCKS).bit_length()


def landmarks(key: RoutingKey) -> list[int]:
    """The key's hashes that the index keeps. Those of a text are sparse already."""
    hashes = key.block_hashes
    if key.from_text or len(hashes) <= _DENSE_BLOCKS:
        return hashes
    kept, start, stride = hashes[:_DENSE_BLOCKS], _DENSE_BLOCKS, 2
    while start < len(hashes):
        kept += hashes[start + stride - 1 : 2 * start : stride]
        start, stride = 2 * start, 2 * stride
    return kept


def tokens_in(key: RoutingKey, depth: int) -> int:
    """How many tokens the key's first `depth` landmarks cover."""
    if depth > _DENSE_BLOCKS and not key.from_text:
        doublings, rest = divmod(depth - _DENSE_BLOCKS, _DENSE_BLOCKS // 2)
        depth = (_DENSE_BLOCKS + 2 * rest) << doublings
    return min(key.num_tokens, key.tokens_in(depth))


class PrefixCache:
    __slots__ = ("young", "old", "generation_size", "written", "horizon", "_hit_age", "_evidence")

    def __init__(self, entries: int) -> None:
        self.young: dict[int, Stamp] = {}
        self.old: dict[int, Stamp] = {}
        self.generation_size = entries // 2
        self.written = 0.0
        self.horizon = inf
        self._hit_age = 0.0
        self._evidence = 0

    def __len__(self) -> int:
        return len(self.young) + len(self.old)

    def stamp(self, block: int) -> Stamp | None:
        return self.young.get(block) or self.old.get(block)

    def depth(self, blocks: list[int], known: int = 0) -> int:
        """How many leading blocks are held, given that the first `known` are."""
        young, old, oldest = self.young, self.old, self.written - self.horizon
        low, high = known, len(blocks)
        probe = low  # Most searches end at their first block.
        while low < high:
            stamp = young.get(blocks[probe]) or old.get(blocks[probe])
            if stamp is not None and stamp[0] >= oldest:
                low = probe + 1
            else:
                high = probe
            probe = (low + high) >> 1
        return low

    def add(self, blocks: Iterable[int], stamp: Stamp) -> None:
        young = self.young
        for block in blocks:
            young[block] = stamp
        if len(young) >= self.generation_size:
            self.young, self.old = {}, young

    def take_back(self, blocks: Iterable[int], stamp: Stamp) -> None:
        """Removes the entries that one prompt made, unless another has confirmed them since."""
        for block in blocks:
            for generation in (self.young, self.old):
                if generation.get(block) is stamp:
                    del generation[block]

    def remove(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self.young.pop(block, None)
            self.old.pop(block, None)

    def clear(self) -> None:
        self.young, self.old = {}, {}
