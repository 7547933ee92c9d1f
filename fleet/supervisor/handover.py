"""What a supervisor hands to the code that replaces it in an upgrade.

The state is msgpack in an anonymous file, since it holds secrets. Descriptors keep their numbers across the exec.

Every later release must read this format. The names of the fields, down to the private ones of the dataclasses in
`core`, are part of it. A new field needs a default. Any other change raises `FORMAT`, and needs a conversion from the
earlier formats in `decode`. A test reads a committed sample of each format.
"""

import os
from typing import BinaryIO

import msgspec
from msgspec import Struct

from fleet.supervisor.control.server import CallerState
from fleet.supervisor.core.scaler import ScalerState
from fleet.supervisor.core.slots import ReconcilerState
from fleet.supervisor.errors import StartError
from fleet.supervisor.rollout_queue import RolloutState
from fleet.supervisor.system.children import ChildrenState
from fleet.supervisor.system.output import LogState
from fleet.supervisor.system.resources import ResourcesState
from fleet.supervisor.system.spawner import SpawnerState
from ipc.child import FleetState, Restart

FORMAT = 1


class _Header(Struct):
    format: int


class Handover(Struct, kw_only=True):
    """A supervisor with no change, command or call to an engine under way."""

    format: int
    made_at: float  # Unix time
    process_name: str
    clock: float
    resources: ResourcesState
    spawner: SpawnerState
    children: ChildrenState
    callers: list[CallerState]
    log: LogState
    reconciler: ReconcilerState
    scaler: ScalerState
    rollouts: RolloutState
    fleet: FleetState
    restarts: list[Restart]
    listed_models: dict[str, tuple[str, ...]]
    systemd_state: str
    is_announced: bool

    @property
    def descriptors(self) -> list[int]:
        """All those that the state names."""
        resources = self.resources
        children = self.children.by_pid.values()
        named = [
            *resources.listeners,
            resources.admin,
            resources.node_lock,
            resources.run_dir.lock,
            *resources.run_dir.listeners.values(),
            self.spawner.guardian.pipe if self.spawner.guardian else None,
            self.children.counters,
            *(child.output.descriptor for child in children),
            *(child.channel.descriptor for child in children if child.channel),
            *(caller.channel.descriptor for caller in self.callers),
            self.log.files.lock,
        ]
        return [descriptor for descriptor in named if descriptor is not None]


def write(handover: Handover) -> BinaryIO:
    """Returns the file, ready to be read."""
    content = msgspec.msgpack.encode(handover)
    file = open(os.memfd_create("fleet-handover"), "w+b")  # noqa: SIM115
    file.write(content)
    file.seek(0)
    return file


def decode(content: bytes) -> Handover:
    """Raises `StartError`."""
    try:
        found = msgspec.msgpack.decode(content, type=_Header).format
        if found == FORMAT:
            return msgspec.msgpack.decode(content, type=Handover)
        cause = f"it has format {found}, and this release reads {FORMAT}"
    except msgspec.DecodeError as error:
        cause = str(error)
    raise StartError(f"the running supervisor's state cannot be read: {cause}")
