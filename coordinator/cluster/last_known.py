"""A private file of what a coordinator last learnt from elsewhere, so that the next one can start without it."""

import asyncio
import logging
from pathlib import Path
from typing import TypeVar

import msgspec

from ipc.state_file import StateFile

_VERSION = 1
_DELAY_SECONDS = 0.1  # One write covers a burst of changes.

T = TypeVar("T")
log = logging.getLogger(__name__)


class _File(msgspec.Struct):
    version: int
    parts: dict[str, bytes]


class LastKnown:
    """Named parts, each decoded by its own reader. A part that is missing or unreadable is None."""

    def __init__(self, path: Path) -> None:
        self._file = StateFile(path, _File, version=_VERSION)
        self._parts = self._file.read_or(_File(_VERSION, {})).parts
        self._timer: asyncio.TimerHandle | None = None

    def get(self, part: str, kind: type[T]) -> T | None:
        try:
            return msgspec.msgpack.decode(self._parts[part], type=kind)
        except (KeyError, ValueError):
            return None

    def put(self, part: str, value: object) -> None:
        if (encoded := msgspec.msgpack.encode(value)) != self._parts.get(part):
            self._parts[part] = encoded
            self._timer = self._timer or asyncio.get_running_loop().call_later(_DELAY_SECONDS, self.flush)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
            try:
                self._file.write(_File(_VERSION, self._parts))
            except OSError as error:
                log.warning("cannot write %s, so the next coordinator will know less: %s", self._file.path.name, error)
