"""A choice's log-probabilities, kept in a sixth of the size of their JSON until they are sent."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from ipc.generation.messages import Logprobs

BATCH_TOKENS = 32


class Scored(NamedTuple):
    token: int
    logprobs: Logprobs
    offset: int  # of the token's text, in characters


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[Scored]).decode


class Scores:
    __slots__ = ("_packed", "_latest")

    def __init__(self) -> None:
        self._packed: list[bytes] = []
        self._latest: list[Scored] = []

    def add(self, scored: Scored) -> None:
        self._latest.append(scored)
        if len(self._latest) == BATCH_TOKENS:
            self._packed.append(bytes(memoryview(_encode(self._latest))))  # The copy has none of the spare room.
            self._latest = []

    def take(self) -> list[Scored]:
        """All of them, which are then forgotten."""
        scores = [scored for batch in self.batches() for scored in batch]
        self._packed = []
        self._latest = []
        return scores

    def batches(self) -> Iterator[list[Scored]]:
        yield from map(_decode, self._packed)
        if self._latest:
            yield self._latest
