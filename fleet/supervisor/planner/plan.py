"""Checks new settings against the running fleet, fetches what they need, and makes the plan."""

import secrets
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
from fleet.supervisor.planner.installed import check_installed, missing_programs
from fleet.supervisor.planner.messages import PlanRequest
from fleet.supervisor.planner.model_files import model_files
from fleet.supervisor.planner.processes import describe_processes
from fleet.supervisor.planner.replicas import describe_groups
from fleet.supervisor.planner.trial import check_starts
from fleet.supervisor.planner.upgrades import check_imports, for_upgrades, keep_engines
from ipc.control import UPGRADE_COUNTS
from ipc.version import code_fingerprint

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
    admin_key: str = ""  # for engines' own admin routes
    code: str = ""  # the fingerprint at the last start, reload or upgrade
    upgrades: int = 0
    engine_digests: dict[str, tuple[str, str]] = {}  # by name: that of its command, and the one that it runs under
    failing: list[str] = []  # the groups that lack their program or their model's files


def build_plan(request: PlanRequest, progress: Callable[[str], None]) -> Plan:
    state = before = msgspec.convert(request.planner_state, PlannerState)
    is_reload = request.counts is None
    is_upgrade = request.counts == UPGRADE_COUNTS
    loaded = load(request.sources)
    configured = {name: getattr(loaded.settings, name) for name in _FIXED + _COUNTS}
    if request.planner_state:
        _refuse_half_written(request, loaded, state)
        _refuse_fixed_changes(loaded, state)
        _refuse_unnamed_model(request, loaded)
    if not request.has_scaler:
        _refuse_scaling(loaded)
    may_fail = set(state.failing) if request.planner_state else {group.name for group in loaded.groups}
    # A count set by `fleetctl scale` holds until the settings themselves change it.
    scaled = {name: count for name, count in state.scaled.items() if configured[name] == state.configured[name]}
    if request.counts and not is_upgrade:
        scaled |= request.counts
    state = PlannerState(
        text=request.sources.text,
        configured=configured,
        scaled=scaled,
        names_workers=loaded.names_workers,
        has_keys=bool(loaded.settings.api_keys),
        reloads=state.reloads + is_reload,
        ports=state.ports,
        node=state.node,
        admin_key=state.admin_key or secrets.token_hex(16),
        generator_indexes=state.generator_indexes,
        # A scaling moves no running process to new code.
        code=code_fingerprint() if is_reload or is_upgrade or not state.code else state.code,
        upgrades=state.upgrades + is_upgrade,
        engine_digests={} if is_reload else state.engine_digests,
    )
    if scaled:
        flags = request.sources.flags | {name.replace("_", "-"): str(count) for name, count in scaled.items()}
        loaded = load(replace(request.sources, flags=flags))
    bound = {name: value for name, value in asdict(request.bound).items() if name in _FIXED}
    loaded = replace_loaded(loaded, settings=replace(loaded.settings, **bound))
    check_installed(loaded)
    unlaunchable = {group.name: error for group in loaded.groups for error in missing_programs([group])}
    _refuse_failures(loaded, unlaunchable, may_fail)
    node = None
    if loaded.settings.cluster.is_node or state.node:
        loaded, node = join_cluster(loaded, request.bound.node_file, state.node, state.ports, progress)
    files = model_files(loaded, progress)
    errors = unlaunchable | files.errors
    _refuse_failures(loaded, errors, may_fail)
    has_new_code = is_upgrade or before.code not in ("", state.code)
    if has_new_code:
        check_imports(loaded, files.folders if is_upgrade else {})
    state.failing = list(errors)
    loaded.warnings.extend(map(str, errors.values()))
    models = with_foreign_models(loaded, tuple(files.models.values()), request.models, progress)
    problems = {name: str(error) for name, error in files.errors.items()}
    groups = describe_groups(loaded, files.folders, problems, state.ports, state.generator_indexes, state.admin_key)
    groups = keep_engines(groups, state.engine_digests, loaded.warnings, is_upgrade=is_upgrade)
    plan = describe_processes(
        loaded, groups, models, node, code=state.code, reloads=state.reloads, reconfigures_frontends=request.has_scaler
    )
    if has_new_code:
        check_starts(plan)
    plan = for_upgrades(plan, state.upgrades)
    return replace(plan, planner_state=asdict(state))


def _refuse_failures(loaded: LoadedSettings, errors: dict[str, SettingsError], may_fail: set[str]) -> None:
    """A fleet starts without the groups that cannot run, if any other can. A change may break no further group."""
    for name, error in errors.items():
        if name not in may_fail:
            raise error
    can_run = any(group.count.most and group.name not in errors for group in loaded.groups)
    if errors and not (can_run or loaded.has_outside_workers):
        raise next(iter(errors.values()))


def _refuse_unnamed_model(request: PlanRequest, loaded: LoadedSettings) -> None:
    """Otherwise a fleet of other engines would begin to serve the default model."""
    adds_generators = any(count for name, count in (request.counts or {}).items() if name.endswith("generators"))
    if adds_generators and not (loaded.settings.generator_count or loaded.tree.has("model")):
        names = ", ".join(group.name for group in loaded.groups)
        advice = f"; to scale an entry ({names}), use `fleetctl scale NAME=N`" if names else ""
        raise SettingsError(f"which model should the generators run? Set `model` in the settings and reload{advice}")


def _refuse_scaling(loaded: LoadedSettings) -> None:
    for group in loaded.groups:
        has_devices = group.embedded and group.embedded.devices
        if not group.count.is_fixed or group.adapters or has_devices:
            raise group.node.error(f"the running supervisor is too old to run {group.name}; restart the fleet")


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
