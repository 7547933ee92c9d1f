"""The interface of a preset: an `Instance` goes in, and a `LaunchSpec` comes out."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from fleet.launcher.entry import Accelerator, PresetEntry
from fleet.launcher.ports import PortBlock
from ipc.addresses import host_port


class EventSocket(NamedTuple):
    """One ZMQ socket of an engine's cache events: the endpoint that the engine binds, and the one that Fleet dials."""

    bind: str
    dial: str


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
    has_devices: bool  # This machine is known to have devices of that kind.

    @property
    def dial_host(self) -> str:
        return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.entry.host, self.entry.host)

    def take_event_socket(self, *, any_interface: bool = False) -> EventSocket:
        """Takes a port for each DP rank. Events hold the prompts, so the socket binds only `host` where it can."""
        port = self.spare_ports.take(self.entry.dp)
        # The engines' sockets can bind neither a host name nor an IPv6 address.
        host = "127.0.0.1" if self.dial_host in ("localhost", "::1") else self.dial_host
        dial = f"tcp://{host_port(host, port)}"
        is_ipv4 = host.replace(".", "").isdigit()
        return EventSocket(dial if is_ipv4 and not any_interface else f"tcp://*:{port}", dial)


RENDEZVOUS_PORTS = 100


@dataclass
class LaunchSpec:
    """An instance's arguments and variables. `settings` holds more keys of its plain `engines` entry."""

    args: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)

    def add(self, *args: object) -> None:
        self.args += [json.dumps(arg, separators=(",", ":")) if isinstance(arg, dict) else str(arg) for arg in args]

    def add_flag(self, entry: PresetEntry, flag: str) -> None:
        """Adds a flag that the entry may have itself."""
        if not entry.passes(flag):
            self.add(flag)

    def mark_headless(self) -> None:
        """Marks a node that has no HTTP server, and so is neither probed nor routed to."""
        self.settings |= {"routed": False, "probe": "none"}

    def zmq_events(self, events: EventSocket, replay: EventSocket) -> dict[str, Any]:
        """Tells Fleet where the cache events are, and returns the engine's side of that."""
        self.settings["kv_events"] = {"endpoint": events.dial, "replay_endpoint": replay.dial}
        return {"publisher": "zmq", "endpoint": events.bind, "replay_endpoint": replay.bind}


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

    def check_pair(self, entry: PresetEntry, other: PresetEntry) -> None:  # noqa: B027
        """Raises `LayoutError` if two entries of this engine cannot run side by side."""

    def devices_needed(self, entry: PresetEntry) -> int:
        """For one instance, on this machine."""
        return 0 if entry.accelerator == "cpu" else entry.world_size // entry.nodes

    @abstractmethod
    def launch(self, instance: Instance) -> LaunchSpec: ...
