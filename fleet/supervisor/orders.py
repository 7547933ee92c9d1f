"""The supervisor's side of the planner: a short-lived process that turns settings into a `Plan`.

Planning imports plug-ins and downloads models, which must not block the supervisor or stay in its memory. It
also has to run the code that is installed now, which after an upgrade is not the supervisor's own.
"""

import asyncio
import os
import socket
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from fleet.settings.sources import Sources
from fleet.settings.tree import SettingsError
from fleet.supervisor.calls import Note, Outcome
from fleet.supervisor.channel import Channel
from fleet.supervisor.children import module_command
from fleet.supervisor.output import OutputPipe
from fleet.supervisor.premises import StartError
from fleet.supervisor.spawner import Spawner, describe_exit
from fleet.supervisor.specs import Plan
from ipc.wire import WIRE_VERSION

_SILENCE_SECONDS = 300


class Held(Struct, frozen=True, kw_only=True):
    """What the supervisor holds: its choice for each setting that may be 0 or unset, and its seat in a cluster."""

    port: int
    coordinator_port: int
    run_dir: str
    state_dir: str
    node_file: str = ""


class Order(Struct, frozen=True, kw_only=True):
    sources: Sources
    held: Held
    memory: dict[str, Any] = {}  # of the plan in force
    counts: dict[str, int] | None = None  # to scale to; None for a start or a reload
    models: set[str] = set()  # those that other nodes' generators run


async def place_order(spawner: Spawner, order: Order, on_note: Callable[[str], None]) -> Plan:
    """Raises `SettingsError`, or `StartError` for a fault that may pass."""
    inbox: asyncio.Queue[Plan | Note | Outcome | int] = asyncio.Queue()
    ours, theirs = socket.socketpair()
    channel = Channel[Plan | Note | Outcome](ours, Plan | Note | Outcome, inbox.put_nowait)
    output, pid = OutputPipe(lambda record: None, ours=False), None
    last_words: list[str] = []

    def on_exit(code: int) -> None:
        channel.finish()
        last_words.extend(output.finish()[-1:])
        inbox.put_nowait(code)

    try:
        with theirs:
            command = module_command("fleet.supervisor.planner", theirs.fileno(), WIRE_VERSION)
            pid = spawner.spawn(
                command, on_exit, output=output.write_end, descriptors=[theirs.fileno()], env=order.sources.variables
            )
    except OSError as error:
        on_exit(1)
        raise SettingsError(f"cannot run {command[0]}: {error.strerror}") from None
    finally:
        os.close(output.write_end)
    try:
        channel.send(order)
        while True:
            match answer := await asyncio.wait_for(inbox.get(), _SILENCE_SECONDS):
                case Plan():
                    return answer
                case Note():
                    on_note(answer.text)
                case Outcome():
                    raise (StartError if answer.passing else SettingsError)(answer.error)
                case int():
                    raise SettingsError(": ".join([f"the check of the settings {describe_exit(answer)}", *last_words]))
    except TimeoutError:
        raise SettingsError(f"checking the settings and fetching models stalled for {_SILENCE_SECONDS} s") from None
    finally:
        spawner.kill(pid)
