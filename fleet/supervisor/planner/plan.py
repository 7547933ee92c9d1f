"""Checks new settings against the running fleet, fetches what they need, and makes the plan."""

from collections.abc import Callable
from dataclasses import replace as replace_loaded
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from fleet.schema.tree import SettingsError
from fleet.settings.load import Loaded, load
from fleet.supervisor.core.specs import Plan
from fleet.supervisor.planner.installed import check_installed, local_models, missing_programs
from fleet.supervisor.planner.messages import Order
from fleet.supervisor.planner.node import settle, with_foreign_models
from fleet.supervisor.planner.processes import make_plan

_FIXED = ("host", "port", "coordinator_host", "coordinator_port", "run_dir", "state_dir")
_COUNTS = ("http_workers", "generators", "prefill_generators", "decode_generators")


class Memory(Struct, kw_only=True):
    """What one plan's making leaves for the next."""

    text: str = ""
    configured: dict[str, Any] = {}  # the values of `_FIXED` and `_COUNTS`
    scaled: dict[str, int] = {}
    names_workers: bool = False
    has_keys: bool = False
    reloads: int = 0
    ports: dict[str, int] = {}
    node: dict[str, Any] = {}


def answer(order: Order, progress: Callable[[str], None]) -> Plan:
    memory, loaded = msgspec.convert(order.memory, Memory), load(order.sources)
    configured = {name: getattr(loaded.settings, name) for name in _FIXED + _COUNTS}
    if order.memory:
        _refuse_half_written(order, loaded, memory)
        _refuse_fixed_changes(loaded, memory)
    # A count set by `fleetctl scale` holds until the settings themselves change it.
    scaled = {name: count for name, count in memory.scaled.items() if configured[name] == memory.configured[name]}
    scaled |= order.counts or {}
    memory = Memory(
        text=order.sources.text,
        configured=configured,
        scaled=scaled,
        names_workers=loaded.names_workers,
        has_keys=bool(loaded.settings.api_keys),
        reloads=memory.reloads + (order.counts is None),
        ports=memory.ports,
        node=memory.node,
    )
    if scaled:
        flags = order.sources.flags | {name.replace("_", "-"): str(count) for name, count in scaled.items()}
        loaded = load(replace(order.sources, flags=flags))
    held = {name: value for name, value in asdict(order.held).items() if name in _FIXED}
    loaded = replace_loaded(loaded, settings=replace(loaded.settings, **held))
    check_installed(loaded)
    for error in missing_programs(loaded):  # A roll would find out only after it had stopped a working engine.
        raise error
    node = None
    if loaded.settings.cluster.is_node or memory.node:
        loaded, node = settle(loaded, order.held.node_file, memory.node, memory.ports, progress)
    models = with_foreign_models(loaded, local_models(loaded, progress), order.models, progress)
    plan = make_plan(loaded, models, node, memory.reloads, memory.ports)
    return replace(plan, memory=asdict(memory))


def _refuse_half_written(order: Order, loaded: Loaded, memory: Memory) -> None:
    """A file that is cut short is often valid YAML, and what it has lost falls back to the defaults."""
    name, text = order.sources.config, order.sources.text
    if memory.text.strip() and not text.strip():
        raise SettingsError(f"{name} is empty; if you mean the defaults, write {{}} in it")
    if not text.endswith("\n") and memory.text.startswith(text) and memory.text[len(text) :].strip():
        raise SettingsError(f"{name} looks cut short in its last line; if it is complete, end it with a newline")
    if memory.names_workers and not loaded.names_workers:
        raise SettingsError(f"{name} no longer names any worker; if you mean the default one, write `generators: 1`")
    if memory.has_keys and not loaded.settings.api_keys and not loaded.tree.has("api_keys"):
        raise SettingsError(f"{name} no longer has API keys; if you mean to serve without, write `api_keys: []`")


def _refuse_fixed_changes(loaded: Loaded, memory: Memory) -> None:
    for name in _FIXED:
        before, after = memory.configured[name], getattr(loaded.settings, name)
        if before != after:
            change = " to ".join("its default" if value is None else str(value) for value in (before, after))
            raise loaded.tree.find(name).error(f"{name} cannot change in a running fleet (from {change}); restart it")
