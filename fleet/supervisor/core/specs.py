"""What a fleet should be running. A newer planner may send these to an older supervisor, so wire names are fixed."""

from typing import Any, Literal

from msgspec import Struct, field

from fleet.scaling.placement import Needs
from ipc.child import ProcessRole
from ipc.logs import LogSettings
from ipc.workers import Role, WorkerSpec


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
    sleep_routes: tuple[str, str] | None = None  # to sleep, and to wake
    adapter_routes: tuple[str, str] | None = None  # to load a LoRA adapter, and to unload one
    admin_key: str | None = None  # for both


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
    group: str = ""
    memory: int = 0
    devices: frozenset[str] = frozenset()  # those that it must have to itself while it is placed
    env: dict[str, str] = {}  # for one of Fleet's own processes

    @property
    def needs(self) -> Needs:
        return Needs(self.memory, self.devices)

    @property
    def identity(self) -> tuple[str, tuple[int, ...]]:
        return self.digest, self.sockets


class Group(Struct, frozen=True, kw_only=True):
    """Replicas that are alike, and the range of their number."""

    name: str
    models: tuple[str, ...]  # empty: only its engines know
    replicas: tuple[ProcessSpec, ...]  # each place where one could run
    min_replicas: int
    max_replicas: int
    idle_timeout: float
    role: Role = "any"
    routed: bool = True
    has_generators: bool = False
    can_overlap: bool = True  # A changed replica's successor may start beside it, under another name.
    adapters: dict[str, str] = {}  # by name: a folder or a hub id
    problem: str = ""  # why it cannot run until it has been planned again

    @property
    def devices(self) -> frozenset[str]:
        return frozenset[str]().union(*(spec.devices for spec in self.replicas))

    def spec_of(self, name: str) -> ProcessSpec:
        return next(spec for spec in self.replicas if spec.name == name)


class Plan(Struct, frozen=True, kw_only=True, tag=True):
    """All the processes that should run, and the settings that the supervisor itself needs."""

    processes: tuple[ProcessSpec, ...]  # with each group's minimum, which is all that an earlier release runs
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
    groups: tuple[Group, ...] = ()
    memory_budget: int | None = None
    sleep_budget: int = 0  # the `memory` of the replicas that may sleep at once
    has_outside_workers: bool = False  # Upstreams, discovery or other nodes may serve even if no group can.
