"""Passes each of `fleetctl`'s requests to the part of the supervisor that carries it out."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from fleet.supervisor.control.server import Respond
from fleet.supervisor.core.reconcile import Reconciler
from fleet.supervisor.model_commands import ModelCommands
from fleet.supervisor.process_commands import ProcessCommands
from fleet.supervisor.rollout_queue import RolloutQueue
from fleet.supervisor.system.log_files import LogFiles
from fleet.supervisor.system.run_dir_watcher import RunDirWatcher
from fleet.supervisor.upgrade import Upgrader
from ipc import control

log = logging.getLogger(__name__)


@dataclass
class Dispatcher:
    core: Reconciler
    rollouts: RolloutQueue
    upgrader: Upgrader
    models: ModelCommands
    processes: ProcessCommands
    run_dir_watcher: RunDirWatcher
    log_files: LogFiles
    status: Callable[[], dict[str, Any]]
    stop: Callable[[str], None]

    def dispatch(self, call: control.ControlRequest, respond: Respond, now: float) -> None:
        def reply(error: str | None) -> None:
            is_unknown = error and isinstance(call, control.NamedRequest) and not self.processes.find(call.name)
            respond(control.ControlResult(error, is_unknown_name=bool(is_unknown)))

        models = self.models
        match call:
            case control.Status():
                respond(control.ControlResult(status=self.status()))
            case control.FindLogs():
                respond(self.processes.find_logs(call.name, self.log_files))
            case control.Stop():
                self.stop("fleetctl down")
            case _ if self.core.stopping:
                reply("the fleet is stopping")
            case _ if problem := self.run_dir_watcher.problem:  # New processes could not reach the others.
                log.error("the change is refused, and the fleet goes on as before: %s", problem)
                reply(problem)
            case control.Reload():
                log.info("reloading")
                self.rollouts.reload(reply, only_changes=call.only_changes)
            case control.Upgrade():
                self.upgrader.begin(reply)
            case control.Scale():
                log.info("scaling", extra={"fields": call.counts})
                self.rollouts.scale(call.counts, reply)
            case control.ScaleModels():
                models.run(partial(models.scale, call.counts), reply)
            case control.LoadModel():
                models.run(partial(models.load, call.name, now), reply)
            case control.UnloadModel():
                models.run(partial(models.unload, call.name), reply)
            case control.RestartProcess():
                models.run(partial(self.processes.restart, call.name, wait=call.wait), reply)
