"""A process's own lack of descriptors, ports, memory or disk space, which must not pass for an engine's fault."""

import errno
import logging
import resource
import socket
import time
from math import inf

_REPEAT_SECONDS = 60
_LACKING = {
    errno.ENFILE: "file descriptors (the machine's limit, fs.file-max)",
    errno.ENOMEM: "memory",
    errno.ENOBUFS: "memory",
    errno.ENOSPC: "disk space",
    errno.EDQUOT: "disk space (its user's quota)",
}

log = logging.getLogger(__name__)
_reported_at: dict[str, float] = {}


def shown_by(error: BaseException | None) -> str:
    """What this process is out of, according to the error. Empty for any other error."""
    number = errno.ENOMEM if isinstance(error, MemoryError) else getattr(error, "errno", None)
    if number == errno.EMFILE:
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        return f"file descriptors (its limit is {limit}; see `ulimit -n`, or LimitNOFILE)"
    return _LACKING.get(number or 0, "")


def at_present() -> str:
    """What this process lacks to open a socket now, if anything."""
    try:
        socket.socket().close()
    except OSError as error:
        return shown_by(error)
    return ""


def behind_failed_connection(error: BaseException) -> str:
    """Also tries a socket, since a resolver that cannot open its files says only that the name is unknown."""
    if getattr(error, "errno", None) == errno.EADDRNOTAVAIL:
        return "local ports or addresses (see net.ipv4.ip_local_port_range)"
    return shown_by(error) or at_present()


def report(lack: str) -> None:
    """Logs each lack at most once a minute, and an empty one never."""
    now = time.monotonic()
    if lack and now - _reported_at.get(lack, -inf) >= _REPEAT_SECONDS:
        _reported_at[lack] = now
        log.error("this process is out of %s", lack)


def recent() -> list[str]:
    """What has been reported within the last minute."""
    return [lack for lack, at in list(_reported_at.items()) if time.monotonic() - at < _REPEAT_SECONDS]
