"""Replaces each preset among the `engines` with plain entries, one for each instance."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from fleet.launcher.devices import VARIABLES, DeviceAllocator, Inventory, host_inventory, parse_devices
from fleet.launcher.entry import Accelerator, LayoutError, PresetEntry, require
from fleet.launcher.ports import PortAllocator, PortBlock
from fleet.launcher.presets import PRESETS
from fleet.launcher.presets.base import RENDEZVOUS_PORTS, Instance
from fleet.launcher.rules import check_entry, check_pair
from fleet.schema.convert import convert
from fleet.schema.fields import fields_of
from fleet.schema.settings import Settings
from fleet.schema.tree import ConfigNode, overlay
from fleet.schema.workers import EngineCommand, WorkerOptions
from ipc.addresses import AddressError, Endpoint, parse_addresses

# These keys go to the plain entry as they were written, so that a mistake keeps its line
# and a secret is expanded only once.
_COPIED_KEYS = {*fields_of(WorkerOptions), "env", "working_dir", "start_timeout", "liveness_timeout", "stop_timeout"}
_RENDEZVOUS_PORT = {"any": 5300, "prefill": 6300, "decode": 7300}


@dataclass
class _Layout:
    """A preset entry, with its devices and instances."""

    entry: PresetEntry
    node: ConfigNode
    accelerator: Accelerator
    devices: list[str] = field(default_factory=list)
    leader: tuple[str, int] | None = None
    instances: list[Instance] = field(default_factory=list)

    @contextlib.contextmanager
    def located_errors(self) -> Iterator[PresetEntry]:
        try:
            yield self.entry
        except LayoutError as error:
            raise self.node.find(error.key).error(f"{self.entry.label}: {error}") from None

    @property
    def devices_needed(self) -> int:
        return PRESETS[self.entry.preset].devices_needed(self.entry) * self.entry.instances


def expand_presets(tree: ConfigNode, inventory: Inventory | None = None) -> ConfigNode:
    """`inventory` stands in for this machine's devices."""
    listed = tree.find("engines")
    nodes = [] if not tree.has("engines") else listed.value if isinstance(listed.value, list) else [listed]
    if not isinstance(tree.value, dict) or not any(node.has("preset") for node in nodes):
        return tree
    own = convert(_only(tree, {"port", "coordinator_port"}), Settings)
    ports = PortAllocator(own.port)
    devices = DeviceAllocator(host_inventory() if inventory is None else inventory)
    ports.mark_used([own.port], "the fleet")
    ports.mark_used([own.coordinator_port], "the coordinator")
    layouts: dict[int, _Layout] = {}
    for index, node in enumerate(nodes):
        if node.has("preset"):
            entry = convert(node, PresetEntry, f"engines[{index}]")
            layouts[index] = _Layout(entry, node, entry.accelerator or devices.default_kind)
        else:
            _mark_command_resources(convert(node, EngineCommand, f"engines[{index}]"), ports, devices)
    _lay_out(list(layouts.values()), ports, devices)
    expanded = [
        item
        for index, node in enumerate(nodes)
        for item in (_entries(layouts[index], list(layouts.values())) if index in layouts else [node])
    ]
    return replace(tree, value={**tree.value, "engines": replace(listed, value=expanded)})


def _only(node: ConfigNode, keys: set[str]) -> ConfigNode:
    items = node.value.items() if isinstance(node.value, dict) else ()
    spelt = {key.replace("-", "_"): item for key, item in items if item.value is not None}
    return replace(node, value={key: item for key, item in spelt.items() if key in keys})


def _mark_command_resources(command: EngineCommand, ports: PortAllocator, devices: DeviceAllocator) -> None:
    if command.port:
        ports.mark_used(range(command.port, command.port + command.replicas), command.name)
    for kind, variable in VARIABLES.items():
        if variable == command.device_variable:
            devices.mark_used(kind, list(command.devices), command.name)


def _lay_out(layouts: list[_Layout], ports: PortAllocator, devices: DeviceAllocator) -> None:
    """Claims the ports and devices that entries name, and then hands out the rest."""
    for index, layout in enumerate(layouts):
        with layout.located_errors() as entry:
            check_entry(entry)
            for earlier in layouts[:index]:
                check_pair(entry, earlier.entry)
            _claim_ports(layout, ports)
            _claim_devices(layout, devices)
    for layout in layouts:
        with layout.located_errors() as entry:
            layout.devices = layout.devices or devices.take(layout.accelerator, layout.devices_needed, entry.label)
            dry_run = _instance(layout, 0, PortBlock(0))
            PRESETS[entry.preset].launch(dry_run)
            if entry.port and not dry_run.spare_ports.used:
                blocks = [PortBlock(0)] * entry.instances
            else:
                blocks = ports.blocks(entry.label, entry.instances, dry_run.spare_ports.used)
            layout.instances = [_instance(layout, index, block) for index, block in enumerate(blocks)]


def _claim_ports(layout: _Layout, ports: PortAllocator) -> None:
    entry = layout.entry
    if entry.port:
        ports.claim(range(entry.port, entry.port + entry.instances), entry.label, "port")
    if entry.leader:
        layout.leader = _address(entry.leader, "leader", _RENDEZVOUS_PORT[entry.engine_role])
        first = layout.leader[1] - 1
        if not entry.node_rank:
            ports.claim(range(first, first + entry.instances * RENDEZVOUS_PORTS), entry.label, "leader")


def _claim_devices(layout: _Layout, devices: DeviceAllocator) -> None:
    entry = layout.entry
    needed = layout.devices_needed
    kinds = PRESETS[layout.entry.preset].accelerators
    unfit = f"{entry.preset} runs on {', '.join(kinds)}, not on {layout.accelerator}"
    runs_there = layout.accelerator in kinds
    require(runs_there or not (needed or entry.accelerator == "cpu"), "accelerator", unfit)
    require(not (entry.devices and entry.accelerator == "cpu"), "devices", "`accelerator: cpu` takes no `devices`")
    if not entry.devices:
        require(not entry.share_devices, "share_devices", "list the `devices` to share")
        return
    listed = parse_devices(entry.devices)
    require(
        len(listed) >= needed, "devices", f"instances x tp x dp x pp needs {needed} devices here, not {len(listed)}"
    )
    layout.devices = listed[:needed]
    for share in _shares(layout):
        require(len(set(share)) == len(share), "devices", f"one instance would get {', '.join(share)}")
    devices.claim(layout.accelerator, layout.devices, entry.label, entry.share_devices)


def _shares(layout: _Layout) -> list[list[str]]:
    each = PRESETS[layout.entry.preset].devices_needed(layout.entry)
    return [layout.devices[index * each : (index + 1) * each] for index in range(layout.entry.instances)]


def _instance(layout: _Layout, index: int, block: PortBlock) -> Instance:
    entry = layout.entry
    leader = layout.leader
    path = layout.node.find("model").base / os.path.expanduser(entry.model)
    return Instance(
        entry=entry,
        model=os.path.normpath(path) if os.path.exists(path) else entry.model,
        port=entry.port + index if entry.port else block.take(),
        spare_ports=block,
        accelerator=layout.accelerator,
        leader=leader and (leader[0], leader[1] + index * RENDEZVOUS_PORTS),
        master=None,
    )


def _master(entry: PresetEntry, layouts: list[_Layout]) -> tuple[str, int] | None:
    if not entry.disaggregated or "master" not in PRESETS[entry.preset].own_keys:
        return None
    if entry.master:
        return _address(entry.master, "master", None)
    masters = [
        each.instances[0]
        for each in layouts
        if each.entry.engine_role == "master" and each.entry.served == entry.served
    ]
    require(len(masters) == 1, "role", "it needs one entry with `role: master` for its model, or `master: host:port`")
    return masters[0].dial_host, masters[0].port


def _address(text: str, key: str, default_port: int | None) -> tuple[str, int]:
    has_port = ":" in text.rpartition("]")[2]
    require(has_port or default_port, key, f"write `{key}` as host:port")
    try:
        addresses = parse_addresses(text if has_port else f"{text}:{default_port}")
    except AddressError as error:
        raise LayoutError(key, str(error)) from None
    require(len(addresses) == 1, key, f"`{key}` is one address")
    endpoint = Endpoint.of(addresses[0].url)
    return endpoint.host, endpoint.port


def _entries(layout: _Layout, layouts: list[_Layout]) -> Iterator[ConfigNode]:
    with layout.located_errors() as entry:
        engine = PRESETS[entry.preset]
        master = _master(entry, layouts)
    copied = _only(layout.node, _COPIED_KEYS)
    for index, (instance, devices) in enumerate(zip(layout.instances, _shares(layout), strict=True)):
        launch = engine.launch(replace(instance, master=master))
        settings = {
            "name": f"{entry.label}-{index}",
            "numbered": False,
            "command": [*(entry.command or engine.program), *launch.args, *entry.args],
            "env": launch.env,
            "host": instance.dial_host,
            "port": instance.port,
            "role": entry.worker_role,
            "engine": entry.preset,
            "devices": devices,
            "device_variable": VARIABLES.get(layout.accelerator),
            **launch.settings,
        }
        yield overlay(layout.node.with_data(settings), copied)
