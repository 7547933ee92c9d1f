"""What a fleet should be running. A newer planner may send these to an older supervisor, so wire names are fixed."""

from typing import Any, Literal

from msgspec import Struct, field

from ipc.child import ProcessRole
from ipc.logs import LogSettings
from ipc.workers import WorkerSpec


class Probe(Struct, frozen=True, kw_only=True):
    """How to ask an engine whether it is ready, and whether it is alive."""

    kind: Literal["http", "tcp", "none"]
    host: str
    port: int
    ready_path: str
    live_path: str
    api_key: str | None = None


class Command(Struct, frozen=True, kw_only=True):
    """How to run a program that is not ours, and so sends no heartbeat."""

    argv: tuple[str, ...]
    env: dict[str, str]
    files: dict[str, str]
    working_dir: str | None
    probe: Probe


class ProcessSpec(Struct, frozen=True, kw_only=True):
    """One process that should run."""

    role: ProcessRole
    slot: int
    name: str
    # Covers whatever cannot change in a running process. The process is replaced when this or `sockets` changes.
    digest: str = field(name="version")
    sockets: tuple[int, ...] = ()
    settings: bytes = b""
    command: Command | None = None
    worker: WorkerSpec | None = None
    resources: frozenset[str] = field(default=frozenset(), name="claims")  # ports and devices
    start_timeout: float = 120  # since it last reported progress
    silence_timeout: float = 10
    stop_grace: float = 5  # on top of any drain

    @property
    def identity(self) -> tuple[str, tuple[int, ...]]:
        return self.digest, self.sockets


class Plan(Struct, frozen=True, kw_only=True, tag=True):
    """All the processes that should run, and the settings that the supervisor itself needs."""

    processes: tuple[ProcessSpec, ...]
    drain_timeout: float
    hang_timeout: float
    log: LogSettings
    node: int = 0
    # Other nodes' frontends send requests to this node's workers too.
    shares_workers: bool = field(default=False, name="shared")
    url: str = ""
    example: str = ""  # a curl line that this fleet answers
    warnings: tuple[str, ...] = ()
    # Opaque to the supervisor, which hands it back with the next `PlanRequest`.
    planner_state: dict[str, Any] = field(default_factory=dict, name="memory")
