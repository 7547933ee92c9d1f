"""Checks new settings against the running fleet, fetches what they need, and makes the plan."""

from collections.abc import Callable
from dataclasses import replace as replace_loaded
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from fleet.schema.tree import SettingsError
from fleet.settings.load import LoadedSettings, load
from fleet.supervisor.core.specs import Plan
from fleet.supervisor.planner.cluster import join_cluster, with_foreign_models
from fleet.supervisor.planner.installed import check_installed, local_models, missing_programs
from fleet.supervisor.planner.messages import PlanRequest
from fleet.supervisor.planner.processes import describe_processes

_FIXED = ("host", "port", "coordinator_host", "coordinator_port", "run_dir", "state_dir")
_COUNTS = ("http_workers", "generators", "prefill_generators", "decode_generators")


class PlannerState(Struct, kw_only=True):
    """What one run of the planner leaves for the next, which may be of a later release."""

    text: str = ""
    configured: dict[str, Any] = {}  # the values of `_FIXED` and `_COUNTS`
    scaled: dict[str, int] = {}
    names_workers: bool = False
    has_keys: bool = False
    reloads: int = 0
    ports: dict[str, int] = {}
    node: dict[str, Any] = {}
    generator_indexes: dict[str, int] = {}


def build_plan(request: PlanRequest, progress: Callable[[str], None]) -> Plan:
    state = msgspec.convert(request.planner_state, PlannerState)
    loaded = load(request.sources)
    configured = {name: getattr(loaded.settings, name) for name in _FIXED + _COUNTS}
    if request.planner_state:
        _refuse_half_written(request, loaded, state)
        _refuse_fixed_changes(loaded, state)
    # A count set by `fleetctl scale` holds until the settings themselves change it.
    scaled = {name: count for name, count in state.scaled.items() if configured[name] == state.configured[name]}
    scaled |= request.counts or {}
    state = PlannerState(
        text=request.sources.text,
        configured=configured,
        scaled=scaled,
        names_workers=loaded.names_workers,
        has_keys=bool(loaded.settings.api_keys),
        reloads=state.reloads + (request.counts is None),
        ports=state.ports,
        node=state.node,
        generator_indexes=state.generator_indexes,
    )
    if scaled:
        flags = request.sources.flags | {name.replace("_", "-"): str(count) for name, count in scaled.items()}
        loaded = load(replace(request.sources, flags=flags))
    bound = {name: value for name, value in asdict(request.bound).items() if name in _FIXED}
    loaded = replace_loaded(loaded, settings=replace(loaded.settings, **bound))
    check_installed(loaded)
    # Refuse a missing program now. A rollout would find it only after stopping a working engine.
    for error in missing_programs(loaded):
        raise error
    node = None
    if loaded.settings.cluster.is_node or state.node:
        loaded, node = join_cluster(loaded, request.bound.node_file, state.node, state.ports, progress)
    models = with_foreign_models(loaded, local_models(loaded, progress), request.models, progress)
    plan = describe_processes(loaded, models, node, state.reloads, state.ports, state.generator_indexes)
    return replace(plan, planner_state=asdict(state))


def _refuse_half_written(request: PlanRequest, loaded: LoadedSettings, state: PlannerState) -> None:
    """Refuses a file that looks truncated. Such a file is often valid YAML, and would bring in the defaults."""
    name = request.sources.config
    text = request.sources.text
    if state.text.strip() and not text.strip():
        raise SettingsError(f"{name} is empty; if you mean the defaults, write {{}} in it")
    if not text.endswith("\n") and state.text.startswith(text) and state.text[len(text) :].strip():
        raise SettingsError(f"{name} looks cut short in its last line; if it is complete, end it with a newline")
    if state.names_workers and not loaded.names_workers:
        raise SettingsError(f"{name} no longer names any worker; if you mean the default one, write `generators: 1`")
    if state.has_keys and not loaded.settings.api_keys and not loaded.tree.has("api_keys"):
        raise SettingsError(f"{name} no longer has API keys; if you mean to serve without, write `api_keys: []`")


def _refuse_fixed_changes(loaded: LoadedSettings, state: PlannerState) -> None:
    for name in _FIXED:
        before = state.configured[name]
        after = getattr(loaded.settings, name)
        if before != after:
            change = " to ".join("its default" if value is None else str(value) for value in (before, after))
            raise loaded.tree.find(name).error(f"{name} cannot change in a running fleet (from {change}); restart it")
