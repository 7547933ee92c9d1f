"""The supervisor's loop: events go into the reconciler, and its actions go out to the children."""

import asyncio
import logging
import os
import signal
from functools import partial
from math import inf
from typing import Any

from fleet.settings.sources import Sources
from fleet.supervisor.control.server import ControlServer, Respond
from fleet.supervisor.control.status import describe_activity, status_report
from fleet.supervisor.core.backoff import Backoff
from fleet.supervisor.core.process_table import build_process_table
from fleet.supervisor.core.reconcile import Reconciler
from fleet.supervisor.core.scaler import Scaler
from fleet.supervisor.core.slots import CallEngine, Exit, Phase, Process, Send
from fleet.supervisor.core.specs import Plan
from fleet.supervisor.errors import StartError
from fleet.supervisor.model_commands import ModelCommands
from fleet.supervisor.planner.client import run_planner
from fleet.supervisor.planner.messages import BoundAddresses, PlanRequest
from fleet.supervisor.process_commands import ProcessCommands
from fleet.supervisor.rollout_queue import RolloutQueue
from fleet.supervisor.system.awake_clock import TICK_SECONDS, AwakeClock
from fleet.supervisor.system.children import Children
from fleet.supervisor.system.lifecycle import LifecycleLog
from fleet.supervisor.system.notify import Notifier
from fleet.supervisor.system.output import FleetLog
from fleet.supervisor.system.resources import RuntimeResources
from fleet.supervisor.system.spawner import Spawner, read_proc_stat
from ipc import control
from ipc.addresses import host_port
from ipc.child import (
    HEARTBEAT_SECONDS,
    CannotBoot,
    FleetState,
    Heartbeat,
    Leaving,
    NeedsTokenizers,
    ProcessTable,
    Progress,
    Ready,
    SetLogging,
    SupervisorInfo,
    ToSupervisor,
)
from ipc.logs import LogEntry, style_of
from ipc.replicas import Demand
from ipc.version import process_start_time, running_version

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
# Once every child is up, the time that outside workers get to pass a probe before systemd is told that we have started.
_FIRST_PROBE_SECONDS = 5

log = logging.getLogger(__name__)


class Supervisor:
    """Runs one fleet: connects the reconciler to the children, the planner, the control socket and systemd."""

    def __init__(self, sources: Sources, resources: RuntimeResources, output: FleetLog) -> None:
        self._resources = resources
        self._output = output
        self._loop = asyncio.get_running_loop()
        self._clock = AwakeClock()
        self._core = Reconciler()
        self._scaler = Scaler(self._core)
        self._commands = ModelCommands(self._scaler, self._core)
        self._lifecycle = LifecycleLog(output)
        self._processes = ProcessCommands(
            self._scaler, self._core, partial(self._lifecycle.say, text="is restarting, as an operator asked")
        )
        self._info = SupervisorInfo(pid=os.getpid(), started_at=process_start_time(), version=running_version())
        self._has_problems = False
        self._replanning = Backoff()
        self._notifier = Notifier()
        self._spawner = Spawner()
        self._children = Children(self._spawner, resources, output, self)
        self._control = ControlServer(resources.control, self._on_call)
        self._admin_address = resources.admin.getsockname()[:2]
        bound = BoundAddresses(
            port=resources.port,
            coordinator_port=self._admin_address[1],
            run_dir=str(resources.run_dir.path),
            state_dir=resources.state_dir,
            node_file=resources.node_file,
        )
        self._rollouts = RolloutQueue(sources, bound, self._run_planner, self._apply)
        self._plan: Plan | None = None
        self._fleet = FleetState(ready=False)
        self._table_sent: tuple[Process, ProcessTable] | None = None
        self._planner_progress = ""
        self._announced = False
        self._children_up_at = inf
        self._stopped_at = 0.0
        self._error: BaseException | None = None
        self._wake = asyncio.Event()

    async def run(self) -> None:
        """Returns after a clean stop. Raises what kept the fleet from starting, once it has all been stopped."""
        self._loop.add_signal_handler(signal.SIGTERM, self._stop, "SIGTERM")
        self._loop.add_signal_handler(signal.SIGINT, self._interrupt)
        self._loop.add_signal_handler(signal.SIGHUP, self._on_call, control.Reload(), lambda outcome: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        self._rollout_task = asyncio.create_task(self._rollouts.run())
        self._rollout_task.add_done_callback(lambda task: None if task.cancelled() else self._fail(task.exception()))
        checked_at = 0.0
        try:
            while not self._core.finished:
                timer = self._loop.call_later(TICK_SECONDS, self._wake.set)
                await self._wake.wait()
                self._wake.clear()
                timer.cancel()
                if self._clock() - checked_at >= HEARTBEAT_SECONDS / 2:
                    checked_at = self._clock()
                    self._check_silent()
                    self._control.report_progress(self._activity())
                self._step()
        finally:
            signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
            self._rollout_task.cancel()
            self._spawner.close()
            self._control.close()
        if self._error:
            raise self._error
        log.info("stopped")

    def on_message(self, process: Process, message: ToSupervisor) -> None:
        now = self._clock()
        name = process.spec.name
        self._core.on_heartbeat(process, now)
        match message:
            case Heartbeat() if message.version in (None, process.version):
                return
            case Heartbeat():
                process.version = message.version
            case Progress():
                self._core.on_progress(process, message.text, now)
                self._output.write(LogEntry("info", message.text), name)
            case Ready():
                self._core.on_ready(process, now)
                self._lifecycle.say(process, "is ready")
            case CannotBoot():
                self._core.on_cannot_boot(process, message.cause)
            case Leaving() if self._core.on_leaving(process, now):
                self._lifecycle.failed(process, self._core.slots[name].last_cause, "; replacing it")
            case NeedsTokenizers() if not self._core.stopping:
                self._rollouts.add_models(message.models)
            case Demand():
                self._scaler.on_demand(message)
            case FleetState():
                if not (message.ready or self._core.stopping) and (
                    self._fleet.ready or message.summary != self._fleet.summary
                ):
                    log.info("not ready: %s", message.summary)
                self._fleet = message
                self._core.on_drained(message.drained)
                self._core.on_verdicts(message.verdicts)
                self._processes.on_engine_reports(message.engines)
        self._wake.set()

    def on_exit(self, process: Process, end: Exit) -> None:
        delay = self._core.on_exit(process, end, self._clock())
        self._lifecycle.exited(process, end, delay, will_restart=not self._core.failure)
        self._wake.set()

    def on_engine_answer(self, call: CallEngine, error: str) -> None:
        name = call.process.spec.name
        if error:
            log.warning("%s: %s", name, error)
        if call.adapter:
            self._scaler.on_adapter_answer(call, error, self._clock())
        else:
            self._core.on_sleep_answer(call.process, error, self._clock())
            if not error:
                log.info("%s is %s", name, "asleep" if call.process.phase is Phase.ASLEEP else "awake")
        self._wake.set()

    def _step(self) -> None:
        core = self._core
        if core.failure and not self._rollouts.failed(core.failure):
            self._fail(StartError(core.failure))
        calls = self._scaler.step(self._clock())
        if not (self._announced or core.stopping) and (failure := self._scaler.fatal_failure()):
            self._fail(StartError(failure))
        actions = [*calls, *core.step(self._clock())]
        # A model whose only replica now drains must be `loading` in the same table, or it refuses requests.
        if any(process.phase is Phase.DRAINING for process in core.processes()):
            actions += self._scaler.step(self._clock())
        for action in actions:
            assert self._plan
            self._children.perform(action, self._plan)
        self._send_process_table()
        self._commands.answer_finished()
        self._retry_problems()
        if not core.pending_slots:
            self._rollouts.succeeded()
            if self._plan:
                self._children_up_at = min(self._children_up_at, self._clock())
        if self._plan and self._ready and not self._announced:
            self._announced = True
            log.info("serving on %s", self._plan.url)
            self._output.announce(f"\nFleet is serving on {self._plan.url}. Try it:\n\n  {self._plan.example}\n\n")
        self._notify()

    def _retry_problems(self) -> None:
        """Plans again, with back-off, while a model's files cannot be had."""
        now = self._clock()
        if not self._has_problems or self._core.stopping or self._rollouts.busy:
            return
        if now >= self._replanning.until:
            if self._replanning.cause:
                self._rollouts.plan_again()
            self._replanning.failed("a model's files are missing", now)

    @property
    def _ready(self) -> bool:
        return self._fleet.ready and self._core.accepting and not self._core.stopping

    def _notify(self) -> None:
        refused = f"; the last change was refused: {self._rollouts.last_error}" if self._rollouts.last_error else ""
        looping = [slot.spec.name for slot in self._core.slots.values() if slot.failures > 1]
        state = self._activity() or self._fleet.summary or ("serving" if self._ready else "starting")
        self._notifier.update(
            ready=self._ready or self._clock() - self._children_up_at >= _FIRST_PROBE_SECONDS,
            reloading=self._rollouts.busy,
            stopping=self._core.stopping,
            status=state + (f"; failing: {', '.join(looping)}" if looping else "") + refused,
        )

    def _activity(self) -> str:
        return describe_activity(self._core, self._planner_progress)

    def _send_process_table(self) -> None:
        for coordinator in self._core.processes("coordinator"):
            table = build_process_table(
                self._core, self._lifecycle.restarts, self._scaler.statuses, self._info, self._rollouts.recent_reloads
            )
            update = coordinator, table
            if update != self._table_sent and self._plan:
                self._table_sent = update
                self._children.perform(Send(*update), self._plan)

    def _check_silent(self) -> None:
        now = self._clock()
        for process in self._core.processes():
            silent = now - process.hang_detector.since > 1.5 * HEARTBEAT_SECONDS
            if silent and process.pid and (stat := read_proc_stat(process.pid)):
                self._core.on_proc_stat(process, stat, now)

    async def _run_planner(self, request: PlanRequest) -> Plan:
        def on_progress(text: str) -> None:
            self._planner_progress = text
            log.info("%s", text)

        try:
            return await run_planner(self._spawner, request, on_progress)
        finally:
            self._planner_progress = ""

    def _apply(self, plan: Plan, rollback_on_failure: bool) -> None:
        if self._core.stopping:
            return
        self._resources.add_listeners(sum(spec.role == "frontend" for spec in plan.processes))
        self._output.style = style_of(plan.log)
        logging.getLogger().setLevel(plan.log.level.upper())
        for warning in plan.warnings if rollback_on_failure else ():
            log.warning("%s", warning)
        if self._plan is None:
            log.info("listening on %s; status and metrics on http://%s", plan.url, host_port(*self._admin_address))
        elif plan.log != self._plan.log:
            self._children.broadcast(SetLogging(plan.log))
        self._plan = plan
        self._has_problems = any(group.problem for group in plan.groups)
        self._scaler.set_plan(
            plan,
            [listener.fileno() for listener in self._resources.listeners],
            self._clock(),
            rollback_on_failure=rollback_on_failure,
        )
        self._wake.set()

    def _on_call(self, call: control.ControlRequest, respond: Respond) -> None:
        def reply(error: str | None) -> None:
            is_unknown = error and isinstance(call, control.NamedRequest) and not self._processes.find(call.name)
            respond(control.ControlResult(error, is_unknown_name=bool(is_unknown)))

        commands = self._commands
        match call:
            case control.Status():
                respond(control.ControlResult(status=self._status()))
            case control.FindLogs():
                respond(self._processes.find_logs(call.name, self._output.files))
            case control.Stop():
                self._stop("fleetctl down")
            case _ if self._core.stopping:
                reply("the fleet is stopping")
            case control.Reload():
                log.info("reloading")
                self._rollouts.reload(reply, only_changes=call.only_changes)
            case control.Scale():
                log.info("scaling", extra={"fields": call.counts})
                self._rollouts.scale(call.counts, reply)
            case control.ScaleModels():
                commands.run(partial(commands.scale, call.counts), reply)
            case control.LoadModel():
                commands.run(partial(commands.load, call.name, self._clock()), reply)
            case control.UnloadModel():
                commands.run(partial(commands.unload, call.name), reply)
            case control.RestartProcess():
                commands.run(partial(self._processes.restart, call.name, wait=call.wait), reply)
        self._wake.set()
        self._notify()

    def _status(self) -> dict[str, Any]:
        report = status_report(self._core, self._lifecycle.restarts, self._info)
        url = self._plan.url if self._plan else ""
        return {"ready": self._ready, "summary": self._activity(), "url": url, **report}

    def _interrupt(self) -> None:
        # Ignore a second SIGINT within a second: a wrapper such as make passes on the one from the terminal.
        if self._core.stopping and self._clock() - self._stopped_at > 1:
            log.warning("stopping at once")
            self._core.stop(self._clock(), at_once=True)
        self._stop("SIGINT; send it again to stop at once")

    def _fail(self, error: BaseException | None) -> None:
        self._error = self._error or error
        self._stop("the fleet cannot start")

    def _stop(self, reason: str) -> None:
        if not self._core.stopping:
            log.info("stopping (%s)", reason)
            self._stopped_at = self._clock()
            self._core.stop(self._stopped_at)
            self._rollout_task.cancel()
            self._rollouts.abandon()
            self._resources.close_listeners()
        self._wake.set()
