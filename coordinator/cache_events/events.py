"""Cache events in the one form that every engine's are decoded to. Nodes send these to each other too."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

BlockHash = Any  # The engine's own hash, which is only compared: an int, bytes or a str.
# Where a block lies: its medium, and its cache group or rank. A block is cached while any tier holds it.
Tier = tuple[str, int]


class Stored(Struct, frozen=True, tag=True):
    """Consecutive blocks have entered the cache."""

    hashes: list[BlockHash]
    parent: BlockHash | None
    tokens: list[int]  # of whole blocks; empty when known blocks are only copied to another tier
    block_size: int  # 0: the event does not show it
    tier: Tier = ("GPU", 0)
    lora: str = ""
    salt: str = ""


class Removed(Struct, frozen=True, tag=True):
    """Blocks have left one tier."""

    hashes: list[BlockHash]
    tier: Tier = ("GPU", 0)


class Cleared(Struct, frozen=True, tag=True):
    """Nothing can be assumed to be cached any more."""


Event = Stored | Removed | Cleared
# The two callbacks of a reader of events: one takes the events, the other a description of a fault.
Apply = Callable[[list[Event]], None]
Warn = Callable[[str], None]
