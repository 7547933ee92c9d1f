"""The prompt prefixes that one worker is believed to hold.

An LRU cache keeps an entry until a certain amount of new data has been written after it. So each entry
is stamped with the number of tokens written so far, and counts as evicted once it is older than
`horizon`, which replies teach. Memory is bounded apart from that, by two generations of entries: when
the young one is full it replaces the old one. Both are small, so no resize holds up a selection.
"""

import mmap
from collections.abc import Iterable
from math import inf

from msgspec import Struct

from ipc.routing_key import BYTES_PER_TOKEN, TEXT_BLOCK_ENDS, RoutingKey


class IndexEntry(Struct, gc=False):
    """What one prompt's entries share. A tuple would make the garbage collector walk the whole index."""

    written: float
    depth: int
    tokens: int


# The stamp of blocks that a cache event announced. They stay until another event removes them.
ANNOUNCED = IndexEntry(inf, 0, 0)

FLEET_ENTRIES = 2**20
WORKER_ENTRIES = 2**16
DENSE_BLOCKS = 64
OPENING_BLOCKS = 8
_OPENING_MASK = 2**22 - 1
_OPENING_MARKS = 2**19
_TEXT_TOKENS = (0, *(end // BYTES_PER_TOKEN for end in TEXT_BLOCK_ENDS))


def is_landmark(position: int) -> bool:
    """Whether the index keeps a chain's `position`-th block: each of the first 64, then 32 to a doubling."""
    return position % (1 << ((position - 1) // DENSE_BLOCKS).bit_length()) == 0


def landmarks(key: RoutingKey) -> list[int]:
    """The key's hashes that the index keeps. Those of a text are sparse already."""
    hashes = key.block_hashes
    if key.from_text or len(hashes) <= DENSE_BLOCKS:
        return hashes
    kept, start, stride = hashes[:DENSE_BLOCKS], DENSE_BLOCKS, 2
    while start < len(hashes):
        kept += hashes[start + stride - 1 : 2 * start : stride]
        start, stride = 2 * start, 2 * stride
    return kept


def tokens_in(key: RoutingKey, depth: int) -> int:
    """How many tokens the key's first `depth` landmarks cover."""
    if key.from_text:
        return _TEXT_TOKENS[depth]
    if depth > DENSE_BLOCKS:
        doublings, rest = divmod(depth - DENSE_BLOCKS, DENSE_BLOCKS // 2)
        depth = (DENSE_BLOCKS + 2 * rest) << doublings
    return min(key.num_tokens, key.tokens_in(depth))


class PrefixFilter:
    """A filter of the first few blocks of the fleet's prompts, which keeps the last half million or more.

    It shows where a prompt leaves all earlier ones, with no search of every worker's entries.
    """

    __slots__ = ("_young", "_old", "_marks")

    def __init__(self) -> None:
        self._young, self._old, self._marks = _zeroes(), _zeroes(), 0

    def mark(self, blocks: list[int]) -> int:
        """Returns a bound on how many of the leading blocks any worker holds."""
        young, bound, depth = self._young, len(blocks), 0
        for block in blocks[:OPENING_BLOCKS]:
            slot = block & _OPENING_MASK
            if not young[slot]:
                young[slot] = 1
                self._marks += 1
                if depth < bound and not self._old[slot]:
                    bound = depth
            depth += 1  # noqa: SIM113 (`enumerate` is slower)
        if self._marks > _OPENING_MARKS:
            self._young, self._old, self._marks = _zeroes(), young, 0
        return bound


def _zeroes() -> mmap.mmap:
    """Unlike a bytearray, it takes neither time nor memory until it is used."""
    return mmap.mmap(-1, _OPENING_MASK + 1, mmap.MAP_PRIVATE)


class PrefixIndex:
    __slots__ = ("openings", "young", "old", "generation_size", "written", "horizon")

    def __init__(self, openings: PrefixFilter) -> None:
        self.openings = openings  # shared by all workers
        self.young: dict[int, IndexEntry] = {}
        self.old: dict[int, IndexEntry] = {}
        self.generation_size = WORKER_ENTRIES // 2
        self.written = 0.0
        self.horizon = inf

    def __len__(self) -> int:
        return len(self.young) + len(self.old)

    def stamp(self, block: int) -> IndexEntry | None:
        return self.young.get(block) or self.old.get(block)

    def depth(self, blocks: list[int], oldest: float, guess: int = 0) -> int:
        """How many leading blocks have a stamp of at least `oldest`. A right `guess` takes two probes."""
        young, old = self.young, self.old
        low, high = 0, len(blocks)
        probe = guess - 1 if guess else 0
        while low < high:
            stamp = young.get(blocks[probe]) or old.get(blocks[probe])
            if stamp is not None and stamp.written >= oldest:
                low = probe + 1
            else:
                high = probe
            probe = low if low == guess else (low + high) >> 1
        return low

    def cached_tokens(self, key: RoutingKey, blocks: list[int], depth: int) -> int:
        if not depth:
            return 0
        if key.from_text or depth >= DENSE_BLOCKS:
            # A match to the last landmark of an earlier prompt most likely goes on to that prompt's end.
            stamp = self.young.get(blocks[depth - 1]) or self.old[blocks[depth - 1]]
            if stamp.depth == depth:
                tokens = stamp.tokens if stamp.tokens < key.num_tokens else key.num_tokens
                return tokens - tokens % (key.block_tokens or 1)
        return tokens_in(key, depth)

    def add(self, blocks: Iterable[int], stamp: IndexEntry) -> None:
        young = self.young
        for block in blocks:
            young[block] = stamp
        if len(young) >= self.generation_size:
            self.young, self.old = {}, young

    def take_back(self, blocks: Iterable[int], stamp: IndexEntry) -> None:
        """Removes the entries that one prompt made, but for those that another has confirmed since."""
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
