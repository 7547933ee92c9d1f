"""The fleet's groups of replicas: one for each `engines` entry, and one for each count of generators."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from fleet.launcher.expand import WrittenEntry, embedded_devices
from fleet.launcher.layout import instances_with_spares
from fleet.scaling.placement import Needs, first_unplaceable
from fleet.schema.convert import convert
from fleet.schema.embedded import EmbeddedEntry
from fleet.schema.replicas import DEFAULT_IDLE_TIMEOUT, ReplicaCount
from fleet.schema.settings import Settings
from fleet.schema.sizes import size_text
from fleet.schema.tree import ConfigNode
from fleet.schema.workers import EngineCommand
from fleet.settings.engines import devices_of, replica_name
from ipc.engines import PROFILES
from ipc.workers import DECODE, PREFILL, Role

_OWN_NAMES = re.compile(r"frontend-[0-9]+|coordinator|proxy|supervisor")
_ROLES: dict[str, Role] = {"any": "any", "prefill": PREFILL, PREFILL: PREFILL, "decode": DECODE, DECODE: DECODE}


@dataclass(frozen=True)
class Replica:
    """One place where a replica of a group can run."""

    name: str
    devices: tuple[str, ...] = ()
    command: EngineCommand | None = None  # None for a generator
    index: int = 0  # among the replicas of `command`
    # The devices that it must have to itself. A fixed count's own replicas list none: no other replica may use theirs.
    exclusive_devices: frozenset[str] = frozenset()


@dataclass(frozen=True, kw_only=True)
class Group:
    """Replicas that are alike, and are counted together."""

    name: str
    node: ConfigNode
    count: ReplicaCount
    replicas: tuple[Replica, ...]  # spares included
    models: tuple[str, ...]  # empty: only the engine knows
    role: Role = "any"
    routed: bool = True
    idle_timeout: float = DEFAULT_IDLE_TIMEOUT
    memory: int = 0
    shares_devices: bool = False
    adapters: dict[str, str] = field(default_factory=dict)
    embedded: EmbeddedEntry | None = None
    model_path: str = ""  # a preset's `model`, if it can only be a file or a folder
    is_top_level: bool = False  # Its generators come from the flags, or from the keys of the same names.

    def needs(self) -> list[Needs]:
        return [Needs(self.memory, replica.exclusive_devices) for replica in self.replicas]


def read_groups(
    settings: Settings, tree: ConfigNode, written: list[WrittenEntry], upstream_ids: set[str]
) -> tuple[Group, ...]:
    groups = [*_top_level_groups(settings, tree), *map(_entry_group, written)]
    for group in groups:
        _check(group)
    groups = _with_exclusive_devices(_with_unique_names(groups, upstream_ids))
    _check_room(groups, settings.memory_budget)
    return tuple(groups)


def _with_unique_names(groups: list[Group], taken: set[str]) -> list[Group]:
    """Refuses a name that is used twice, but for a spare's, which is only dropped."""
    for index, group in enumerate(groups):
        for name in (replica.name for replica in group.replicas[: group.count.most]):
            if name in taken or _OWN_NAMES.fullmatch(name):
                message = f"two processes or workers would be named {name}; choose another name"
                raise group.node.find("name").error(message)
            taken.add(name)
        if any(group.name == earlier.name for earlier in groups[:index]):
            raise group.node.find("name").error(f"two entries are named {group.name}; give one another `name`")
    unique = []
    for group in groups:
        spares = tuple(replica for replica in group.replicas[group.count.most :] if replica.name not in taken)
        unique.append(replace(group, replicas=group.replicas[: group.count.most] + spares))
    return unique


def _top_level_groups(settings: Settings, tree: ConfigNode) -> Iterator[Group]:
    counts: list[tuple[str, Role, int]] = [
        ("prefill", PREFILL, settings.prefill_generators),  # First, as their slots number their KV ports.
        ("generator", "any", settings.generators or 0),
        ("decode", DECODE, settings.decode_generators),
    ]
    for name, role, count in counts:
        if count:
            entry = EmbeddedEntry(
                preset="embedded",
                model=str(settings.model),
                name=name,
                role=role,
                engine=settings.engine,
                engine_options=settings.engine_options,
                precision=settings.precision,
                max_context=settings.max_context,
                replicas=count,
            )
            yield replace(_embedded_group(entry, tree), is_top_level=True)


def _embedded_group(entry: EmbeddedEntry, node: ConfigNode) -> Group:
    devices = embedded_devices(entry, node)
    if devices and len(devices) < entry.count.least:
        raise node.find("devices").error(f"{entry.name} needs a device for each of its {entry.count.least} replicas")
    shares: list[tuple[str, ...]] = [(device,) for device in devices]
    shares = shares or [()] * instances_with_spares(entry.count)
    return Group(
        name=str(entry.name),
        node=node,
        count=entry.count,
        replicas=tuple(Replica(f"{entry.name}-{index}", share) for index, share in enumerate(shares)),
        models=(entry.served,),
        role=_ROLES[entry.role],
        idle_timeout=entry.idle_timeout,
        memory=entry.memory or 0,
        shares_devices=entry.share_devices,
        embedded=entry,
    )


def _entry_group(written: WrittenEntry) -> Group:
    entry = written.entry
    if isinstance(entry, EmbeddedEntry):
        return _embedded_group(entry, written.node)
    if isinstance(entry, EngineCommand):
        first = entry
        models = entry.models
        model_path = ""
        has_spares = entry.numbered and not (entry.port or entry.devices)
        places = [
            (entry, index) for index in range(instances_with_spares(entry.count) if has_spares else entry.count.most)
        ]
    else:
        places = [(convert(node, EngineCommand, entry.label), 0) for node in written.instances]
        first = places[0][0] if places else EngineCommand(name="", command=())
        models = entry.models or (entry.served,)
        is_path = entry.model.startswith(("/", "./", "../", "~")) or entry.model.endswith(".gguf")
        model_path = entry.model if is_path else ""
    adapters = written.node.find("adapters")
    return Group(
        name=str(entry.name),
        node=written.node,
        count=entry.count,
        replicas=tuple(Replica(replica_name(*place), devices_of(*place), *place) for place in places),
        models=models if first.routed else (),
        role=first.role,
        routed=first.routed,
        idle_timeout=entry.idle_timeout,
        memory=entry.memory or 0,
        shares_devices=entry.share_devices,
        adapters={name: adapters.folder_or_id(source) for name, source in entry.adapters.items()},
        model_path=model_path,
    )


def _check(group: Group) -> None:
    node = group.node
    if not group.count.is_fixed and not group.routed:
        raise node.error(f"{group.name} gets no requests from Fleet, so it needs a fixed count")
    if not group.models and (group.adapters or not group.count.is_fixed):
        raise node.error(f"{group.name} needs `models`, so that Fleet knows which requests it is started for")
    command = group.replicas[0].command if group.replicas else None
    profile = PROFILES[(command and command.engine) or "other"]
    for key, is_set, routes in (
        ("sleep", command and command.sleep, profile.sleep_routes),
        ("adapters", group.adapters, profile.adapter_routes),
    ):
        if is_set and not routes:
            raise node.find(key).error(f"`{key}` is for vLLM and SGLang; if {group.name} is one, say so in `engine`")
    if shadowed := group.adapters.keys() & group.models:
        raise node.find("adapters").error(f"the adapter {shadowed.pop()} has the name of its own model")


def _with_exclusive_devices(groups: list[Group]) -> list[Group]:
    """Drops the replicas that would need a device which a fixed count holds, and notes the devices of the rest."""
    holders = {
        device: group.name
        for group in groups
        if group.count.is_fixed and not group.shares_devices
        for replica in group.replicas[: group.count.most]
        for device in replica.devices
    }
    result = []
    for group in groups:
        own = group.count.most if group.count.is_fixed else 0
        movable = group.replicas[own:]
        if not group.shares_devices:
            usable = (replica for replica in movable if holders.keys().isdisjoint(replica.devices))
            movable = tuple(replace(replica, exclusive_devices=frozenset(replica.devices)) for replica in usable)
        if not group.count.is_fixed and not movable:
            device = next(device for device in group.replicas[0].devices if device in holders)
            message = f"{group.name} can never run, because {holders[device]} always has device {device}"
            raise group.node.find("devices").error(message)
        result.append(replace(group, replicas=group.replicas[:own] + movable))
    return result


def _check_room(groups: list[Group], budget: int | None) -> None:
    """Refuses a model that does not fit beside the replicas which always run."""
    always = [group for group in groups for _ in range(group.count.least)]
    on_demand: dict[str, list[Group]] = {}
    for group in groups:
        if group.count.least == 0 < group.count.most:
            # A model's prefill and decode replicas must run at the same time.
            on_demand.setdefault(group.name if group.role == "any" else f"{group.models[0]} apart", []).append(group)
    for extra in ([], *on_demand.values()):
        wanted = always + extra
        index = first_unplaceable([group.needs() for group in wanted], budget)
        if index is None:
            continue
        group = wanted[index]
        taken = sum(other.memory for other in wanted[:index])
        if budget is None or taken + group.memory <= budget:
            raise group.node.error(f"{group.name} can never fit: replicas that must run with it have its devices")
        others = f", of which other replicas that must run take {size_text(taken)}" if taken else ""
        lack = f"a replica needs {size_text(group.memory)}, and memory_budget is {size_text(budget)}{others}"
        raise group.node.find("memory").error(f"{group.name} can never fit: {lack}")
