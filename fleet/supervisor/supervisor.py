"""The supervisor's loop: events go into the reconciler, and its actions go out to the children."""

import asyncio
import logging
import os
import signal
import time
from functools import partial
from pathlib import Path

from fleet.settings.sources import Sources
from fleet.supervisor.control.server import ControlServer, Respond
from fleet.supervisor.core.reconcile import Reconciler
from fleet.supervisor.core.scaler import Scaler
from fleet.supervisor.core.slots import Action, CallEngine, Exit, Phase, Process
from fleet.supervisor.core.specs import Plan
from fleet.supervisor.dispatch import Dispatcher
from fleet.supervisor.errors import StartError
from fleet.supervisor.handover import FORMAT, Handover
from fleet.supervisor.model_commands import ModelCommands
from fleet.supervisor.planner.client import run_planner
from fleet.supervisor.planner.messages import BoundAddresses, PlanRequest
from fleet.supervisor.process_commands import ProcessCommands
from fleet.supervisor.reporter import Reporter
from fleet.supervisor.rollout_queue import RolloutQueue
from fleet.supervisor.system.awake_clock import TICK_SECONDS, AwakeClock
from fleet.supervisor.system.children import Children
from fleet.supervisor.system.lifecycle import LifecycleLog
from fleet.supervisor.system.notify import Notifier
from fleet.supervisor.system.output import FleetLog
from fleet.supervisor.system.resources import RuntimeResources
from fleet.supervisor.system.run_dir_watcher import RunDirWatcher
from fleet.supervisor.system.signals import Signals, block_signals
from fleet.supervisor.system.spawner import Spawner, read_proc_stat
from fleet.supervisor.upgrade import Upgrader
from ipc import control
from ipc.addresses import host_port
from ipc.child import (
    HEARTBEAT_SECONDS,
    CannotBoot,
    FleetState,
    Heartbeat,
    Leaving,
    NeedsTokenizers,
    Progress,
    Ready,
    SetLogging,
    SupervisorInfo,
    ToSupervisor,
)
from ipc.logs import LogEntry, style_of
from ipc.replicas import Demand
from ipc.rundir import SUPERVISOR_SOCKET
from ipc.version import process_start_time, running_version

_PROCESS_NAME = Path("/proc/self/comm")

log = logging.getLogger(__name__)


class Supervisor:
    """Runs one fleet: connects the reconciler to the children, the planner, the control socket and systemd."""

    def __init__(
        self, sources: Sources, resources: RuntimeResources, output: FleetLog, saved: Handover | None = None
    ) -> None:
        """`saved` is the state of the supervisor that this one replaces."""
        self._resources = resources
        self._output = output
        self._loop = asyncio.get_running_loop()
        self._clock = AwakeClock(saved.clock if saved else 0)
        self._wake = asyncio.Event()
        self._signals = Signals(self._wake.set)
        self._core = Reconciler()
        self._scaler = Scaler(self._core)
        self._commands = ModelCommands(self._scaler, self._core)
        self._lifecycle = LifecycleLog(output)
        self._processes = ProcessCommands(
            self._scaler, self._core, partial(self._lifecycle.say, text="is restarting, as an operator asked")
        )
        self._spawner = Spawner(saved.spawner if saved else None)
        self._children = Children(self._spawner, resources, output, self, saved.children.counters if saved else None)
        self._control = ControlServer(self._on_call)
        self._control.listen(resources.run_dir.listeners[SUPERVISOR_SOCKET])
        self._watcher = RunDirWatcher(resources.run_dir, self._core, self._on_run_dir_repair)
        self._admin_address = resources.admin.getsockname()[:2]
        bound = BoundAddresses(
            port=resources.port,
            coordinator_port=self._admin_address[1],
            run_dir=str(resources.run_dir.path),
            state_dir=resources.state_dir,
            node_file=resources.node_file,
        )
        self._rollouts = RolloutQueue(sources, bound, self._run_planner, self._apply)
        notifier = Notifier(saved.systemd_state if saved else None)
        self._upgrader = Upgrader(self, self._rollouts, self._spawner, self._signals, notifier, output)
        started_at = saved.made_at if saved else process_start_time()
        self._reporter = Reporter(
            core=self._core,
            scaler=self._scaler,
            rollouts=self._rollouts,
            upgrader=self._upgrader,
            lifecycle=self._lifecycle,
            output=output,
            notifier=notifier,
            info=SupervisorInfo(pid=os.getpid(), started_at=started_at, version=running_version(started_at)),
        )
        self._dispatcher = Dispatcher(
            core=self._core,
            rollouts=self._rollouts,
            upgrader=self._upgrader,
            models=self._commands,
            processes=self._processes,
            run_dir_watcher=self._watcher,
            log_files=output.files,
            status=lambda: self._reporter.status(self._plan),
            stop=self._stop,
        )
        self._tasks: list[asyncio.Task[None]] = []  # those that end when the fleet begins to stop
        self._plan: Plan | None = None
        self._stopped_at = 0.0
        self._error: BaseException | None = None
        if saved:
            self._restore(saved)

    async def run(self) -> None:
        """Returns after a clean stop. Raises what kept the fleet from starting, once it has all been stopped."""
        self._spawner.start()
        self._signals.accept()
        self._tasks = [asyncio.create_task(self._rollouts.run()), asyncio.create_task(self._watcher.run())]
        for task in self._tasks:
            task.add_done_callback(lambda task: None if task.cancelled() else self._fail(task.exception()))
        checked_at = 0.0
        try:
            while not self._core.finished:
                timer = self._loop.call_later(TICK_SECONDS, self._wake.set)
                await self._wake.wait()
                self._wake.clear()
                timer.cancel()
                for number in self._signals.take():
                    self._on_signal(number)
                if self._clock() - checked_at >= HEARTBEAT_SECONDS / 2:
                    checked_at = self._clock()
                    self._check_silent()
                    self._control.report_progress(self._reporter.activity())
                self._step()
        finally:
            block_signals()
            self._spawner.close()
            self._control.close()
        if self._error:
            raise self._error
        log.info("stopped")

    def settle(self) -> bool:
        self._step()
        is_busy = self._core.stopping or self._commands.busy or self._watcher.problem
        return self._rollouts.is_idle and self._children.is_settled and not is_busy

    def snapshot(self) -> Handover:
        return Handover(
            format=FORMAT,
            made_at=time.time(),
            process_name=_PROCESS_NAME.read_text(errors="ignore").strip(),
            clock=self._clock(),
            resources=self._resources.snapshot(),
            spawner=self._spawner.snapshot(),
            children=self._children.snapshot(),
            callers=self._control.snapshot(),
            log=self._output.snapshot(),
            reconciler=self._core.snapshot(),
            scaler=self._scaler.snapshot(),
            rollouts=self._rollouts.snapshot(),
            fleet=self._reporter.fleet,
            restarts=list(self._lifecycle.restarts),
            listed_models=self._processes.listed_models,
            systemd_state=self._reporter.notifier.state,
            is_announced=self._reporter.is_announced,
        )

    def _restore(self, saved: Handover) -> None:
        _PROCESS_NAME.write_text(saved.process_name)
        self._plan = saved.rollouts.plan
        self._reporter.fleet = saved.fleet
        self._reporter.is_announced = saved.is_announced
        self._lifecycle.restarts.extend(saved.restarts)
        self._processes.listed_models = saved.listed_models
        self._core.restore(saved.reconciler)
        self._scaler.restore(saved.scaler)
        self._children.restore(saved.children, self._core.processes())
        self._rollouts.restore(saved.rollouts)
        self._upgrader.finish(self._control.restore(saved.callers))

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
                self._reporter.on_fleet_state(message)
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
        if not (self._reporter.is_announced or core.stopping) and (failure := self._scaler.fatal_failure()):
            self._fail(StartError(failure))
        actions = [*calls, *core.step(self._clock())]
        # A model whose only replica now drains must be `loading` in the same table, or it refuses requests.
        if any(process.phase is Phase.DRAINING for process in core.processes()):
            actions += self._scaler.step(self._clock())
        for action in actions:
            self._perform(action)
        for update in self._reporter.table_updates():
            self._perform(update)
        self._commands.answer_finished()
        if not core.stopping:
            self._rollouts.retry_problems(self._clock())
        if not core.pending_slots:
            self._rollouts.succeeded()
        if self._plan:
            self._reporter.announce_once_ready(self._plan, self._clock())
        self._reporter.notify_systemd(self._clock())

    def _perform(self, action: Action) -> None:
        assert self._plan
        self._children.perform(action, self._plan)

    def _check_silent(self) -> None:
        now = self._clock()
        for process in self._core.processes():
            silent = now - process.hang_detector.since > 1.5 * HEARTBEAT_SECONDS
            if silent and process.pid and (stat := read_proc_stat(process.pid)):
                self._core.on_proc_stat(process, stat, now)

    async def _run_planner(self, request: PlanRequest) -> Plan:
        def on_progress(text: str) -> None:
            self._reporter.planner_progress = text
            log.info("%s", text)

        try:
            return await run_planner(self._spawner, request, on_progress)
        finally:
            self._reporter.planner_progress = ""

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
        self._scaler.set_plan(
            plan,
            [listener.fileno() for listener in self._resources.listeners],
            self._clock(),
            rollback_on_failure=rollback_on_failure,
        )
        self._wake.set()

    def _on_call(self, call: control.ControlRequest, respond: Respond) -> None:
        self._dispatcher.dispatch(call, respond, self._clock())
        self._wake.set()
        self._reporter.notify_systemd(self._clock())

    def _on_run_dir_repair(self, unreachable: list[Process]) -> None:
        for process in unreachable:
            self._lifecycle.say(process, "has lost its sockets; replacing it", logging.WARNING)
            if process.spec.role == "generator":
                self._core.slots[process.spec.name].restart()
            else:  # At once, since new frontends may be waiting for its successor.
                self._core.retire(process, self._clock())
        self._wake.set()
        self._control.listen(self._resources.run_dir.listeners[SUPERVISOR_SOCKET])

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGHUP:
            self._on_call(control.Reload(), lambda outcome: None)
        elif number == signal.SIGTERM:
            self._stop("SIGTERM")
        else:
            self._interrupt()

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
            self._upgrader.cancel()
            for task in self._tasks:
                task.cancel()
            self._rollouts.abandon()
            self._resources.close_listeners()
        self._wake.set()
