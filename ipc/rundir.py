"""The private directory that holds a running fleet's sockets and lock."""

import os
from pathlib import Path

COORDINATOR_SOCKET = "coordinator.sock"
SUPERVISOR_SOCKET = "supervisor.sock"
# The coordinator's last `Topology`, for a process that starts while the coordinator is away.
TOPOLOGY_FILE = "topology.msgpack"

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

    def zmq_endpoint(self, name: str) -> str:
        return f"ipc://{self.socket_path(name)}"

    def write(self, name: str, content: bytes) -> None:
        """Replaces a private file in one step, so that readers see the old content or the new."""
        partial = self.path / f".{name}.{os.getpid()}"
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(content)
        partial.replace(self.path / name)
