"""Polls TensorRT-LLM's `/kv_cache_events`, which is emptied by reading, and decodes its JSON."""

import asyncio
from collections.abc import Callable

import msgspec
from msgspec import Raw, Struct

from coordinator.cache_events.events import Apply, BlockHash, Cleared, Event, Removed, Stored, Tier, Warn
from coordinator.workers.client import EngineClient, ProbeError
from coordinator.workers.health import Miss

_PATH = "/kv_cache_events"
_BUSY_SECONDS = 0.2
_IDLE_POLLS = 25  # An idle worker is asked this many times less often.
_TIMEOUT = 10


class _Token(Struct, gc=False):
    token_id: int | str  # The V2 cache manager gives a digest in place of a media token.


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


class _Envelope(Struct):
    event_id: int
    data: Raw  # Decoded apart, so that an event with bad data still counts in the sequence.
    attention_dp_rank: int | None = None
    layer_group_id: int | None = None
    window_size: int | None = None

    @property
    def tier(self) -> Tier:
        """Each group of layers stores and evicts a block by itself. The V1 manager has a group per window size."""
        group = self.window_size if self.layer_group_id is None else self.layer_group_id
        return f"GPU/{group}", self.attention_dp_rank or 0


class Decoder:
    """Decodes one worker's replies, in order. There is no replay, so a missing event clears everything."""

    def __init__(self, block_size: int, warn: Warn) -> None:
        self._block_size = block_size
        self._warn = warn
        self._next_ids: dict[int, int] = {}  # by rank

    def decode(self, body: bytes) -> list[Event]:
        """A malformed event is reported, and the rest of the reply is kept."""
        try:
            items = msgspec.json.decode(body, type=list[Raw])
        except (ValueError, RecursionError) as error:
            self._warn(f"a batch of its cache events is unreadable: {str(error)[:200]}")
            return []
        events: list[Event] = []
        for item in items:
            try:
                envelope = msgspec.json.decode(item, type=_Envelope)
                if self._follows_gap(envelope):
                    events.append(Cleared())
                data = msgspec.json.decode(envelope.data, type=_Data)
                msgspec.msgpack.encode((data, envelope.tier))  # Nodes share events in msgpack, which ends at 64 bits.
            except (ValueError, OverflowError, RecursionError) as error:
                self._warn(f"one of its cache events is unreadable: {str(error)[:200]}")
                continue
            if data.type == "removed":
                events.append(Removed(list(data.block_hashes), envelope.tier))
            elif data.type == "stored" and data.blocks and (stored := self._stored(data, envelope.tier)):
                events.append(stored)
        return events

    def _follows_gap(self, envelope: _Envelope) -> bool:
        rank = envelope.attention_dp_rank or 0
        expected = self._next_ids.get(rank, envelope.event_id)
        self._next_ids[rank] = envelope.event_id + 1
        return envelope.event_id != expected

    def _stored(self, data: _Data, tier: Tier) -> Stored | None:
        first = data.blocks[0]
        # A prompt's last block may be short, so only a block with a successor shows the size.
        if len(data.blocks) > 1 or len(first.tokens) > self._block_size > 0:
            self._block_size = len(first.tokens)
        hashes: list[BlockHash] = []
        tokens: list[int] = []
        for block in data.blocks:
            text_tokens = [token.token_id for token in block.tokens if isinstance(token.token_id, int)]
            if len(text_tokens) != self._block_size:
                break  # No routing key matches a short block or one with media, nor any block after it.
            hashes.append(block.block_hash)
            tokens += text_tokens
        if not hashes:
            return None
        lora = f"#{first.lora_id}" if first.lora_id else ""
        return Stored(hashes, data.parent_hash, tokens, self._block_size, tier, lora, first.cache_salt or "")


async def poll(client: EngineClient, block_size: int, is_busy: Callable[[], bool], apply: Apply, warn: Warn) -> None:
    decoder = Decoder(block_size, warn)
    while True:
        was_busy = is_busy()
        events = []
        try:
            status, body = await client.post(_PATH, _TIMEOUT)
            if status != 200:
                raise ProbeError(f"POST {_PATH} answered {status}")
            apply(events := decoder.decode(body))
        except ProbeError as error:
            if error.miss is not Miss.UNSENT:
                warn(f"cannot read its cache events: {error}")
            await asyncio.sleep(_BUSY_SECONDS * _IDLE_POLLS)
        for _ in range(_IDLE_POLLS):
            await asyncio.sleep(_BUSY_SECONDS)
            if events or was_busy or is_busy():
                break
