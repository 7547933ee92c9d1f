"""The supervisor's own lack of descriptors, memory or disk space, which must not pass for a child's fault."""

import errno
import logging
import time
from math import inf

from ipc.shortage import shown_by

RETRY_SECONDS = 0.5
_REPEAT_SECONDS = 60

log = logging.getLogger(__name__)
_reported_at: dict[int | None, float] = {}


def _lack(error: OSError) -> str:
    return "processes (see `ulimit -u`, or the unit's TasksMax)" if error.errno == errno.EAGAIN else shown_by(error)


def is_shortage(error: OSError) -> bool:
    return bool(_lack(error))


def explain(error: OSError) -> str:
    """The cause of any error, in words that say so if the cause is a lack of ours."""
    if lack := _lack(error):
        return f"the supervisor is out of {lack}"
    return f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)


def report(error: OSError) -> None:
    """Logs an error after which the supervisor tries again, at most once a minute for each kind."""
    now = time.monotonic()
    if now - _reported_at.get(error.errno, -inf) >= _REPEAT_SECONDS:
        _reported_at[error.errno] = now
        log.error("%s", explain(error))
