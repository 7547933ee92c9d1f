"""Runs the planner's process for the supervisor, and waits for the plan."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable

from fleet.schema.tree import SettingsError
from fleet.supervisor.core.specs import Plan
from fleet.supervisor.errors import StartError
from fleet.supervisor.planner.messages import PlanRequest
from fleet.supervisor.system.channel import Channel
from fleet.supervisor.system.children import module_command
from fleet.supervisor.system.output import OutputPipe
from fleet.supervisor.system.shortage import explain
from fleet.supervisor.system.spawner import Spawner, describe_exit
from ipc.control import ControlProgress, ControlResult
from ipc.wire import WIRE_VERSION

_SILENCE_SECONDS = 300
_Answer = Plan | ControlProgress | ControlResult


async def run_planner(spawner: Spawner, request: PlanRequest, on_progress: Callable[[str], None]) -> Plan:
    """Raises `SettingsError`, or `StartError` for a fault that may pass."""
    inbox: asyncio.Queue[_Answer | int] = asyncio.Queue()
    last_line: list[str] = []

    def on_exit(code: int) -> None:
        channel.finish()
        last_line.extend(output.finish()[-1:])
        inbox.put_nowait(code)

    try:
        with contextlib.ExitStack() as child_ends, contextlib.ExitStack() as undo:
            ours, theirs = socket.socketpair()
            child_ends.enter_context(theirs)
            channel = Channel[_Answer](ours, _Answer, inbox.put_nowait)
            undo.callback(channel.close)
            output = OutputPipe(lambda record: None, ours=False)
            child_ends.callback(os.close, output.write_end)
            undo.callback(output.finish)
            command = module_command("fleet.supervisor.planner", theirs.fileno(), WIRE_VERSION)
            pid = spawner.spawn(
                command, on_exit, output=output.write_end, descriptors=[theirs.fileno()], env=request.sources.variables
            )
            undo.pop_all()
    except OSError as error:
        raise StartError(f"cannot check the settings: {explain(error)}") from None
    try:
        channel.send(request)
        while True:
            match answer := await asyncio.wait_for(inbox.get(), _SILENCE_SECONDS):
                case Plan():
                    return answer
                case ControlProgress():
                    on_progress(answer.text)
                case ControlResult():
                    raise (StartError if answer.retryable else SettingsError)(answer.error)
                case int():
                    raise SettingsError(": ".join([f"the check of the settings {describe_exit(answer)}", *last_line]))
    except TimeoutError:
        raise SettingsError(f"checking the settings and fetching models stalled for {_SILENCE_SECONDS} s") from None
    finally:
        spawner.kill(pid)
