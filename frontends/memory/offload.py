"""Does work that parses JSON into a tree: on the event loop, on a thread or in a forked process, by its size."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec

from frontends.memory.budget import Claim
from frontends.memory.subprocess import is_heavy, run_forked

T = TypeVar("T")

# Up to this size the work stays on the event loop, because a hop to a thread can cost more.
INLINE_BYTES = 2048
# The most commas and brackets of a tree that is built in the frontend itself. It then takes a few megabytes.
_MAX_LOCAL_VALUES = 2**15
_MAX_JOINED_BYTES = 4 * 2**20

# One is enough for work that holds the GIL, and so only one tree at a time is outside the budget.
_thread = ThreadPoolExecutor(1, "json")


def needs_fork(*documents: bytes) -> bool:
    """Whether one call that parses these would hold the GIL for long, or build a large tree."""
    size = sum(map(len, documents))
    if size <= _MAX_LOCAL_VALUES:
        return False
    if size > _MAX_JOINED_BYTES:
        return True
    text = b"".join(documents)
    return is_heavy(text) or text.count(b",") + text.count(b"[") + text.count(b"{") > _MAX_LOCAL_VALUES


async def offload(
    work: Callable[[], tuple[T, list[bytes]]], kind: Any, claim: Claim, *documents: bytes
) -> tuple[T, list[bytes]]:
    """Returns what `work` makes of the documents: a small value of the type `kind`, and any bytes.

    `claim` then covers the bytes. `work` must be fit for `run_forked`. Raises `ApiError`.
    """
    size = sum(map(len, documents))
    if needs_fork(*documents):
        encoded, *bulk = await run_forked(lambda: _encoded(*work()), claim, size)
        return msgspec.json.decode(encoded, type=kind), bulk
    value, bulk = work() if size <= INLINE_BYTES else await asyncio.get_running_loop().run_in_executor(_thread, work)
    claim.grow(sum(map(len, bulk)))
    return value, bulk


async def offload_bytes(work: Callable[[], bytes], claim: Claim, *documents: bytes) -> bytes:
    """`offload`, for work that has one result."""
    _, (result,) = await offload(lambda: (None, [work()]), None, claim, *documents)
    return result


def _encoded(value: object, bulk: list[bytes]) -> Sequence[bytes]:
    return [msgspec.json.encode(value), *bulk]
