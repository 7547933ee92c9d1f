"""Decodes a batch of events from msgpack."""

from typing import Any

import msgspec
from msgspec import Struct

from coordinator.cache_events.events import Cleared, Event, Removed, Stored, Warn

# Older releases send an event as an array of these fields.
_ARRAY_FIELDS = {
    "BlockStored": (
        *("type", "block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id", "medium"),
        *("lora_name", "extra_keys"),
    ),
    "BlockRemoved": ("type", "block_hashes", "medium"),
    "AllBlocksCleared": ("type",),
}
# The kinds of cache group that keep every block of a prefix. A hybrid model's other groups keep only a window
# or a state, in blocks of another size.
_FULL_ATTENTION = (None, "unknown", "full_attention", "mla_attention", "sink_full_attention")


class _Batch(Struct, array_like=True):
    time: Any
    events: list[Any]


class _Event(Struct):
    type: str
    block_hashes: list[Any] = []
    parent_block_hash: Any = None
    token_ids: list[int | tuple[int, int]] = []  # With EAGLE or MTP, SGLang pairs each token with the next.
    block_size: int = 0
    lora_id: int | None = None
    medium: str | None = None
    lora_name: str | None = None
    extra_keys: list[list[Any] | None] | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: int | None = None
    cache_salt: str | None = None
    ownership: Any = None  # set for blocks in a storage back end, rather than in the engine


def decode_batch(payload: bytes, warn: Warn) -> list[Event]:
    """Passes over unknown events and fields. A malformed event is reported, and the rest of its batch is kept."""
    try:
        batch = msgspec.msgpack.decode(payload, type=_Batch)
    except (ValueError, TypeError, RecursionError) as error:
        warn(f"a batch of its cache events is unreadable: {str(error)[:200]}")
        return []
    events = []
    for item in batch.events:
        try:
            if isinstance(item, list):
                item = dict(zip(_ARRAY_FIELDS.get(item[0], ()), item, strict=False))
            if item.get("type") in _ARRAY_FIELDS and (event := _translate(msgspec.convert(item, _Event))):
                events.append(event)
        except (ValueError, TypeError, IndexError, AttributeError, RecursionError) as error:
            warn(f"one of its cache events is unreadable: {str(error)[:200]}")
    return events


def _translate(event: _Event) -> Event | None:
    """None for an event that says nothing about the prefixes that the engine holds."""
    if event.type == "AllBlocksCleared":
        return Cleared()
    if event.ownership is not None:
        return None
    if event.kv_cache_spec_sliding_window or event.kv_cache_spec_kind not in _FULL_ATTENTION:
        return None
    parent = event.parent_block_hash
    hashes = event.block_hashes if parent is None else [*event.block_hashes, parent]
    if not all(isinstance(block, int | bytes | str) for block in hashes):
        raise ValueError("a block hash must be a number or bytes")
    tier = (event.medium or "GPU", event.group_idx or 0)
    if event.type == "BlockRemoved":
        return Removed(event.block_hashes, tier)
    lora = event.lora_name or (f"#{event.lora_id}" if event.lora_id else "")
    salt = event.cache_salt or ""
    if event.extra_keys and parent is None:
        # vLLM puts the adapter's name, any media and then the salt among the first block's keys.
        salt = next((key for key in reversed(event.extra_keys[0] or ()) if isinstance(key, str) and key != lora), salt)
    tokens = [token[0] if isinstance(token, tuple) else token for token in event.token_ids]
    return Stored(event.block_hashes, parent, tokens, event.block_size, tier, lora, salt)
