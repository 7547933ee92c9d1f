"""Ports that never collide, and that stay put across reloads.

Engines add offsets of their own to the ports they are given, so each instance gets a whole block. An entry's
blocks start at a place that follows from its name, not from the other entries: editing one moves no other.
"""

import itertools
import zlib
from collections.abc import Iterable

from fleet.launcher.entry import LayoutError

# Below the ports that plain commands are given, LightLLM's own and the kernel's for outgoing connections.
PORTS = range(12000, 20000)
BLOCK = 64
_REGION = 8 * BLOCK


class PortBlock:
    """One instance's ports, handed out in order."""

    def __init__(self, first: int) -> None:
        self.first = first
        self.used = 0

    def take(self, span: int = 1) -> int:
        self.used += span
        return self.first + self.used - span


class PortAllocator:
    """Tracks who uses which port, and hands out blocks of free ones."""

    def __init__(self, seed: int) -> None:
        """`seed` sets two fleets on one machine apart."""
        self._seed = seed
        self._users: dict[int, str] = {}

    def mark_used(self, ports: Iterable[int], user: str) -> None:
        self._users.update(dict.fromkeys(ports, user))

    def claim(self, ports: range, user: str, key: str) -> None:
        for port in ports:
            if port > 65535:
                raise LayoutError(key, f"it needs ports up to {ports[-1]}, and the last is 65535")
            if port in self._users:
                raise LayoutError(key, f"it needs port {port}, which {self._users[port]} has")
        self.mark_used(ports, user)

    def blocks(self, user: str, instances: int, ports_each: int) -> list[PortBlock]:
        size = -(-max(ports_each, 1) // BLOCK) * BLOCK
        regions = PORTS[: -_REGION + 1 : _REGION]
        home = zlib.crc32(f"{self._seed} {user}".encode()) % len(regions)
        for first in (*regions[home:], *regions[:home], *PORTS[::BLOCK]):
            wanted = range(first, first + instances * size)
            if wanted.stop <= PORTS.stop and self._users.keys().isdisjoint(wanted):
                self.mark_used(wanted, user)
                return [PortBlock(start) for start in wanted[::size]]
        raise LayoutError("instances", f"its ports do not fit between {PORTS[0]} and {PORTS[-1]}")

    def tight_block(self, user: str, size: int) -> PortBlock:
        """Only as many ports as one instance uses, so that the many instances which may run one day all fit."""
        home = zlib.crc32(f"{self._seed} {user}".encode()) % len(PORTS)
        for first in itertools.chain(PORTS[home:], PORTS[:home]):
            wanted = range(first, first + size)
            if wanted.stop <= PORTS.stop and self._users.keys().isdisjoint(wanted):
                self.mark_used(wanted, user)
                return PortBlock(first)
        raise LayoutError("instances", f"its ports do not fit between {PORTS[0]} and {PORTS[-1]}")
