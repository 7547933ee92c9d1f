"""Starts the installed coordinator, proxy and generator in a scratch directory, before the running ones are stopped.

The trial has no worker, port, store or weights, so it shares nothing with the running fleet. Frontends need no trial,
as they start beside the old ones.
"""

import contextlib
import os
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import msgspec

from fleet.generator.fetch import TOKENIZER
from fleet.supervisor.core.specs import Plan
from fleet.supervisor.errors import StartError
from fleet.supervisor.system.children import MODULES, module_command
from fleet.supervisor.system.shortage import explain
from fleet.supervisor.system.spawner import describe_exit
from ipc.child import Boot, CannotBoot, ProcessRole, ProcessTable, Ready, ToSupervisor
from ipc.counters import create_memory
from ipc.logs import parse_record
from ipc.rundir import COORDINATOR_SOCKET, RunDir
from ipc.settings.coordinator import CoordinatorSettings
from ipc.settings.generation import ProxySettings
from ipc.settings.generator import GeneratorSettings
from ipc.wire import FrameReader, frame

_START_SECONDS = 120
_ONE_WORD_TOKENIZER = b'{"model": {"type": "WordLevel", "vocab": {"trial": 0}, "unk_token": "trial"}}'


def check_starts(plan: Plan) -> None:
    """Raises `StartError` unless a process of each of those roles in the plan becomes ready."""
    specs = {spec.role: spec for spec in plan.processes}
    planned = msgspec.msgpack.decode(specs["coordinator"].settings, type=CoordinatorSettings)
    try:
        with tempfile.TemporaryDirectory(prefix="fleet-trial-") as scratch, contextlib.ExitStack() as cleanup:
            run_dir = RunDir(scratch)
            listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(run_dir.socket_path(COORDINATOR_SOCKET))
            listener.listen()
            coordinator = CoordinatorSettings(
                policy=planned.policy, routing=planned.routing, plugin_dirs=planned.plugin_dirs, state_dir=scratch
            )
            processes = [_TrialProcess("coordinator", coordinator, run_dir, cleanup, (listener.fileno(),))]
            if "proxy" in specs:
                run_dir.write(TOKENIZER, _ONE_WORD_TOKENIZER)
                generator = GeneratorSettings(model="trial", directory=scratch, engine="sim")
                processes.append(_TrialProcess("proxy", ProxySettings(), run_dir, cleanup))
                processes.append(_TrialProcess("generator", generator, run_dir, cleanup))
            deadline = time.monotonic() + _START_SECONDS
            for process in processes:
                if cause := process.failure(deadline):
                    raise StartError(f"the installed {process.role} cannot start: {cause}")
    except OSError as error:
        raise StartError(f"cannot try the installed code: {explain(error)}") from None


class _TrialProcess:
    """Runs until `cleanup` ends."""

    def __init__(
        self,
        role: ProcessRole,
        settings: object,
        run_dir: RunDir,
        cleanup: contextlib.ExitStack,
        sockets: tuple[int, ...] = (),
    ) -> None:
        self.role = role
        self._log = Path(run_dir.path, f"{role}.log")
        counters = create_memory()
        cleanup.callback(os.close, counters)
        self._channel, theirs = socket.socketpair()
        cleanup.enter_context(self._channel)
        with theirs, self._log.open("wb") as output:
            descriptors = (theirs.fileno(), counters, *sockets)
            command = module_command(MODULES[role], theirs.fileno())
            self._popen = subprocess.Popen(command, stdout=output, stderr=output, pass_fds=descriptors)
        cleanup.callback(self._popen.wait)
        cleanup.callback(self._popen.kill)
        boot = Boot(
            role=role,
            slot=0,
            name=f"trial-{role}",
            spawn_serial=1,
            shard=0,
            node=0,
            run_dir=str(run_dir.path),
            counters_fd=counters,
            sockets=sockets,
            settings=msgspec.msgpack.encode(settings),
        )
        with contextlib.suppress(ConnectionError):  # `failure` tells why it has exited.
            self._channel.sendall(frame(boot))
            if role == "coordinator":
                self._channel.sendall(frame(ProcessTable()))

    def failure(self, deadline: float) -> str:
        """Waits until the process is ready, and returns "" or why it is not."""
        try:
            match self._verdict(deadline):
                case Ready():
                    return ""
                case CannotBoot(cause):
                    return cause
            code = self._popen.wait(deadline - time.monotonic())
        except (TimeoutError, subprocess.TimeoutExpired):
            return f"it was not ready within {_START_SECONDS} s"
        return ": ".join([f"it {describe_exit(code)}", *map(_text_of, self._log.read_bytes().splitlines()[-1:])])

    def _verdict(self, deadline: float) -> Ready | CannotBoot | None:
        """None if the process closes its channel first."""
        reader = FrameReader[ToSupervisor](ToSupervisor)
        while (remaining := deadline - time.monotonic()) > 0:
            self._channel.settimeout(remaining)
            try:
                data = self._channel.recv(2**16)
            except ConnectionError:
                data = b""
            if not data:
                return None
            for message in reader.feed(data):
                if isinstance(message, Ready | CannotBoot):
                    return message
        raise TimeoutError


def _text_of(line: bytes) -> str:
    record = parse_record(line)
    return record.message if record else line.decode(errors="replace")
