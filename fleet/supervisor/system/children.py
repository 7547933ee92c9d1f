"""Carries out the reconciler's actions, and reports the children's messages and exits."""

import asyncio
import contextlib
import os
import socket
import sys
import time
from collections.abc import Coroutine, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from fleet.settings.engines import port_is_free
from fleet.supervisor.core.shards import SUPERVISOR_SHARD
from fleet.supervisor.core.slots import Action, CallEngine, Exit, Kill, Process, Send, Spawn, Terminate
from fleet.supervisor.core.specs import Command, Plan
from fleet.supervisor.system import probes, shortage
from fleet.supervisor.system.channel import Channel, ChannelState
from fleet.supervisor.system.engine_calls import call_engine
from fleet.supervisor.system.output import FleetLog, OutputPipe, PipeState
from fleet.supervisor.system.resources import RuntimeResources
from fleet.supervisor.system.spawner import Spawner, describe_exit
from ipc import metrics
from ipc.child import Boot, CannotBoot, Heartbeat, Ready, SetLogging, ToSupervisor
from ipc.counters import Counters, create_memory
from ipc.logs import SUPERVISOR
from ipc.rundir import COORDINATOR_SOCKET
from ipc.wire import WIRE_VERSION

MODULES = {
    "frontend": "frontends",
    "coordinator": "coordinator",
    "proxy": "fleet.proxy",
    "generator": "fleet.generator",
}


class Observer(Protocol):
    """Receives the children's messages and exits."""

    def on_message(self, process: Process, message: ToSupervisor) -> None: ...
    def on_exit(self, process: Process, end: Exit) -> None: ...
    def on_engine_answer(self, call: CallEngine, error: str) -> None: ...


class ChildState(Struct):
    output: PipeState
    channel: ChannelState | None


class ChildrenState(Struct):
    counters: int
    by_pid: dict[int, ChildState]


@dataclass
class _Handles:
    output: OutputPipe | None = None
    channel: Channel[ToSupervisor] | None = None
    tasks: set[asyncio.Task[None]] = field(default_factory=set)  # an engine's prober, and its calls

    def run(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        return task


def module_command(module: str, *arguments: object) -> list[str]:
    # -P: a folder named like one of our packages, in the user's directory, must not be imported in its place.
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


class Children:
    """The running children, each with its output pipe and its channel or prober."""

    def __init__(
        self, spawner: Spawner, resources: RuntimeResources, log: FleetLog, observer: Observer, counters: int | None
    ) -> None:
        """`counters` is the memory of an earlier supervisor's counters, if there was one."""
        self._spawner = spawner
        self._resources = resources
        self._log = log
        self._observer = observer
        self._counters = create_memory() if counters is None else counters
        own_counters = Counters(self._counters, SUPERVISOR_SHARD)
        own_counters.index(metrics.DROPPED_LOG_LINES, SUPERVISOR)  # so that it is shown at zero
        log.on_drop = lambda: own_counters.add(metrics.DROPPED_LOG_LINES, SUPERVISOR)
        self._handles: dict[Process, _Handles] = {}
        self._calls = 0  # to engines, under way

    @property
    def is_settled(self) -> bool:
        """Whether `snapshot` would hold everything: no call is under way, and no other child, such as a planner."""
        return not self._calls and {process.pid for process in self._handles} == set(self._spawner.pids)

    def snapshot(self) -> ChildrenState:
        by_pid = {}
        for process, handles in self._handles.items():
            assert process.pid and handles.output
            channel = handles.channel.snapshot() if handles.channel and not handles.channel.closed else None
            by_pid[process.pid] = ChildState(handles.output.snapshot(), channel)
        return ChildrenState(self._counters, by_pid)

    def restore(self, state: ChildrenState, processes: Iterable[Process]) -> None:
        for process in processes:
            assert process.pid
            saved = state.by_pid[process.pid]
            handles = self._handles[process] = _Handles(self._output_of(process, saved.output))
            self._spawner.adopt(process.pid, partial(self._exited, process))
            if saved.channel:
                on_message = partial(self._observer.on_message, process)
                handles.channel = Channel.restore(saved.channel, ToSupervisor, on_message)
            if process.spec.command:
                self._watch(process, handles)

    def perform(self, action: Action, plan: Plan) -> None:
        process = action.process
        handles = self._handles.get(process)
        match action:
            case Spawn():
                self._spawn(process, plan)
            case Send() if handles and handles.channel:
                handles.channel.send(action.message)
            case Terminate() if handles and process.pid:
                self._spawner.terminate(process.pid, process.spec.stop_grace)
            case Kill() if handles and process.pid:
                self._spawner.kill(process.pid)
            case CallEngine() if handles:
                self._calls += 1
                handles.run(self._call(action)).add_done_callback(self._call_ended)

    def broadcast(self, message: SetLogging) -> None:
        for handles in self._handles.values():
            if handles.channel:
                handles.channel.send(message)

    async def _call(self, call: CallEngine) -> None:
        self._observer.on_engine_answer(call, await call_engine(call))

    def _call_ended(self, task: asyncio.Task[None]) -> None:
        self._calls -= 1

    def _output_of(self, process: Process, saved: PipeState | None = None) -> OutputPipe:
        spec = process.spec
        ignored = probes.access_line_pattern(spec.command.probe) if spec.command else None
        return OutputPipe(
            lambda record: self._log.write(record, spec.name), ours=not spec.command, ignored=ignored, saved=saved
        )

    def _watch(self, process: Process, handles: _Handles) -> None:
        report = self._observer.on_message
        handles.run(probes.watch(process, lambda: report(process, Ready()), lambda: report(process, Heartbeat())))

    def _spawn(self, process: Process, plan: Plan) -> None:
        spec = process.spec
        handles = self._handles[process] = _Handles()
        try:
            with contextlib.ExitStack() as child_ends:
                handles.output = self._output_of(process)
                child_ends.callback(os.close, handles.output.write_end)
                if spec.command:
                    self._launch(process, spec.command, handles, handles.output.write_end)
                else:
                    ours, theirs = socket.socketpair()
                    child_ends.enter_context(theirs)
                    handles.channel = Channel(ours, ToSupervisor, lambda m: self._observer.on_message(process, m))
                    self._boot(process, plan, handles.channel, theirs.fileno(), handles.output.write_end)
            process.started_at = time.time()
        except OSError as error:
            loop = asyncio.get_running_loop()
            loop.call_soon(self._observer.on_message, process, CannotBoot(shortage.explain(error)))
            loop.call_soon(self._exited, process, 1)

    def _boot(self, process: Process, plan: Plan, channel: Channel[ToSupervisor], descriptor: int, output: int) -> None:
        spec = process.spec
        resources = self._resources
        is_coordinator = spec.role == "coordinator"
        sockets = spec.sockets
        if is_coordinator:
            sockets = resources.run_dir.listeners[COORDINATOR_SOCKET].fileno(), resources.admin.fileno()
        process.pid = self._spawner.spawn(
            module_command(MODULES[spec.role], descriptor),
            lambda code: self._exited(process, code),
            output=output,
            descriptors=(descriptor, self._counters, *sockets),
            env=spec.env,
        )
        assert process.shard is not None
        boot = Boot(
            role=spec.role,
            slot=spec.slot,
            name=spec.name,
            spawn_serial=process.spawn_serial,
            shard=process.shard,
            node=plan.node,
            run_dir=str(resources.run_dir.path),
            counters_fd=self._counters,
            sockets=sockets,
            log=plan.log,
            settings=spec.settings,
            wire_version=WIRE_VERSION,
            family=self._spawner.mark if is_coordinator else "",
        )
        channel.send(boot)

    def _launch(self, process: Process, command: Command, handles: _Handles, output: int) -> None:
        probe = command.probe
        # Refuse a busy port: its holder would pass the engine's probe, and be sent the engine's requests.
        if probe.kind != "none" and not port_is_free(probe.host, probe.port):
            raise OSError(f"its port, {probe.port}, is already in use")
        for path, text in command.files.items():
            self._resources.run_dir.write(Path(path).name, text.encode())
        process.pid = self._spawner.spawn(
            command.argv,
            lambda code: self._exited(process, code),
            output=output,
            env=command.env,
            working_dir=command.working_dir,
        )
        self._watch(process, handles)

    def _exited(self, process: Process, code: int) -> None:
        handles = self._handles.pop(process)
        for task in handles.tasks:
            task.cancel()
        if handles.channel:
            handles.channel.finish()
        for path in process.spec.command.files if process.spec.command else ():
            with contextlib.suppress(OSError):
                os.unlink(path)
        output = handles.output.finish() if handles.output else ()
        self._observer.on_exit(process, Exit(describe_exit(code), code > 0, output))
