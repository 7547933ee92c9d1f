"""A private file of what a coordinator last learnt from elsewhere, so that the next one can start without it."""

import asyncio
import logging
from typing import TypeVar

import msgspec

from ipc.rundir import RunDir

_VERSION = 1
_DELAY_SECONDS = 0.1  # One write covers a burst of changes.

T = TypeVar("T")
log = logging.getLogger(__name__)


class _File(msgspec.Struct):
    version: int
    parts: dict[str, bytes]


class LastKnown:
    def __init__(self, folder: RunDir, name: str) -> None:
        self._folder, self._name = folder, name
        self._parts: dict[str, bytes] = {}
        self._timer: asyncio.TimerHandle | None = None
        try:
            saved = msgspec.msgpack.decode((folder.path / name).read_bytes(), type=_File)
        except (OSError, ValueError):
            return
        if saved.version == _VERSION:
            self._parts = saved.parts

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
                self._folder.write(self._name, msgspec.msgpack.encode(_File(_VERSION, self._parts)))
            except OSError as error:
                log.warning("cannot write %s, so the next coordinator will know less: %s", self._name, error)
