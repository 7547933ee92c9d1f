"""What a supervisor sends to the planner. The supervisor may be an older release, so the wire names are fixed."""

from typing import Any

from msgspec import Struct, field

from fleet.settings.sources import Sources


class BoundAddresses(Struct, frozen=True, kw_only=True):
    """What the supervisor holds: its choice for each setting that may be 0 or unset, and its seat in a cluster."""

    port: int
    coordinator_port: int
    run_dir: str
    state_dir: str
    node_file: str = ""


class PlanRequest(Struct, frozen=True, kw_only=True):
    sources: Sources
    bound: BoundAddresses = field(name="held")
    planner_state: dict[str, Any] = field(default_factory=dict, name="memory")  # of the plan in force
    counts: dict[str, int] | None = None  # to scale to; None for a start or a reload
    models: set[str] = set()  # those that other nodes' generators run
