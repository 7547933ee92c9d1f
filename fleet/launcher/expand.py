"""Reads the `engines` entries, and replaces each preset among them with plain entries, one for each instance."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import msgspec

from fleet.launcher.devices import VARIABLES, DeviceAllocator, host_inventory, parse_devices
from fleet.launcher.entry import LayoutError, PresetEntry, require
from fleet.launcher.layout import Layout, lay_out, mark_command_resources, parse_address, use_of
from fleet.launcher.ports import PortAllocator
from fleet.launcher.presets import PRESETS
from fleet.schema.convert import convert
from fleet.schema.embedded import EmbeddedEntry
from fleet.schema.fields import fields_of
from fleet.schema.settings import Settings
from fleet.schema.tree import ConfigNode, overlay
from fleet.schema.workers import EngineCommand, WorkerOptions

Entry = EngineCommand | PresetEntry | EmbeddedEntry

# These keys go to the plain entry as they were written, so that a mistake keeps its line
# and a secret is expanded only once.
_COPIED_KEYS = {
    *fields_of(WorkerOptions),
    *("env", "working_dir", "start_timeout", "liveness_timeout", "stop_timeout", "sleep"),
}
_KINDS: dict[type[Entry], str] = {
    EngineCommand: "a `command` and no `preset`",
    PresetEntry: "the `preset` of an HTTP engine",
    EmbeddedEntry: "`preset: embedded`",
}
_MAX_NAME_CHARS = 40


@dataclass
class WrittenEntry:
    """An `engines` entry as the user wrote it, with a `name` if it had none."""

    entry: Entry
    node: ConfigNode
    instances: list[ConfigNode] = field(default_factory=list)  # of a preset, as plain entries, spares included


def expand_presets(tree: ConfigNode) -> tuple[ConfigNode, list[WrittenEntry]]:
    """The tree's `engines` becomes the plain entries of HTTP engines, without their spares."""
    if not (tree.has("engines") and isinstance(tree.value, dict)):
        return tree, []
    listed = tree.find("engines")
    written: list[WrittenEntry] = []
    for index, node in enumerate(listed.value if isinstance(listed.value, list) else [listed]):
        written.append(WrittenEntry(_named(_read(node, f"engines[{index}]"), written), node))
    if any(isinstance(each.entry, PresetEntry) for each in written):
        _expand(written, convert(_only(tree, {"port", "coordinator_port"}), Settings))
    plain = [
        node
        for each in written
        for node in ([each.node] if isinstance(each.entry, EngineCommand) else each.instances[: each.entry.count.most])
    ]
    return replace(tree, value={**tree.value, "engines": replace(listed, value=plain)}), written


def _read(node: ConfigNode, label: str) -> Entry:
    kind: type[Entry] = EngineCommand
    if node.has("preset"):
        kind = EmbeddedEntry if str(node.find("preset").value).strip().lower() == "embedded" else PresetEntry
    for key, item in node.value.items() if isinstance(node.value, dict) else ():
        name = key.replace("-", "_")
        owners = [text for other, text in _KINDS.items() if name in fields_of(other)]
        if owners and name not in fields_of(kind):
            hint = "; a command names its models in `models`" if name in ("model", "served_name") else ""
            raise item.error(f"unknown setting {key!r} in {label}; it is for an entry with {owners[0]}{hint}")
    entry: Entry = convert(node, kind, label)
    return entry


def _named(entry: Entry, earlier: list[WrittenEntry]) -> Entry:
    """A default name depends only on the entries before, so that adding an entry at the end renames no other."""
    if isinstance(entry, EngineCommand) or entry.name:
        return entry
    if isinstance(entry, PresetEntry) and all(each.entry.name != entry.label for each in earlier):
        return msgspec.structs.replace(entry, name=entry.label)
    words = re.findall(r"[A-Za-z0-9][A-Za-z0-9._-]*", entry.served.rstrip("/").rpartition("/")[2])
    name = "-".join(words)[:_MAX_NAME_CHARS] or entry.preset
    role = {"any": "", "context": "-prefill", "generation": "-decode"}.get(entry.role, f"-{entry.role}")
    return msgspec.structs.replace(entry, name=name + role)


def _expand(written: list[WrittenEntry], own: Settings) -> None:
    ports = PortAllocator(own.port)
    devices = DeviceAllocator(host_inventory())
    ports.mark_used([own.port], "the fleet")
    ports.mark_used([own.coordinator_port], "the coordinator")
    presets: list[tuple[WrittenEntry, Layout]] = []
    for each in written:
        entry = each.entry
        if isinstance(entry, PresetEntry):
            kind = entry.accelerator or devices.default_kind
            presets.append((each, Layout(entry, each.node, kind, devices.knows(kind))))
        elif isinstance(entry, EngineCommand):
            mark_command_resources(entry, ports, devices)
        else:
            use = use_of(entry.count, entry.share_devices)
            devices.mark_used("cuda", embedded_devices(entry, each.node), str(entry.name), use)
    layouts = [layout for _, layout in presets]
    lay_out(layouts, ports, devices)
    for each, layout in presets:
        each.instances = list(_plain_entries(layout, layouts))


def embedded_devices(entry: EmbeddedEntry, node: ConfigNode) -> list[str]:
    try:
        return parse_devices(entry.devices)
    except LayoutError as error:
        raise node.find("devices").error(f"{entry.name}: {error}") from None


def _only(node: ConfigNode, keys: set[str]) -> ConfigNode:
    items = node.value.items() if isinstance(node.value, dict) else ()
    spelt = {key.replace("-", "_"): item for key, item in items if item.value is not None}
    return replace(node, value={key: item for key, item in spelt.items() if key in keys})


def _master(entry: PresetEntry, layouts: list[Layout]) -> tuple[str, int] | None:
    if not entry.disaggregated or "master" not in PRESETS[entry.preset].own_keys:
        return None
    if entry.master:
        return parse_address(entry.master, "master", None)
    masters = [
        each.instances[0]
        for each in layouts
        if each.entry.engine_role == "master" and each.entry.served == entry.served
    ]
    require(len(masters) == 1, "role", "it needs one entry with `role: master` for its model, or `master: host:port`")
    return masters[0].dial_host, masters[0].port


def _plain_entries(layout: Layout, layouts: list[Layout]) -> Iterator[ConfigNode]:
    with layout.located_errors() as entry:
        engine = PRESETS[entry.preset]
        master = _master(entry, layouts)
    copied = _only(layout.node, _COPIED_KEYS)
    for index, instance in enumerate(layout.instances):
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
            "devices": layout.shares[index] if layout.shares else [],
            "device_variable": VARIABLES.get(layout.accelerator),
            **launch.settings,
        }
        yield overlay(layout.node.with_data(settings), copied)
