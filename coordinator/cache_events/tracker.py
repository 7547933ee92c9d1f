"""Applies one worker's cache events to the router's index.

An engine's hashes cannot be reproduced, so the tokens of each stored block are hashed again as frontends
hash a prompt. The engine's hash is kept only to find that block when it is extended or removed.
"""

from collections.abc import Sequence

from msgspec import Struct

from coordinator.cache_events.events import BlockHash, Event, Removed, Stored, Tier
from coordinator.routing.index.prefix_filter import FILTERED_BLOCKS
from coordinator.routing.index.prefix_index import ANNOUNCED, PrefixIndex
from coordinator.routing.index.sampling import is_sampled
from ipc.routing_key import namespace, token_hashes

# An engine's blocks can be as small as one token. Such blocks are grouped, to keep a long prompt's key short.
_MIN_KEY_BLOCK_TOKENS = 16
# Blocks are kept in many small maps, so that none is slow to resize. Blocks that do not fit are not tracked.
_SHARDS = 64
_SHARD_BLOCKS = 2**13
_MAX_TIERS = 64
_MISMATCHES_TO_WARN = 3


class _Block(Struct, gc=False):
    key_hash: int  # the routing key's hash of the prefix's last whole key block
    key_blocks: int  # the prefix's length in whole key blocks
    spare_tokens: tuple[int, ...]  # the tokens after those, which do not fill a key block yet
    tiers: int  # a bit for each tier that holds the block


def key_block_tokens(block_size: int) -> int:
    """The block size of routing keys for an engine with that block size."""
    return -(-_MIN_KEY_BLOCK_TOKENS // block_size) * block_size


class Tracker:
    """The blocks that one worker has announced, by the engine's hash."""

    def __init__(
        self, index: PrefixIndex, models: Sequence[str], block_size: int = 0, own_hashes: bool = False
    ) -> None:
        """`models`: the worker's, its base model first. `own_hashes`: its hashes are those of routing keys."""
        self.block_size = block_size  # as configured, until an event shows it
        self._index = index
        self._models = models
        self._own_hashes = own_hashes
        self._shards: list[dict[BlockHash, _Block]] = [{} for _ in range(_SHARDS)]
        self._tier_bits: dict[Tier, int] = {}
        self._primary_tier: Tier | None = None  # the first to store tokens; it alone decides `block_size`
        self._mismatches = 0
        self._exact_prompts = index.exact_prompts  # when the last prompt was stored

    @property
    def mismatched(self) -> bool:
        """Whether the prompts that the worker stores keep differing from those that were routed to it."""
        return self._mismatches >= _MISMATCHES_TO_WARN

    def apply(self, event: Event) -> None:
        if isinstance(event, Removed):
            self._remove(event)
        elif not isinstance(event, Stored):
            self.clear()
        elif event.tokens and event.block_size > 0 and self._learn_block_size(event) == event.block_size:
            self._store(event)
        else:
            self._add_tier(event)

    def clear(self) -> None:
        self._shards = [{} for _ in range(_SHARDS)]
        self._index.clear()

    def _shard(self, block_hash: BlockHash) -> dict[BlockHash, _Block]:
        return self._shards[hash(block_hash) % _SHARDS]

    def _tier_bit(self, tier: Tier) -> int:
        if tier not in self._tier_bits and len(self._tier_bits) < _MAX_TIERS:
            self._tier_bits[tier] = 1 << len(self._tier_bits)
        return self._tier_bits.get(tier, 0)

    def _learn_block_size(self, event: Stored) -> int:
        """Returns the worker's block size. A lone block can only raise it, as it may be a prompt's short tail."""
        is_first = self._primary_tier is None
        if is_first:
            self._primary_tier = event.tier
        is_whole = len(event.hashes) > 1 or event.block_size > self.block_size
        if event.tier == self._primary_tier and is_whole and event.block_size != self.block_size:
            self.block_size = event.block_size
            if not is_first:
                self.clear()  # The known blocks were hashed at the old size.
        return self.block_size

    def _add_tier(self, event: Stored) -> None:
        """Notes that one more tier holds those of the event's blocks that are known already."""
        bit = self._tier_bit(event.tier)
        for block_hash in event.hashes:
            if known := self._shard(block_hash).get(block_hash):
                known.tiers |= bit

    def _store(self, event: Stored) -> None:
        size = event.block_size
        root = _Block(self._namespace(event), 0, (), 0)
        parent = root if event.parent is None else self._shard(event.parent).get(event.parent)
        # With fewer hashes than blocks, the engine has left some blocks out and does not say which.
        if parent is None or len(event.tokens) > size * len(event.hashes):
            return
        key_block = key_block_tokens(size)
        key_hash = parent.key_hash
        tokens = [*parent.spare_tokens, *event.tokens]
        try:
            key_hashes = event.hashes if self._own_hashes else token_hashes(key_hash, tokens, key_block)
        except OverflowError:
            return
        bit = self._tier_bit(event.tier)
        announced: list[int] = []
        block_ends = range(len(parent.spare_tokens) + size, len(tokens) + 1, size)
        for block_hash, end in zip(event.hashes, block_ends, strict=False):
            shard = self._shard(block_hash)
            known = shard.get(block_hash)
            if known is None and len(shard) >= _SHARD_BLOCKS:
                break
            whole, spare = divmod(end, key_block)
            if not spare:
                key_hash = int(key_hashes[whole - 1])
                if is_sampled(parent.key_blocks + whole):
                    announced.append(key_hash)
            tiers = known.tiers | bit if known else bit
            shard[block_hash] = _Block(key_hash, parent.key_blocks + whole, tuple(tokens[end - spare : end]), tiers)
        if parent.key_blocks < FILTERED_BLOCKS:
            self._index.prefix_filter.add(announced)
        if announced and not self._own_hashes:
            self._check_tokenizer(announced[0], is_prompt=event.parent is None or len(key_hashes) > 1)
        self._index.add(announced, ANNOUNCED)

    def _namespace(self, event: Stored) -> int:
        if event.lora in self._models:  # Requests name such an adapter as their model.
            return namespace(event.lora, "", event.salt)
        return namespace(self._models[0], event.lora, event.salt)

    def _check_tokenizer(self, key_hash: int, is_prompt: bool) -> None:
        """Counts a mismatch if a stored block is new to the index, which gets each prompt before the engine does."""
        entry = self._index.get(key_hash)
        if entry is None:
            # The block may be of a reply, of replayed history, or of a prompt whose tokens no frontend knew. So it
            # counts only once for each prompt that has been computed and that should have matched.
            self._mismatches += is_prompt and self._index.exact_prompts > self._exact_prompts
        elif entry is not ANNOUNCED:
            self._mismatches = 0
        if is_prompt:
            self._exact_prompts = self._index.exact_prompts

    def _remove(self, event: Removed) -> None:
        bit = self._tier_bits.get(event.tier, 0)
        evicted = []
        for block_hash in event.hashes:
            shard = self._shard(block_hash)
            if (known := shard.get(block_hash)) is None:
                if self._own_hashes:
                    evicted.append(int(block_hash))
            elif known.tiers & ~bit:
                known.tiers &= ~bit
            else:
                del shard[block_hash]
                if not known.spare_tokens:
                    evicted.append(known.key_hash)
        self._index.remove(evicted)
