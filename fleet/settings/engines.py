"""From `engines` entries to single processes, with their ports, devices and placeholders settled."""

import errno
import itertools
import random
import re
import socket
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from fleet.schema.settings import Settings
from fleet.schema.tree import SettingsError
from fleet.schema.workers import EngineCommand
from ipc.workers import KvEventSource

# Other braces, such as JSON's, are the engine's own.
_PLACEHOLDER = re.compile(r"\{(port(?::[\w.-]+)?|file:[\w.-]+|replica|name|devices|admin_key)\}")
# Below the kernel's range for outgoing connections, which could take a port while its engine is still loading.
_PICKED_PORTS = range(20000, 32768)


class EngineInstance(Struct, frozen=True, kw_only=True):
    """One replica of an `engines` entry, with its placeholders filled in."""

    entry: EngineCommand
    name: str
    argv: tuple[str, ...]
    env: dict[str, str]
    files: dict[str, str]  # by path
    port: int
    devices: tuple[str, ...]
    kv_events: KvEventSource | None


def replica_name(entry: EngineCommand, replica: int) -> str:
    return f"{entry.name}-{replica}" if entry.numbered else entry.name


def devices_of(entry: EngineCommand, replica: int) -> tuple[str, ...]:
    share = len(entry.devices) // max(1, entry.count.most)
    return entry.devices[replica * share : (replica + 1) * share]


def fixed_ports(entry: EngineCommand) -> range:
    return range(entry.port, entry.port + entry.count.most) if entry.port else range(0)


def placeholders(entry: EngineCommand) -> set[str]:
    return {
        name
        for text in (*entry.wrapper, *entry.command, *entry.env.values(), *entry.files.values())
        for name in _PLACEHOLDER.findall(text)
    }


def instances(
    settings: Settings,
    ports: dict[str, int],
    replicas: Iterable[tuple[EngineCommand, int]] | None = None,
    admin_key: str = "",
) -> list[EngineInstance]:
    """`ports` holds the ports picked so far and gains the new ones, so that a reload moves no engine.

    By default, `replicas` are all those of the settings' entries, without spares.
    """
    taken = {settings.port, settings.coordinator_port, *ports.values()}
    free = free_ports(taken.union(*(fixed_ports(entry) for entry in settings.engines)))
    if replicas is None:
        replicas = ((entry, replica) for entry in settings.engines for replica in range(entry.count.most))
    run_dir = Path(settings.run_dir or "RUN_DIR")
    return [_instance(entry, replica, run_dir, ports, free, admin_key) for entry, replica in replicas]


def _instance(
    entry: EngineCommand, replica: int, run_dir: Path, ports: dict[str, int], free: Iterator[int], admin_key: str
) -> EngineInstance:
    name = replica_name(entry, replica)
    devices = devices_of(entry, replica)
    paths = {file: str(run_dir / f"{name}.{file}") for file in entry.files}
    values = {"replica": str(replica), "name": name, "devices": ",".join(devices), "admin_key": admin_key}
    values |= {f"file:{file}": path for file, path in paths.items()}
    if entry.port:
        values["port"] = str(entry.port + replica)

    def value(placeholder: str) -> str:
        if placeholder in values:
            return values[placeholder]
        key = f"{name}/{placeholder}"
        if key not in ports:
            ports[key] = next(free)
        return str(ports[key])

    def fill(text: str) -> str:
        return _PLACEHOLDER.sub(lambda match: value(match[1]), text)

    env = {entry.device_variable: values["devices"]} if devices else {}
    events = entry.kv_events
    return EngineInstance(
        entry=entry,
        name=name,
        argv=tuple(map(fill, (*entry.wrapper, *entry.command))),
        env=env | {variable: fill(text) for variable, text in entry.env.items()},
        files={paths[file]: fill(text) for file, text in entry.files.items()},
        port=int(value("port")),
        devices=devices,
        kv_events=events
        and replace(events, endpoint=fill(events.endpoint), replay_endpoint=fill(events.replay_endpoint)),
    )


def free_ports(taken: set[int]) -> Iterator[int]:
    # A random start keeps two fleets that start together apart.
    start = random.randrange(len(_PICKED_PORTS))
    for port in itertools.chain(_PICKED_PORTS[start:], _PICKED_PORTS[:start]):
        if port not in taken and port_is_free("", port):
            yield port
    raise SettingsError(f"no port from {_PICKED_PORTS[0]} to {_PICKED_PORTS[-1]} is free for an engine")


def port_is_free(host: str, port: int) -> bool:
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((host, port))
        except OSError as error:
            return error.errno != errno.EADDRINUSE
    return True
