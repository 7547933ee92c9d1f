"""Gives each instance of a preset entry its devices and its ports.

An entry also gets spare instances. They are the other places where one of its replicas could run, so that the
supervisor can scale, move or replace a replica by itself.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from fleet.launcher.devices import VARIABLES, DeviceAllocator, Use, parse_devices
from fleet.launcher.entry import Accelerator, LayoutError, PresetEntry, require
from fleet.launcher.ports import PortAllocator, PortBlock
from fleet.launcher.presets import PRESETS
from fleet.launcher.presets.base import RENDEZVOUS_PORTS, Instance
from fleet.launcher.rules import check_entry, check_pair
from fleet.schema.replicas import ReplicaCount
from fleet.schema.tree import ConfigNode
from fleet.schema.workers import EngineCommand
from ipc.addresses import AddressError, Endpoint, parse_addresses

# `fleetctl scale` can raise a fixed count to this.
_SCALABLE_TO = 8
_RENDEZVOUS_PORT = {"any": 5300, "prefill": 6300, "decode": 7300}


def instances_with_spares(count: ReplicaCount) -> int:
    """An entry with one replica at most still gets a second instance, for that replica's replacement."""
    return max(count.most, _SCALABLE_TO if count.is_fixed else 2)


@dataclass
class Layout:
    """A preset entry, with its instances and the devices of each."""

    entry: PresetEntry
    node: ConfigNode
    accelerator: Accelerator
    has_devices: bool
    shares: list[list[str]] = field(default_factory=list)
    leader: tuple[str, int] | None = None
    instances: list[Instance] = field(default_factory=list)

    @contextlib.contextmanager
    def located_errors(self) -> Iterator[PresetEntry]:
        try:
            yield self.entry
        except LayoutError as error:
            raise self.node.find(error.key).error(f"{self.entry.label}: {error}") from None

    @property
    def devices_each(self) -> int:
        return PRESETS[self.entry.preset].devices_needed(self.entry)

    def add_shares(self, devices: list[str]) -> None:
        each = self.devices_each
        self.shares += [devices[start : start + each] for start in range(0, len(devices) - each + 1, each)]

    def add_instance(self, block: PortBlock) -> None:
        self.instances.append(self.instance(len(self.instances), block))

    def instance(self, index: int, block: PortBlock) -> Instance:
        entry = self.entry
        return Instance(
            entry=entry,
            model=self.node.find("model").folder_or_id(entry.model),
            port=entry.port + index if entry.port else block.take(),
            spare_ports=block,
            accelerator=self.accelerator,
            leader=self.leader and (self.leader[0], self.leader[1] + index * RENDEZVOUS_PORTS),
            master=None,
            has_devices=self.has_devices,
        )

    def ports_each(self) -> int:
        dry_run = self.instance(0, PortBlock(0))
        PRESETS[self.entry.preset].launch(dry_run)
        return dry_run.spare_ports.used


def use_of(count: ReplicaCount, shares: bool) -> Use:
    return Use.SHARED if shares else Use.ALONE if count.is_fixed else Use.IN_TURNS


def mark_command_resources(command: EngineCommand, ports: PortAllocator, devices: DeviceAllocator) -> None:
    if command.port:
        ports.mark_used(range(command.port, command.port + command.count.most), command.name)
    for kind, variable in VARIABLES.items():
        if variable == command.device_variable:
            devices.mark_used(kind, list(command.devices), command.name, use_of(command.count, command.share_devices))


def lay_out(layouts: list[Layout], ports: PortAllocator, devices: DeviceAllocator) -> None:
    """Claims what entries name, then hands out what fixed counts need, and leaves the rest to be used in turns."""
    for index, layout in enumerate(layouts):
        with layout.located_errors() as entry:
            check_entry(entry)
            for earlier in layouts[:index]:
                check_pair(entry, earlier.entry)
            _claim_ports(layout, ports)
            _claim_devices(layout, devices)
    for layout in layouts:
        with layout.located_errors() as entry:
            if entry.count.is_fixed:
                _add_fixed_instances(layout, ports, devices)
    for layout in layouts:
        with layout.located_errors() as entry:
            _add_movable_shares(layout, devices)
            _add_movable_instances(layout, ports, entry.count.most)
    for layout in layouts:
        with contextlib.suppress(LayoutError):  # An entry can do without the spares for which no ports are left.
            _add_movable_instances(layout, ports, _instances_in_all(layout))


def _claim_ports(layout: Layout, ports: PortAllocator) -> None:
    entry = layout.entry
    if entry.port:
        ports.claim(range(entry.port, entry.port + entry.count.most), entry.label, "port")
    if entry.leader:
        layout.leader = parse_address(entry.leader, "leader", _RENDEZVOUS_PORT[entry.engine_role])
        first = layout.leader[1] - 1
        if not entry.node_rank:
            ports.claim(range(first, first + entry.count.most * RENDEZVOUS_PORTS), entry.label, "leader")


def _claim_devices(layout: Layout, devices: DeviceAllocator) -> None:
    entry = layout.entry
    count = entry.count
    needed = layout.devices_each * (count.most if count.is_fixed else max(1, count.least))
    kinds = PRESETS[entry.preset].accelerators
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
    if layout.devices_each:
        layout.add_shares(listed)
    for share in layout.shares:
        require(len(set(share)) == len(share), "devices", f"one instance would get {', '.join(share)}")
    claimed = listed[:needed] if count.is_fixed else listed
    devices.claim(layout.accelerator, claimed, entry.label, use_of(count, entry.share_devices))


def _add_fixed_instances(layout: Layout, ports: PortAllocator, devices: DeviceAllocator) -> None:
    entry = layout.entry
    count = entry.count.most
    if layout.devices_each and not entry.devices:
        layout.add_shares(devices.take(layout.accelerator, layout.devices_each * count, entry.label))
    ports_each = layout.ports_each()
    for block in ports.blocks(entry.label, count, ports_each) if ports_each else [PortBlock(0)] * count:
        layout.add_instance(block)


def _add_movable_shares(layout: Layout, devices: DeviceAllocator) -> None:
    """Adds the devices that the entry may use at times, if it names none."""
    count = layout.entry.count
    each = layout.devices_each
    if layout.entry.devices or not each:
        return
    if layout.has_devices:
        free = devices.left_for_turns(layout.accelerator)
        devices.require_enough(layout.accelerator, 0 if count.is_fixed else each * max(1, count.least), free)
    else:
        free = devices.take(layout.accelerator, each * (instances_with_spares(count) - len(layout.shares)), "")
    layout.add_shares(free)


def _instances_in_all(layout: Layout) -> int:
    entry = layout.entry
    if entry.port or entry.leader or entry.engine_role == "master":  # Spares would need ports that were not asked for.
        return entry.count.most
    return len(layout.shares) or instances_with_spares(entry.count)


def _add_movable_instances(layout: Layout, ports: PortAllocator, total: int) -> None:
    """Adds instances that run only at times, up to `total` or until each share of the devices has one."""
    ports_each = layout.ports_each()
    for index in range(len(layout.instances), min(total, len(layout.shares) or total)):
        layout.add_instance(ports.tight_block(f"{layout.entry.label}-{index}", ports_each))


def parse_address(text: str, key: str, default_port: int | None) -> tuple[str, int]:
    has_port = ":" in text.rpartition("]")[2]
    require(has_port or default_port, key, f"write `{key}` as host:port")
    try:
        addresses = parse_addresses(text if has_port else f"{text}:{default_port}")
    except AddressError as error:
        raise LayoutError(key, str(error)) from None
    require(len(addresses) == 1, key, f"`{key}` is one address")
    endpoint = Endpoint.of(addresses[0].url)
    return endpoint.host, endpoint.port
