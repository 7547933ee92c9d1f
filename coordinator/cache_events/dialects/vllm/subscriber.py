"""Follows a ZMQ publisher of cache events, and asks it to replay what was missed."""

import asyncio

import zmq
import zmq.asyncio

from coordinator.cache_events.dialects.vllm.sequence import Sequencer
from coordinator.cache_events.events import Apply, Warn
from ipc import shortage
from ipc.workers import KvEventSource

_MAX_MESSAGE_BYTES = 16 * 2**20
_WAITING_BATCHES = 4096  # The publisher drops any further batches, and a replay recovers those.
_REPLAY_SILENCE_MS = 2000
_REPLAY_SECONDS = 60
_END_OF_REPLAY = b"\xff" * 8


async def follow(source: KvEventSource, apply: Apply, warn: Warn) -> None:
    sequencer = Sequencer(apply, warn)
    try:
        with await _socket(zmq.SUB) as live:
            live.connect(source.endpoint)
            live.subscribe(source.topic.encode())
            await _replay(source, sequencer, warn)
            while True:
                frames = await live.recv_multipart()
                if len(frames) < 2 or len(frames[-2]) != 8:
                    warn("its cache events are not framed as vLLM's and SGLang's are")
                else:
                    number = int.from_bytes(frames[-2], "big")
                    payload = frames[-1]
                    if sequencer.is_gap(number, payload):
                        await _replay(source, sequencer, warn)
                    sequencer.live(number, payload)
                await asyncio.sleep(0)  # Yield to selections, because `recv` does not while batches are waiting.
    except zmq.ZMQError as error:
        warn(f"cannot follow its cache events at {source.endpoint}: {error}")


async def _replay(source: KvEventSource, sequencer: Sequencer, warn: Warn) -> None:
    if not source.replay_endpoint:
        return
    deadline = asyncio.get_running_loop().time() + _REPLAY_SECONDS
    # Use a new socket each time, so that the rest of an abandoned replay is never taken for this one.
    with await _socket(zmq.DEALER) as socket:
        socket.rcvhwm = 4 * _WAITING_BATCHES
        socket.connect(source.replay_endpoint)
        await socket.send_multipart([b"", sequencer.expected.to_bytes(8, "big")])
        while asyncio.get_running_loop().time() < deadline and await socket.poll(_REPLAY_SILENCE_MS):
            frames = await socket.recv_multipart()
            if len(frames) < 2 or frames[-2] == _END_OF_REPLAY:
                return
            sequencer.replayed(int.from_bytes(frames[-2][:8], "big"), frames[-1])
            await asyncio.sleep(0)
    warn(f"{source.replay_endpoint} does not replay missed cache events")


async def _socket(kind: int) -> zmq.asyncio.Socket:
    """Waits out a lack of descriptors, which would otherwise end the feed for good."""
    while shortage.at_present():  # noqa: ASYNC110
        await asyncio.sleep(1)
    socket = zmq.asyncio.Context.instance().socket(kind)
    socket.linger = 0
    socket.ipv6 = True
    socket.maxmsgsize = _MAX_MESSAGE_BYTES
    socket.rcvhwm = _WAITING_BATCHES
    socket.reconnect_ivl_max = 2000
    return socket
