"""When an outdated process is stopped, and when its replacement may start. The rules differ by role:

frontend             The new one starts beside the old one, which drains once others serve all its listeners.
coordinator, proxy   The old one stops first, as there can be only one.
generator, engine    One at a time: the old one drains and stops, and the new one is ready before the next drains.
                     A removed one serves until the new ones are ready, unless they need its room.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence

from msgspec.structs import replace

from fleet.scaling.placement import fits
from fleet.supervisor.core.slots import Phase, Process, Slot
from ipc.child import ProcessRole

WORKERS: tuple[ProcessRole, ...] = ("generator", "engine")
_CRASH_LOOP_FAILURES = 4  # in a row
# The wait between one worker becoming ready and the next one draining. The coordinator probes the new worker first.
_PICK_UP_SECONDS = 1


def of_role(slots: Iterable[Slot], *roles: ProcessRole) -> list[Slot]:
    return [slot for slot in slots if slot.spec.role in roles]


def served_listeners(frontends: Iterable[Process]) -> set[int]:
    return {fd for process in frontends if process.phase is Phase.READY for fd in process.spec.sockets}


def assign_listeners(slots: Collection[Slot], listeners: Sequence[int]) -> None:
    """Divides the listeners among the wanted frontends, and also gives those of a crash-looping one to a stable one.

    A spare listener is never closed, because closing would reset the connections in its queue.
    """
    wanted = sorted((slot for slot in of_role(slots, "frontend") if slot.wanted), key=lambda slot: slot.spec.slot)
    shares = {slot: list(listeners[index :: len(wanted)]) for index, slot in enumerate(wanted)}
    stable = [slot for slot in wanted if slot.failures < _CRASH_LOOP_FAILURES]
    for index, slot in enumerate(slot for slot in wanted if stable and slot not in stable):
        shares[stable[index % len(stable)]] += shares[slot]
    for slot, share in shares.items():
        if slot.spec.sockets != tuple(share):
            slot.spec = replace(slot.spec, sockets=tuple(share))


def due_for_replacement(slots: Collection[Slot], budget: int | None, now: float) -> Iterator[Process]:
    """Yields the outdated processes that may stop now. Retire each before taking the next, which may depend on it."""
    # Frontends are replaced first: if the new code or settings fail there, no working process has been stopped yet.
    frontends_updated = not any(slot.wanted and slot.rollout_pending for slot in of_role(slots, "frontend"))
    for slot in slots:
        for process in slot.processes:
            if not process.active or slot.is_current(process):
                continue
            if slot.spec.role == "frontend":
                due = _frontend_may_drain(slots, slot, process)
            elif slot.spec.role in WORKERS:
                due = process.phase is Phase.STARTING or (
                    frontends_updated and _worker_may_drain(slots, slot, process, budget, now)
                )
            else:  # A proxy that is no longer wanted is kept until the last generator has gone.
                due = frontends_updated and (
                    slot.wanted or not any(other.processes for other in of_role(slots, "generator"))
                )
            if due:
                yield process


def may_start(slots: Collection[Slot], slot: Slot, budget: int | None) -> bool:
    """Whether the slot needs a new process or must wake its own, and no old process is in the way."""
    if slot.spec.role == "frontend":
        return not any(slot.is_current(process) or process.phase is Phase.STARTING for process in slot.processes)
    if _awake(slot) or not _has_memory(slots, slot, budget):
        return False
    return not any(_released_resources(other, old) & slot.spec.resources for other in slots for old in _awake(other))


def _awake(slot: Slot) -> list[Process]:
    return [process for process in slot.processes if process.phase is not Phase.ASLEEP]


def _has_memory(slots: Collection[Slot], slot: Slot, budget: int | None) -> bool:
    """A process has its memory until it has exited or is asleep."""
    held = [process.spec.needs for other in slots for process in _awake(other)]
    return fits(slot.spec.needs._replace(devices=frozenset()), held, budget)


def _frontend_may_drain(slots: Collection[Slot], slot: Slot, process: Process) -> bool:
    if process.phase is Phase.STARTING:
        # Let an outdated frontend finish starting, or a run of reloads would leave its slot empty.
        return not slot.wanted or slot.up_to_date
    superseded = any(
        other.spawn_serial > process.spawn_serial and other.phase is Phase.READY for other in slot.processes
    )
    others = (other for each in of_role(slots, "frontend") for other in each.processes if other is not process)
    return (not slot.wanted or slot.up_to_date or superseded) and set(process.spec.sockets) <= served_listeners(others)


def _worker_may_drain(slots: Collection[Slot], slot: Slot, process: Process, budget: int | None, now: float) -> bool:
    others = [other for other in of_role(slots, *WORKERS) if other is not slot and other.wanted]
    # Drain at once if a worker that is waiting to start needs this one's port, devices or memory.
    waiting = [other for other in others if not _awake(other)]
    if any(_released_resources(slot, process) & other.spec.resources for other in waiting):
        return True
    releases_memory = process.spec.memory > (slot.spec.memory if slot.wanted else 0)
    if releases_memory and not all(_has_memory(slots, other, budget) for other in waiting):
        return True
    if any(0 <= now - new.ready_at < _PICK_UP_SECONDS for other in others for new in other.processes):
        return False
    unfinished = [other for other in others if other.rollout_pending]
    # Replace one worker at a time. A slot whose old process is still ready has not begun its update, and does not
    # block this one. A worker that is being removed waits until all updates are done.
    return all(slot.wanted and any(old.phase is Phase.READY for old in other.processes) for other in unfinished)


def _released_resources(slot: Slot, process: Process) -> frozenset[str]:
    """The ports and devices that the process holds and its slot no longer wants."""
    return process.spec.resources - slot.spec.resources if slot.wanted else process.spec.resources
