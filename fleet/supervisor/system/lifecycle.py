"""What the supervisor says about its children's starts and exits, in its own log and in each child's."""

import logging
import time
from collections import deque

from fleet.supervisor.core.slots import Exit, Process
from fleet.supervisor.system.output import FleetLog
from ipc.child import Restart
from ipc.logs import SUPERVISOR, LogEntry

_RECENT_RESTARTS = 50

log = logging.getLogger(__name__)


class LifecycleLog:
    """Also remembers the last exits that the supervisor did not ask for."""

    def __init__(self, output: FleetLog) -> None:
        self.restarts: deque[Restart] = deque(maxlen=_RECENT_RESTARTS)
        self._output = output

    def say(self, process: Process, text: str, level: int = logging.INFO) -> None:
        """Logs the process's name, followed by `text`."""
        name = process.spec.name
        fields = {"pid": process.pid}
        log.log(level, "%s %s", name, text, extra={"fields": fields})
        self._output.keep(LogEntry(logging.getLevelName(level).lower(), f"{name} {text}", fields), SUPERVISOR, name)

    def exited(self, process: Process, end: Exit, delay: float | None, *, will_restart: bool) -> None:
        """`delay` is the wait before the next start, or None if the exit was asked for."""
        cause = process.exit_reason or end.cause
        if delay is None and (process.exit_reason or (end.error_status and not process.spec.command)):
            self.say(process, f"{cause} while it was stopping", logging.WARNING)
        elif delay is None:
            self.say(process, "has stopped")
        elif will_restart:
            self.failed(process, cause, f"; restarting it in {delay:g} s" if delay else "; restarting it")
        else:
            self.failed(process, cause, "")

    def failed(self, process: Process, cause: str, consequence: str) -> None:
        self.restarts.append(Restart(at=time.time(), name=process.spec.name, cause=cause))
        self.say(process, cause + consequence, logging.ERROR)
