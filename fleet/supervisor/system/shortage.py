"""The supervisor's own lack of descriptors, memory or disk space, which must not pass for a child's fault."""

import errno
import logging
import resource
import time
from math import inf

RETRY_SECONDS = 0.5
_REPEAT_SECONDS = 60
_LACKING = {
    errno.ENFILE: "file descriptors (the machine's limit, fs.file-max)",
    errno.EAGAIN: "processes (see `ulimit -u`, or the unit's TasksMax)",
    errno.ENOMEM: "memory",
    errno.ENOBUFS: "memory",
    errno.ENOSPC: "disk space",
    errno.EDQUOT: "disk space (its user's quota)",
}

log = logging.getLogger(__name__)
_reported_at: dict[int | None, float] = {}


def is_shortage(error: OSError) -> bool:
    return error.errno == errno.EMFILE or error.errno in _LACKING


def explain(error: OSError) -> str:
    """The cause of any error, in words that say so if the cause is a lack of ours."""
    if error.errno == errno.EMFILE:
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        return f"the supervisor is out of file descriptors (its limit is {limit}; see `ulimit -n`, or LimitNOFILE)"
    if error.errno in _LACKING:
        return f"the supervisor is out of {_LACKING[error.errno]}"
    return f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)


def report(error: OSError) -> None:
    """Logs an error after which the supervisor tries again, at most once a minute for each kind."""
    now = time.monotonic()
    if now - _reported_at.get(error.errno, -inf) >= _REPEAT_SECONDS:
        _reported_at[error.errno] = now
        log.error("%s", explain(error))
