"""The prompt prefixes that one worker is believed to hold.

An LRU cache keeps a block until a certain number of new tokens has been written after it. So each entry records
how many tokens the worker had written when the block was last used, and counts as evicted once
`estimated_capacity_tokens` more have been written.

The index's own memory is bounded by two generations of entries: when the young one is full, it replaces the old
one. Both are small, so that no resize delays a selection.
"""

from collections.abc import Iterable
from math import inf

from msgspec import Struct

from coordinator.routing.index.prefix_filter import PrefixFilter
from coordinator.routing.index.sampling import DENSE_BLOCKS, tokens_in
from ipc.routing_key import RoutingKey

FLEET_ENTRIES = 2**20
WORKER_ENTRIES = 2**16


class IndexEntry(Struct, gc=False, array_like=True):
    """Shared by all blocks of one prompt. Not a tuple, which would make the garbage collector walk the index."""

    tokens_written: float
    prompt_depth: int
    prompt_tokens: int


# The entry of blocks that a cache event announced. They stay until another event removes them.
ANNOUNCED = IndexEntry(inf, 0, 0)


class PrefixIndex:
    """One worker's sampled blocks, by hash."""

    __slots__ = (
        "prefix_filter",
        "young",
        "old",
        "generation_size",
        "tokens_written",
        "estimated_capacity_tokens",
        "exact_prompts",
    )

    def __init__(self, prefix_filter: PrefixFilter) -> None:
        self.prefix_filter = prefix_filter  # shared by all workers
        self.young: dict[int, IndexEntry] = {}
        self.old: dict[int, IndexEntry] = {}
        self.generation_size = WORKER_ENTRIES // 2
        self.tokens_written = 0.0
        self.estimated_capacity_tokens = inf
        self.exact_prompts = 0  # the computed prompts whose new blocks cache events should have announced

    def __len__(self) -> int:
        return len(self.young) + len(self.old)

    def get(self, block: int) -> IndexEntry | None:
        return self.young.get(block) or self.old.get(block)

    def depth(self, blocks: list[int], written_since: float, guess: int = 0) -> int:
        """How many leading blocks were last used at or after `written_since` on the `tokens_written` clock.

        This is a binary search that begins at `guess`, so a right guess takes two look-ups.
        """
        young = self.young
        old = self.old
        low = 0
        high = len(blocks)
        middle = guess - 1 if guess else 0
        while low < high:
            entry = young.get(blocks[middle]) or old.get(blocks[middle])
            if entry is not None and entry.tokens_written >= written_since:
                low = middle + 1
            else:
                high = middle
            middle = low if low == guess else (low + high) >> 1
        return low

    def cached_tokens(self, key: RoutingKey, blocks: list[int], depth: int) -> int:
        """How many of the prompt's tokens a match of that depth stands for."""
        if not depth:
            return 0
        if key.from_text or depth >= DENSE_BLOCKS:
            # A match up to the last sampled block of an earlier prompt most likely goes on to that prompt's end.
            entry = self.young.get(blocks[depth - 1]) or self.old[blocks[depth - 1]]
            if entry.prompt_depth == depth:
                tokens = entry.prompt_tokens if entry.prompt_tokens < key.num_tokens else key.num_tokens
                return tokens - tokens % (key.block_tokens or 1)
        return tokens_in(key, depth)

    def add(self, blocks: Iterable[int], entry: IndexEntry) -> None:
        young = self.young
        for block in blocks:
            young[block] = entry
        if len(young) >= self.generation_size:
            self.old = young
            self.young = {}

    def undo_add(self, blocks: Iterable[int], entry: IndexEntry) -> None:
        """Removes the blocks that one prompt added, except those that another prompt has added since."""
        for block in blocks:
            for generation in (self.young, self.old):
                if generation.get(block) is entry:
                    del generation[block]

    def remove(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self.young.pop(block, None)
            self.old.pop(block, None)

    def clear(self) -> None:
        self.young = {}
        self.old = {}
