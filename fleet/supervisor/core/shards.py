"""Which shard of the shared counters a new process writes to."""

from collections.abc import Iterable

from fleet.supervisor.core.slots import Process
from fleet.supervisor.core.specs import ProcessSpec
from ipc.counters import SHARDS
from ipc.snowflake import PROCESS_IDS

SUPERVISOR_SHARD = SHARDS - 1
_SHARDS = {"coordinator": range(1), "frontend": range(1, PROCESS_IDS)}
_OTHER_SHARDS = range(PROCESS_IDS, SUPERVISOR_SHARD)


def free_shard(spec: ProcessSpec, processes: Iterable[Process]) -> int | None:
    """A shard has one writer, so it is in use until its process is reaped."""
    used = {process.shard for process in processes}
    shards = () if spec.command else _SHARDS.get(spec.role, _OTHER_SHARDS)
    return next((shard for shard in shards if shard not in used), None)
