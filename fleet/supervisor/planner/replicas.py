"""From the settings' groups to every place where a generator or an engine could run."""

import os
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path

import msgspec
from msgspec.structs import replace

from fleet.launcher.devices import VARIABLES
from fleet.settings import groups
from fleet.settings.engines import EngineInstance, instances, placeholders
from fleet.settings.load import LoadedSettings
from fleet.settings.upstreams import worker_template
from fleet.supervisor.core.specs import Command, Group, Probe, ProcessSpec
from fleet.supervisor.planner.digest import child_spec, digest_of
from fleet.supervisor.planner.indexes import assign_indexes
from fleet.supervisor.planner.installed import engine_dirs
from ipc.addresses import host_port
from ipc.engines import PROFILES
from ipc.settings.generator import GeneratorSettings
from ipc.workers import WorkerSpec

_GENERATOR_START_TIMEOUT = 1800


def describe_groups(
    loaded: LoadedSettings,
    folders: Mapping[str, str],
    problems: Mapping[str, str],
    ports: dict[str, int],
    indexes: dict[str, int],
    admin_key: str,
) -> tuple[Group, ...]:
    """`folders` and `problems` are by group. `ports` and `indexes` gain those given to engines and generators."""
    places = [(each.command, each.index) for group in loaded.groups for each in group.replicas if each.command]
    engines = {engine.name: engine for engine in instances(loaded.settings, ports, places, admin_key)}
    slots = _slot_numbers(loaded.groups)
    embedded = [group for group in loaded.groups if group.embedded]
    assign_indexes([replica.name for group in embedded for replica in group.replicas[: group.count.most]], indexes)
    cores = usable_cores()
    described = []
    for group in loaded.groups:
        specs = []
        for replica in () if group.name in problems else group.replicas:
            slot = slots[replica.name]
            if group.embedded:
                index = indexes.get(replica.name, slot)
                spec = _generator(loaded, group, replica, slot, folders[group.name], cores, index)
            else:
                spec = _engine(loaded, group, slot, engines[replica.name])
            resources = spec.resources.union(f"device {device}" for device in replica.devices)
            devices = replica.exclusive_devices
            specs.append(replace(spec, group=group.name, memory=group.memory, devices=devices, resources=resources))
        described.append(
            Group(
                name=group.name,
                models=group.models,
                replicas=tuple(specs),
                min_replicas=group.count.least,
                max_replicas=group.count.most,
                idle_timeout=group.idle_timeout,
                role=group.role,
                routed=group.routed,
                has_generators=group.embedded is not None,
                can_overlap=_can_overlap(group),
                adapters=group.adapters,
                problem=problems.get(group.name, ""),
            )
        )
    return tuple(described)


def _can_overlap(group: groups.Group) -> bool:
    """A successor has another name and number, which must not change what it runs on."""
    commands = (replica.command for replica in group.replicas[:1] if replica.command)
    uses_identity = any({"replica", "name"} & placeholders(command) for command in commands)
    return group.routed and not (group.is_top_level or uses_identity)


def _slot_numbers(all_groups: tuple[groups.Group, ...]) -> dict[str, int]:
    """Generators and engines are each numbered from 0, with the spares last."""
    numbers: dict[str, int] = {}
    for is_embedded in (True, False):
        own = [group for group in all_groups if (group.embedded is not None) is is_embedded]
        replicas = [replica for group in own for replica in group.replicas[: group.count.most]]
        replicas += (replica for group in own for replica in group.replicas[group.count.most :])
        numbers |= {replica.name: number for number, replica in enumerate(replicas)}
    return numbers


def _generator(
    loaded: LoadedSettings,
    group: groups.Group,
    replica: groups.Replica,
    slot: int,
    folder: str,
    cores: int,
    index: int,
) -> ProcessSpec:
    settings = loaded.settings
    entry = group.embedded
    assert entry
    fixed = GeneratorSettings(
        model=entry.served,
        directory=folder,
        engine=entry.engine,
        engine_options=entry.engine_options,
        precision=entry.precision,
        role=group.role,
        max_context=entry.max_context,
        batching=entry.batching or settings.batching,
        kv_transfer=settings.kv_transfer,
        plugin_dirs=engine_dirs([group]) or msgspec.UNSET,
    )
    beside = sum(other.count.least for other in loaded.groups if other.embedded and other is not group)
    # The thread count stays out of the digest, so scaling does not restart the others and lose their caches.
    threads = max(1, cores // max(1, group.count.most + beside))
    own = replace(fixed, threads=threads, drain_timeout=settings.drain_timeout, index=index)
    env = {VARIABLES["cuda"]: ",".join(replica.devices)} if replica.devices else {}
    worker = WorkerSpec(
        id=replica.name,
        kind="generator",
        role=group.role,
        supervised=True,
        models=group.models,
        max_in_flight=entry.max_in_flight,
        group=group.name,
    )
    spec = child_spec(settings, "generator", slot, replica.name, own, (fixed, env) if env else fixed)
    return replace(spec, worker=worker, env=env, start_timeout=_GENERATOR_START_TIMEOUT)


def usable_cores() -> int:
    """The cores that we may run on, or fewer under a container's or a unit's CPU quota."""
    cores = len(os.sched_getaffinity(0))
    try:
        group = Path(Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip())
        for folder in (group, *group.parents):
            limit = Path(f"/sys/fs/cgroup{folder}/cpu.max")
            quota, period = limit.read_text().split() if limit.exists() else ("max", "")
            if quota != "max":
                cores = min(cores, max(1, int(quota) // int(period)))
    except (OSError, ValueError):
        pass
    return cores


def _engine(loaded: LoadedSettings, group: groups.Group, slot: int, engine: EngineInstance) -> ProcessSpec:
    entry = engine.entry
    worker = replace(
        worker_template(entry, loaded.settings, group.node),
        id=engine.name,
        role=entry.role,
        url=f"http://{host_port(entry.host, engine.port)}",
        supervised=True,
        kv_events=engine.kv_events,
        group=group.name,
        # The supervisor, and not the engine's own list, says which adapters may get requests.
        models=group.models if group.adapters else entry.models,
    )
    ready_path = entry.health_path or "/health"
    probe = Probe(
        kind=entry.probe,
        host=entry.host,
        port=engine.port,
        ready_path=ready_path,
        live_path=entry.liveness_path or ready_path,
        api_key=worker.api_key,
    )
    profile = PROFILES[entry.engine or "other"]
    command = Command(
        argv=engine.argv,
        env=engine.env,
        files=engine.files,
        working_dir=entry.working_dir,
        probe=probe,
        sleep_routes=profile.sleep_routes if entry.sleep else None,
        adapter_routes=profile.adapter_routes,
        admin_key=_value_of(profile.admin_key_flag, engine.argv) or worker.api_key,
    )
    return ProcessSpec(
        role="engine",
        slot=slot,
        name=engine.name,
        digest=digest_of((engine.argv, engine.env, engine.files, entry.working_dir, entry.host, engine.port)),
        command=command,
        worker=worker if entry.routed else None,
        resources=frozenset([f"port {engine.port}"]),
        start_timeout=entry.start_timeout,
        silence_timeout=entry.liveness_timeout,
        stop_grace=entry.stop_timeout,
    )


def _value_of(flag: str, argv: tuple[str, ...]) -> str | None:
    words = [part for word in argv for part in (word.split("=", 1) if word.startswith(f"{flag}=") else [word])]
    return next((value for name, value in pairwise(words) if flag and name == flag), None)
