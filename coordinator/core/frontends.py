"""This node's frontends, according to the supervisor's process table."""

from collections.abc import Iterable

import psutil

from coordinator.core.link import FrontendId, FrontendLink
from ipc.child import ProcessTable


def count_ready(table: ProcessTable) -> int:
    return sum(process.role == "frontend" and process.state == "ready" for process in table.processes)


def serving(table: ProcessTable) -> set[FrontendId]:
    frontends = (process for process in table.processes if process.role == "frontend")
    return {FrontendId(one.pid) for one in frontends if one.pid and one.state in ("ready", "draining")}


def any_alive(table: ProcessTable, links: Iterable[FrontendLink]) -> bool:
    """Of the ready ones. It checks on those that have no link, since a supervisor that is frozen reports no death."""
    linked = {link.frontend for link in links}
    pids = (one.pid for one in table.processes if one.role == "frontend" and one.state == "ready")
    return any(FrontendId(pid) in linked or _is_running(pid) for pid in pids if pid)


def _is_running(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
    except OSError:  # Our own lack of descriptors says nothing about that process.
        return True
