"""TLS for connections to engines."""

import functools
import os
import ssl


def client_context(ca_file: str | None) -> ssl.SSLContext:
    """A shared context that trusts `ca_file`, or else the system's CAs. Raises `OSError`.

    Call it for each new connection: it reads the file again once the file has been replaced or rewritten.
    """
    if ca_file is None:
        return _load(None, ())
    info = os.stat(ca_file)
    return _load(ca_file, (info.st_ino, info.st_ctime_ns, info.st_size))


@functools.lru_cache(maxsize=64)
def _load(ca_file: str | None, file_version: tuple[int, ...]) -> ssl.SSLContext:
    """`file_version` serves only as a part of the cache key."""
    return ssl.create_default_context(cafile=ca_file)
