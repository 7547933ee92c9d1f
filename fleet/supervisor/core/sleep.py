"""Puts a drained engine to sleep and wakes it, where a stop and a start would otherwise be needed."""

from math import inf

from fleet.supervisor.core.slots import CallEngine, Phase, Process, Slot

_FALL_ASLEEP_SECONDS = 300


def can_sleep(slot: Slot, process: Process) -> bool:
    """Whether the process is worth keeping: it could serve again just as it is."""
    command = process.spec.command
    return bool(slot.may_sleep and command and command.sleep_routes and process.spec.identity == slot.spec.identity)


def put_to_sleep(process: Process, now: float) -> CallEngine:
    process.phase = Phase.FALLING_ASLEEP
    process.deadline = now + _FALL_ASLEEP_SECONDS
    return CallEngine(process, _routes(process)[0])


def wake(process: Process, now: float) -> CallEngine:
    process.phase = Phase.STARTING
    process.starting_since = now
    process.ready_at = inf
    process.deadline = now + process.spec.start_timeout
    return CallEngine(process, _routes(process)[1])


def _routes(process: Process) -> tuple[str, str]:
    assert process.spec.command and process.spec.command.sleep_routes
    return process.spec.command.sleep_routes
