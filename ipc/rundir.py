"""The private directory that holds a running fleet's sockets and lock."""

import contextlib
import os
from pathlib import Path

from ipc.state_file import write_atomically

LOCK_FILE = "lock"  # holds the supervisor's pid
# A socket's name is that of its process, a dot and one word.
COORDINATOR_SOCKET = "coordinator.sock"
SUPERVISOR_SOCKET = "supervisor.sock"
# The coordinator's last `Topology`, for a process that starts while the coordinator is away.
TOPOLOGY_FILE = "topology.msgpack"
# What a coordinator leaves for its successor.
WORKER_OVERRIDES_FILE = "workers.json"
CPU_FILE = "cpu.json"
ENERGY_FILE = "energy.json"
HISTORY_FILE = "history.msgpack"
QUOTAS_FILE = "quotas.msgpack"
NODE_STATES_FILE = "nodes.msgpack"
DISCOVERY_FILE = "discovered.msgpack"
ROUTING_FILE = "routing.snapshot"
COORDINATOR_FILES = (
    TOPOLOGY_FILE,
    WORKER_OVERRIDES_FILE,
    CPU_FILE,
    ENERGY_FILE,
    HISTORY_FILE,
    QUOTAS_FILE,
    NODE_STATES_FILE,
    DISCOVERY_FILE,
    ROUTING_FILE,
)

_MAX_SOCKET_PATH = 107


class RunDir:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).absolute()
        self._descriptor: int | None = None

    def socket_path(self, name: str) -> str:
        """A path that fits `sun_path` however deep the directory is. It is valid in this process only."""
        direct = str(self.path / name)
        if len(os.fsencode(direct)) <= _MAX_SOCKET_PATH:
            return direct
        if self._descriptor is None:
            self._descriptor = os.open(self.path, os.O_PATH | os.O_DIRECTORY)
        return f"/proc/self/fd/{self._descriptor}/{name}"

    def refresh(self) -> None:
        """Points the paths that `socket_path` has given at the present directory, which may have been made again."""
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                present = os.open(self.path, os.O_PATH | os.O_DIRECTORY)
                os.dup2(present, self._descriptor, inheritable=False)
                os.close(present)

    def zmq_endpoint(self, name: str) -> str:
        return f"ipc://{self.socket_path(name)}"

    def write(self, name: str, content: bytes) -> None:
        write_atomically(self.path / name, content)
