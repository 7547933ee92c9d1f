"""Applies one worker's cache events to the router's index.

An engine's hashes cannot be reproduced, so the tokens of each stored block are hashed again as frontends
hash a prompt, and the engine's hash is kept only to find that block when it is extended or removed.
"""

from collections.abc import Sequence

from msgspec import Struct

from coordinator.cache_events.events import BlockHash, Event, Removed, Stored, Tier
from coordinator.routing.index.prefix_filter import FILTERED_BLOCKS
from coordinator.routing.index.prefix_index import ANNOUNCED, PrefixIndex
from coordinator.routing.index.sampling import is_sampled
from ipc.routing_key import namespace, token_hashes

# Smaller blocks (SGLang's may be one token) are grouped, or a long prompt's key would be as long as itself.
_LEAST_KEY_BLOCK = 16
# Many small maps, so that none is slow to resize. Blocks beyond the bound are known from bookings alone.
_SHARDS = 64
_SHARD_BLOCKS = 2**13
_MAX_TIERS = 64
_MISMATCHES = 3


class _Entry(Struct, gc=False):
    chain: int  # our hash of the prefix that ends in this block
    position: int  # its length in key blocks
    rest: tuple[int, ...]  # the tokens that do not fill one yet
    tiers: int  # a bit for each that holds the block


def key_block_tokens(block_size: int) -> int:
    return -(-_LEAST_KEY_BLOCK // block_size) * block_size


class Tracker:
    def __init__(
        self, cache: PrefixIndex, models: Sequence[str], block_size: int = 0, own_hashes: bool = False
    ) -> None:
        """`models`: the worker's, its base model first. `own_hashes`: it is a generator and hashes as we do."""
        self._cache, self._models, self._own_hashes = cache, models, own_hashes
        self._shards: list[dict[BlockHash, _Entry]] = [{} for _ in range(_SHARDS)]
        self._tiers: dict[Tier, int] = {}
        self.block_size = block_size  # as configured, until an event shows it
        self._mismatches, self._written = 0, cache.tokens_written

    @property
    def mismatched(self) -> bool:
        """Whether the prompts that it stores keep differing from those that were routed to it."""
        return self._mismatches >= _MISMATCHES

    def apply(self, event: Event) -> None:
        if isinstance(event, Stored):
            self._store(event)
        elif isinstance(event, Removed):
            self._remove(event)
        else:
            self.clear()

    def clear(self) -> None:
        self._shards = [{} for _ in range(_SHARDS)]
        self._cache.clear()

    def _shard(self, block: BlockHash) -> dict[BlockHash, _Entry]:
        return self._shards[hash(block) % _SHARDS]

    def _bit(self, tier: Tier) -> int:
        if tier not in self._tiers and len(self._tiers) < _MAX_TIERS:
            self._tiers[tier] = 1 << len(self._tiers)
        return self._tiers.get(tier, 0)

    def _store(self, event: Stored) -> None:
        size, bit = event.block_size, self._bit(event.tier)
        if size <= 0 or not event.tokens:
            for block in event.hashes:
                if known := self._shard(block).get(block):
                    known.tiers |= bit
            return
        self.block_size = size
        root = _Entry(self._seed(event), 0, (), 0)
        parent = root if event.parent is None else self._shard(event.parent).get(event.parent)
        # With fewer hashes than blocks, the engine has left some out and does not say which.
        if parent is None or len(event.tokens) > size * len(event.hashes):
            return
        chain, start, rest = parent.chain, parent.position, parent.rest
        key_block, tokens = key_block_tokens(size), [*rest, *event.tokens]
        try:
            ours = event.hashes if self._own_hashes else token_hashes(chain, tokens, key_block)
        except OverflowError:
            return
        announced: list[int] = []
        for block, end in zip(event.hashes, range(len(rest) + size, len(tokens) + 1, size), strict=False):
            shard = self._shard(block)
            known = shard.get(block)
            if known is None and len(shard) >= _SHARD_BLOCKS:
                break
            whole, spare = divmod(end, key_block)
            if not spare:
                chain = int(ours[whole - 1])
                if is_sampled(start + whole):
                    announced.append(chain)
            tiers = known.tiers | bit if known else bit
            shard[block] = _Entry(chain, start + whole, tuple(tokens[end - spare : end]), tiers)
        if start < FILTERED_BLOCKS:
            self._cache.prefix_filter.add(announced)
        if announced and not self._own_hashes:
            self._compare(announced[0], is_prompt=event.parent is None or len(ours) > 1)
        self._cache.add(announced, ANNOUNCED)

    def _seed(self, event: Stored) -> int:
        if event.lora in self._models:  # Requests name such an adapter as their model.
            return namespace(event.lora, "", event.salt)
        return namespace(self._models[0], event.lora, event.salt)

    def _compare(self, block: int, is_prompt: bool) -> None:
        """The router books a prompt before the engine stores it, so the two should have hashed it alike."""
        stamp = self._cache.get(block)
        if stamp is None:
            # Not a reply's own tokens, nor history that is replayed while nothing is being routed.
            self._mismatches += is_prompt and self._cache.tokens_written > self._written
        elif stamp is not ANNOUNCED:
            self._mismatches = 0
        if is_prompt:
            self._written = self._cache.tokens_written

    def _remove(self, event: Removed) -> None:
        bit, gone = self._tiers.get(event.tier, 0), []
        for block in event.hashes:
            shard = self._shard(block)
            if (known := shard.get(block)) is None:
                if self._own_hashes:
                    gone.append(int(block))
            elif known.tiers & ~bit:
                known.tiers &= ~bit
            else:
                del shard[block]
                if not known.rest:
                    gone.append(known.chain)
        self._cache.remove(gone)
