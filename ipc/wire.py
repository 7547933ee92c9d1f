"""Length-prefixed msgpack frames, the format of every stream between Fleet's processes."""

from typing import Any, Generic, TypeVar

import msgspec

# Adding a trailing field with a default keeps the version; any other change to a message, the counters' layout or a
# child's settings raises it. A renamed class or field keeps its name on the wire, with `tag=` or `field(name=)`.
WIRE_VERSION = 1
MAX_FRAME_BYTES = 256 * 2**20

T = TypeVar("T")
_encode = msgspec.msgpack.Encoder().encode


class WireError(Exception):
    """The peer sent something that is not a frame of the expected type."""


def is_compatible(wire_version: int) -> bool:
    """Neighbouring versions run side by side. It is the newer of the two that must adapt to the other."""
    return abs(wire_version - WIRE_VERSION) <= 1


def frame(message: object) -> bytes:
    payload = _encode(message)
    return len(payload).to_bytes(4, "big") + payload


class FrameReader(Generic[T]):
    """Turns bytes, however they are cut, into decoded frames."""

    def __init__(self, frame_type: Any, max_bytes: int = MAX_FRAME_BYTES) -> None:
        self._decode = msgspec.msgpack.Decoder(frame_type).decode
        self._max_bytes = max_bytes
        self._buffer = bytearray()

    @property
    def partial(self) -> bytes:
        """The start of a frame whose end has yet to come."""
        return bytes(self._buffer)

    def feed(self, data: bytes) -> list[T]:
        buffer = self._buffer
        buffer += data
        frames: list[T] = []
        while len(buffer) >= 4:
            end = 4 + int.from_bytes(buffer[:4], "big")
            if end > self._max_bytes:
                raise WireError(f"a frame of {end} bytes is over the limit of {self._max_bytes}")
            if len(buffer) < end:
                break
            try:
                frames.append(self._decode(buffer[4:end]))
            except (msgspec.DecodeError, RecursionError) as error:
                raise WireError(str(error)) from error
            del buffer[:end]
        return frames
