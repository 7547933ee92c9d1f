"""How each engine sends its cache events."""

from collections.abc import Callable

from coordinator.cache_events.dialects import trtllm
from coordinator.cache_events.events import Apply, Warn
from coordinator.workers.client import EngineClient
from ipc.workers import KvEventSource


async def follow_engine(
    source: KvEventSource, client: EngineClient, is_busy: Callable[[], bool], apply: Apply, warn: Warn
) -> None:
    """Reads an HTTP engine's events until cancelled."""
    if source.transport == "trtllm":
        await trtllm.poll(client, source.block_size, is_busy, apply, warn)
    else:
        await subscribe(source, apply, warn)


async def subscribe(source: KvEventSource, apply: Apply, warn: Warn) -> None:
    """Reads a ZMQ publisher's events until cancelled."""
    # Imported here, so that a fleet with no such worker never loads ZMQ.
    from coordinator.cache_events.dialects.vllm.subscriber import follow

    await follow(source, apply, warn)
