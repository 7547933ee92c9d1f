"""Publishes the prefix cache's changes as vLLM does: numbered batches on a PUB socket, and replay on a ROUTER."""

import time
from collections import deque

import msgspec
import zmq

from fleet.generator.scheduling.prefix_cache import AllBlocksCleared, CacheEvent
from ipc.generation.connection import readable
from ipc.rundir import RunDir

_REPLAY_BATCHES = 10_000
_REPLAY_BYTES = 32 * 2**20
_END_OF_REPLAY = [b"", b"", b"\xff" * 8, b""]


class CacheEventPublisher:
    """Sends each batch of events, and keeps the latest batches for subscribers that missed them."""

    def __init__(self, run_dir: RunDir, name: str) -> None:
        self._context = zmq.Context()
        self._events = self._context.socket(zmq.PUB)  # A subscriber that falls behind sees a gap, and replays.
        self._replay = self._context.socket(zmq.ROUTER)
        self._replay.sndhwm = 2 * _REPLAY_BATCHES
        self._events.bind(run_dir.zmq_endpoint(f"{name}.events"))
        self._replay.bind(run_dir.zmq_endpoint(f"{name}.replay"))
        self._next_number = 0
        self._history: deque[tuple[bytes, bytes]] = deque()
        self._history_bytes = 0
        self.publish([AllBlocksCleared()])

    def fileno(self) -> int:
        """The replay socket's descriptor. It is edge-triggered, so call `answer_replays` before each wait."""
        return self._replay.fileno()

    def publish(self, events: list[CacheEvent]) -> None:
        number = self._next_number.to_bytes(8, "big")
        payload = msgspec.msgpack.encode((time.time(), events, 0))
        self._next_number += 1
        self._events.send_multipart([b"", number, payload])
        self._history.append((number, payload))
        self._history_bytes += len(payload)
        while len(self._history) > _REPLAY_BATCHES or self._history_bytes > _REPLAY_BYTES:
            self._history_bytes -= len(self._history.popleft()[1])

    def answer_replays(self) -> None:
        while readable(self._replay):
            peer, *_, start = self._replay.recv_multipart()
            for number, payload in self._history:
                if number >= start:
                    self._replay.send_multipart([peer, b"", b"", number, payload])
            self._replay.send_multipart([peer, *_END_OF_REPLAY])

    def close(self) -> None:
        self._context.destroy(linger=0)
