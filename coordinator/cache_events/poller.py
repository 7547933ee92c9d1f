"""Polls TensorRT-LLM's `/kv_cache_events`, which is emptied by reading."""

import asyncio
from collections.abc import Callable

from coordinator.cache_events.events import Apply, EventError, TrtllmDecoder, Warn
from coordinator.workers.client import EngineClient, ProbeError

_PATH = "/kv_cache_events"
_BUSY_SECONDS = 0.2
_IDLE_POLLS = 25  # An idle worker is asked this many times less often.
_TIMEOUT = 10


async def poll(
    client: EngineClient,
    block_size: int,
    busy: Callable[[], bool],
    apply: Apply,
    warn: Warn,
) -> None:
    decoder = TrtllmDecoder(block_size)
    while True:
        was_busy, events = busy(), []
        try:
            status, body = await client.post(_PATH, _TIMEOUT)
            if status != 200:
                raise ProbeError(f"POST {_PATH} answered {status}")
            apply(events := decoder.decode(body))
        except (ProbeError, EventError) as error:
            warn(f"cannot read its cache events: {error}")
            await asyncio.sleep(_BUSY_SECONDS * _IDLE_POLLS)
        for _ in range(_IDLE_POLLS):
            await asyncio.sleep(_BUSY_SECONDS)
            if events or was_busy or busy():
                break
