"""What a supervisor sends to the planner. The supervisor may be an older release, so the wire names are fixed."""

from typing import Any

from msgspec import Struct, field

from fleet.settings.sources import Sources


class BoundAddresses(Struct, frozen=True, kw_only=True):
    """The ports and paths that the supervisor took at its start, where the settings may say 0 or nothing."""

    port: int
    coordinator_port: int
    run_dir: str
    state_dir: str
    node_file: str = ""


class PlanRequest(Struct, frozen=True, kw_only=True):
    """Asks for the plan of a start, a reload or a scaling."""

    sources: Sources
    bound: BoundAddresses = field(name="held")
    planner_state: dict[str, Any] = field(default_factory=dict, name="memory")  # of the current plan
    counts: dict[str, int] | None = None  # to scale to; None for a start or a reload
    models: set[str] = set()  # those that other nodes' generators run
    # False from a supervisor of an earlier release, which runs fixed counts only and reconfigures no frontend.
    has_scaler: bool = False
