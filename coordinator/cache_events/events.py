"""Cache events, and their decoding from vLLM's and SGLang's msgpack and from TensorRT-LLM's JSON."""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct

BlockHash = Any  # The engine's own, which we only compare: an int, bytes or a str.
# Where a block lies: its medium and its cache group or rank. A block is cached while any tier holds it.
Tier = tuple[str, int]


class EventError(ValueError):
    pass


class Stored(Struct, frozen=True, tag=True):
    hashes: list[BlockHash]
    parent: BlockHash | None
    tokens: list[int]  # of whole blocks; empty when known blocks are only copied to another tier
    block_size: int  # 0: the event does not show it
    tier: Tier = ("GPU", 0)
    lora: str = ""
    salt: str = ""


class Removed(Struct, frozen=True, tag=True):
    hashes: list[BlockHash]
    tier: Tier = ("GPU", 0)


class Cleared(Struct, frozen=True, tag=True):
    pass


Event = Stored | Removed | Cleared
# What a reader of events is given: where they go, and where to say what keeps it from reading them.
Apply = Callable[[list[Event]], None]
Warn = Callable[[str], None]


class _ZmqEvent(Struct):
    type: str
    block_hashes: list[Any] = []
    parent_block_hash: Any = None
    token_ids: list[int] = []
    block_size: int = 0
    lora_id: int | None = None
    medium: str | None = None
    lora_name: str | None = None
    extra_keys: list[list[Any] | None] | None = None
    group_idx: int | None = None
    kv_cache_spec_sliding_window: int | None = None
    cache_salt: str | None = None
    ownership: Any = None


# Older releases send an event as an array of these.
_ARRAY_FIELDS = {
    "BlockStored": (
        *("type", "block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id", "medium"),
        *("lora_name", "extra_keys"),
    ),
    "BlockRemoved": ("type", "block_hashes", "medium"),
    "AllBlocksCleared": ("type",),
}


def decode_batch(payload: bytes) -> list[Event]:
    """One ZMQ batch. Unknown events and fields are passed over."""
    try:
        batch = msgspec.msgpack.decode(payload)
        if not (isinstance(batch, list) and len(batch) >= 2 and isinstance(batch[1], list)):
            raise ValueError("a batch must be an array of a time and events")
        events = []
        for item in batch[1]:
            if isinstance(item, list):
                item = dict(zip(_ARRAY_FIELDS.get(item[0], ()), item, strict=False))
            if item.get("type") in _ARRAY_FIELDS and (event := _from_zmq(msgspec.convert(item, _ZmqEvent))):
                events.append(event)
    except (ValueError, TypeError, IndexError, AttributeError, RecursionError) as error:
        raise EventError(str(error)[:200]) from None
    return events


def _from_zmq(event: _ZmqEvent) -> Event | None:
    if event.type == "AllBlocksCleared":
        return Cleared()
    # Blocks that another party owns, and those of a sliding window, say nothing of a cached prefix.
    if event.ownership is not None or event.kv_cache_spec_sliding_window:
        return None
    hashes, tier = event.block_hashes, (event.medium or "GPU", event.group_idx or 0)
    parents = () if event.parent_block_hash is None else (event.parent_block_hash,)
    if not all(isinstance(block, int | bytes | str) for block in (*hashes, *parents)):
        raise ValueError("a block hash must be a number or bytes")
    if event.type == "BlockRemoved":
        return Removed(hashes, tier)
    lora = event.lora_name or (f"#{event.lora_id}" if event.lora_id else "")
    salt = event.cache_salt or ""
    if event.extra_keys and event.parent_block_hash is None:
        # vLLM puts the adapter's name, any media and then the salt among the first block's keys.
        salt = next((key for key in reversed(event.extra_keys[0] or ()) if isinstance(key, str) and key != lora), salt)
    return Stored(hashes, event.parent_block_hash, event.token_ids, event.block_size, tier, lora, salt)


class _Token(Struct, gc=False):
    token_id: int


class _Block(Struct):
    block_hash: int | str
    tokens: list[_Token] = []
    cache_salt: str | None = None
    lora_id: int | None = None


class _Data(Struct):
    type: str
    parent_hash: int | str | None = None
    blocks: list[_Block] = []
    block_hashes: list[int | str] = []


class _TrtllmEvent(Struct):
    event_id: int
    data: _Data
    attention_dp_rank: int | None = None


class TrtllmDecoder:
    """Replies of `/kv_cache_events`, in order. There is no replay, so a missing event clears everything."""

    def __init__(self, block_size: int = 0) -> None:
        self._block_size = block_size
        self._next_ids: dict[int, int] = {}

    def decode(self, body: bytes) -> list[Event]:
        try:
            items = msgspec.json.decode(body, type=list[_TrtllmEvent])
        except (ValueError, RecursionError) as error:
            raise EventError(str(error)[:200]) from None
        events: list[Event] = []
        for item in items:
            rank, data = item.attention_dp_rank or 0, item.data
            if self._next_ids.get(rank, item.event_id) != item.event_id:
                events.append(Cleared())
            self._next_ids[rank] = item.event_id + 1
            if data.type == "removed":
                events.append(Removed(list(data.block_hashes), ("GPU", rank)))
            elif data.type == "stored" and data.blocks and (stored := self._stored(data, rank)):
                events.append(stored)
        return events

    def _stored(self, data: _Data, rank: int) -> Stored | None:
        first = data.blocks[0]
        # A prompt's last block may be short, so only one with a successor shows the size.
        if len(data.blocks) > 1 or len(first.tokens) > self._block_size > 0:
            self._block_size = len(first.tokens)
        whole = [block for block in data.blocks if len(block.tokens) == self._block_size]
        if not whole:
            return None
        tokens = [token.token_id for block in whole for token in block.tokens]
        lora, salt = f"#{first.lora_id}" if first.lora_id else "", first.cache_salt or ""
        hashes: list[BlockHash] = [block.block_hash for block in whole]
        return Stored(hashes, data.parent_hash, tokens, self._block_size, ("GPU", rank), lora, salt)
