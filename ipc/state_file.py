"""Small private files that carry state from one process to the next."""

import os
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

T = TypeVar("T")


class StateFileError(Exception):
    """The file exists but cannot be used. The message gives the cause, without the path."""


class StateFile(Generic[T]):
    """One typed value in a file: JSON if the name ends in `.json`, and msgpack otherwise."""

    def __init__(self, path: Path, value_type: type[T], *, version: int | None = None, durable: bool = False) -> None:
        """`version` is what the value's `version` field must hold. A `durable` write also survives a power cut."""
        self.path = path
        self._type = value_type
        self._version = version
        self._durable = durable
        self._codec = msgspec.json if path.suffix == ".json" else msgspec.msgpack

    def read(self) -> T | None:
        """Returns None if there is no file. Raises `StateFileError`."""
        try:
            value: T = self._codec.decode(self.path.read_bytes(), type=self._type)
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise StateFileError(str(error)) from None
        found = getattr(value, "version", None)
        if self._version is not None and found != self._version:
            raise StateFileError(f"it has format {found}, and this release reads {self._version}")
        return value

    def read_or(self, default: T) -> T:
        """For state that can be rebuilt: a missing or unusable file gives `default`."""
        try:
            value = self.read()
        except StateFileError:
            return default
        return default if value is None else value

    def write(self, value: T) -> None:
        """Raises `OSError`."""
        write_atomically(self.path, self._codec.encode(value), durable=self._durable)


def write_atomically(path: Path, content: bytes, *, durable: bool = False) -> None:
    """Replaces a private file in one step, so that readers see the old content or the new."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(content)
        if durable:
            _sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if durable:
        _sync(path.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
