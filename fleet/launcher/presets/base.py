"""The interface of a preset: an `Instance` goes in, and a `LaunchSpec` comes out."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

from fleet.launcher.entry import Accelerator, PresetEntry
from fleet.launcher.ports import PortBlock
from ipc.addresses import host_port


@dataclass(frozen=True)
class Instance:
    """One server of a preset entry, with the ports and peers that it was given."""

    entry: PresetEntry
    model: str  # an absolute path, if it is a local one
    port: int
    spare_ports: PortBlock
    accelerator: Accelerator
    leader: tuple[str, int] | None  # where its nodes meet; it owns `RENDEZVOUS_PORTS` ports, from the one below
    master: tuple[str, int] | None

    @property
    def dial_host(self) -> str:
        return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.entry.host, self.entry.host)


RENDEZVOUS_PORTS = 100


@dataclass
class LaunchSpec:
    """An instance's arguments and variables. `settings` holds more keys of its plain `engines` entry."""

    args: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)

    def add(self, *args: object) -> None:
        self.args += [json.dumps(arg, separators=(",", ":")) if isinstance(arg, dict) else str(arg) for arg in args]

    def mark_headless(self) -> None:
        """Marks a node that has no HTTP server, and so is neither probed nor routed to."""
        self.settings |= {"routed": False, "probe": "none"}

    def zmq_events(self, instance: Instance) -> dict[str, str]:
        """The engine's side of its cache events. It adds the DP rank to both ports, and binds only to `*`."""
        ports = {name: instance.spare_ports.take(instance.entry.dp) for name in ("endpoint", "replay_endpoint")}
        self.settings["kv_events"] = {name: f"tcp://{host_port(instance.dial_host, n)}" for name, n in ports.items()}
        return {"publisher": "zmq", **{name: f"tcp://*:{port}" for name, port in ports.items()}}


class EnginePreset(ABC):
    """What one engine accepts, and how its command line is built."""

    program: ClassVar[tuple[str, ...]]
    accelerators: ClassVar[tuple[Accelerator, ...]] = ("cuda", "rocm", "gaudi", "xpu", "cpu")
    # The keys that only some presets have.
    own_keys: ClassVar[tuple[str, ...]]
    # Flags that `args` must not hold, as the layout depends on them, each with the key to set instead.
    reserved_flags: ClassVar[dict[str, str]]
    needs_equal_shards: ClassVar[bool] = False  # between prefill and decode, one TP must divide the other

    def check(self, entry: PresetEntry) -> None:  # noqa: B027
        """Raises `LayoutError` for what this engine cannot do."""

    def devices_needed(self, entry: PresetEntry) -> int:
        """For one instance, on this machine."""
        return 0 if entry.accelerator == "cpu" else entry.world_size // entry.nodes

    @abstractmethod
    def launch(self, instance: Instance) -> LaunchSpec: ...
