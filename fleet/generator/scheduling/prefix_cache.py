"""Saved KV pages, found by chained block hashes.

The blocks form a tree. Only leaves are evicted, the least recently used first, so whatever is cached can be
reached from the start of a prompt.
"""

import heapq
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from fleet.generator.engine import Page
from ipc.settings.generator import BLOCK_TOKENS

# What a block costs besides its KV. It matters where the KV is tiny.
BLOCK_OVERHEAD_BYTES = 768


# The events have vLLM's names and fields.
class BlockStored(Struct, tag=True):
    """A chain of blocks entered the cache."""

    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: list[int]
    block_size: int = BLOCK_TOKENS
    lora_id: None = None
    medium: Literal["GPU"] = "GPU"  # vLLM's name for the tier that requests are served from
    lora_name: None = None


class BlockRemoved(Struct, tag=True):
    """Blocks were evicted."""

    block_hashes: list[int]
    medium: Literal["GPU"] = "GPU"


class AllBlocksCleared(Struct, tag=True):
    """The cache is empty."""


CacheEvent = BlockStored | BlockRemoved | AllBlocksCleared


@dataclass(slots=True)
class _Block:
    parent: int | None
    tokens: list[int]
    page: Page
    used: int
    children: int = 0
    queued: bool = False  # whether it has an entry in the eviction heap, perhaps an outdated one.


class PrefixCache:
    """Holds up to `capacity` blocks, and records each change as an event."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity  # in blocks
        self._blocks: dict[int, _Block] = {}
        self._leaves: list[tuple[int, int]] = []
        self._clock = 0
        self._events: list[CacheEvent] = []

    def __len__(self) -> int:
        return len(self._blocks)

    def __contains__(self, block_hash: int) -> bool:
        return block_hash in self._blocks

    def find(self, block_hash: int, parent: int | None, tokens: list[int]) -> Page | None:
        block = self._blocks.get(block_hash)
        # Compare the tokens too. The hash is not cryptographic, and a collision must not leak another client's KV.
        if block is None or block.tokens != tokens or block.parent != parent:
            return None
        block.used = self._clock = self._clock + 1
        return block.page

    def insert(self, block_hash: int, parent: int | None, tokens: list[int], page: Page) -> None:
        """Adds a block, unless it is already cached or its parent has been evicted."""
        if not self.capacity or block_hash in self._blocks or not (parent is None or parent in self._blocks):
            return
        self._clock += 1
        block = self._blocks[block_hash] = _Block(parent, tokens, page, self._clock)
        if parent is not None:
            self._blocks[parent].children += 1
        self._queue(block_hash, block)
        last = self._events[-1] if self._events else None
        if isinstance(last, BlockStored) and last.block_hashes[-1] == parent:
            last.block_hashes.append(block_hash)
            last.token_ids += tokens
        else:
            self._events.append(BlockStored([block_hash], parent, list(tokens)))
        while len(self._blocks) > self.capacity:
            self._evict()

    def take_events(self) -> list[CacheEvent]:
        events = self._events
        self._events = []
        return events

    def _queue(self, block_hash: int, block: _Block) -> None:
        if not block.queued and not block.children:
            block.queued = True
            heapq.heappush(self._leaves, (block.used, block_hash))

    def _evict(self) -> None:
        used, block_hash = heapq.heappop(self._leaves)
        block = self._blocks[block_hash]
        block.queued = False
        if block.children or block.used > used:
            self._queue(block_hash, block)
            return
        del self._blocks[block_hash]
        self._events.append(BlockRemoved([block_hash]))
        if block.parent is not None:
            parent = self._blocks[block.parent]
            parent.children -= 1
            self._queue(block.parent, parent)
