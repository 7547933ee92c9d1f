"""Hands a large result to another process of the same user, in shared memory that has no name in any directory.

The kernel frees the memory when the last process has closed it, so no crash can leave it behind.
"""

import os
import secrets
from typing import BinaryIO

from msgspec import Struct


class SharedFile(Struct, array_like=True, frozen=True):
    """Where a file can be opened, for as long as its maker keeps it open."""

    pid: int
    descriptor: int
    name: str


def create_shared_file() -> tuple[BinaryIO, SharedFile]:
    name = f"fleet-result-{secrets.token_hex(16)}"
    descriptor = os.memfd_create(name)
    return open(descriptor, "w+b"), SharedFile(os.getpid(), descriptor, name)


def open_shared_file(shared: SharedFile) -> BinaryIO:
    """Raises `OSError` if the maker has closed the file or died."""
    # The pid or the descriptor may have been used again. `O_PATH` pins whatever is there without opening it.
    pinned = os.open(f"/proc/{shared.pid}/fd/{shared.descriptor}", os.O_PATH)
    try:
        path = f"/proc/self/fd/{pinned}"
        if os.readlink(path) != f"/memfd:{shared.name} (deleted)":
            raise FileNotFoundError(f"{shared.name} has been closed")
        return open(path, "rb")
    finally:
        os.close(pinned)
