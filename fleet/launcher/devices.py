"""Which accelerators this machine has, and which engine gets which."""

import os
import re
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from itertools import count, islice
from pathlib import Path

from fleet.launcher.entry import Accelerator, LayoutError, require

VARIABLES: dict[Accelerator, str] = {
    "cuda": "CUDA_VISIBLE_DEVICES",
    "rocm": "HIP_VISIBLE_DEVICES",
    "gaudi": "HABANA_VISIBLE_MODULES",
    "xpu": "ZE_AFFINITY_MASK",
}
Inventory = dict[Accelerator, list[str]]


def host_inventory(root: Path = Path("/")) -> Inventory:
    """A device variable in Fleet's own environment wins over the machine's hardware, as it does for the engines."""

    def with_vendor(pattern: str, vendor: str) -> int:
        return sum(path.read_text().strip() == vendor for path in root.glob(f"sys/class/{pattern}/device/vendor"))

    counts: dict[Accelerator, int] = {
        "cuda": len(list(root.glob("dev/nvidia[0-9]*"))),
        "gaudi": with_vendor("accel/accel[0-9]*", "0x1da3"),
        "rocm": with_vendor("drm/renderD*", "0x1002") if (root / "dev/kfd").exists() else 0,
        "xpu": with_vendor("drm/renderD*", "0x8086"),
    }
    inventory = {kind: [str(index) for index in range(found)] for kind, found in counts.items() if found}
    listed = {
        kind: [item.strip() for item in os.environ[name].split(",") if item.strip()]
        for kind, name in VARIABLES.items()
        if name in os.environ
    }
    # The detected kinds come first, and so stay the default: ROCm also obeys CUDA's variable.
    return inventory | listed


def parse_devices(items: Iterable[str]) -> list[str]:
    """`0-3` and `0,1` are several devices. Anything else, such as a GPU's UUID, is one."""
    devices: list[str] = []
    for item in (piece.strip() for text in items for piece in text.split(",")):
        if span := re.fullmatch(r"([0-9]{1,4})\s*-\s*([0-9]{1,4})", item):
            require(int(span[1]) <= int(span[2]), "devices", f"write {item} with the lower device first")
            devices += map(str, range(int(span[1]), int(span[2]) + 1))
        else:
            require(re.fullmatch(r"[\w./-]+", item), "devices", f"{item!r} is not a device")
            devices.append(str(int(item)) if re.fullmatch(r"[0-9]{1,9}", item) else item)
    return devices


class Use(Enum):
    """How an entry uses a device."""

    ALONE = auto()
    SHARED = auto()  # at the same time as others
    IN_TURNS = auto()  # alone, but only while one of its replicas is placed there


class DeviceAllocator:
    """Hands out devices. If the machine has none of a kind, as when planning on a laptop, it assumes any number."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._users: dict[tuple[Accelerator, str], tuple[str, Use]] = {}

    @property
    def default_kind(self) -> Accelerator:
        return next(iter(self._inventory), "cuda")

    def knows(self, kind: Accelerator) -> bool:
        return kind in self._inventory

    def mark_used(self, kind: Accelerator, devices: list[str], user: str, use: Use = Use.ALONE) -> None:
        """Keeps presets off these devices, without checking them."""
        for device in devices:
            self._users.setdefault((kind, device), (user, use))

    def claim(self, kind: Accelerator, devices: list[str], user: str, use: Use) -> None:
        present = self._inventory.get(kind)
        for device in devices:
            if present is not None and device.isdigit() and all(map(str.isdigit, present)) and device not in present:
                raise LayoutError("devices", f"there is no {kind} device {device}; {_this_machine_has(present)}")
            other, other_use = self._users.get((kind, device), (user, Use.SHARED))
            if other_use is Use.SHARED:
                self._users[kind, device] = user, use
            elif not (use is Use.SHARED or use is other_use is Use.IN_TURNS):
                raise LayoutError("devices", f"{other} already has device {device}; set share_devices to allow that")

    def take(self, kind: Accelerator, needed: int, user: str) -> list[str]:
        present = self._inventory.get(kind)
        candidates: Iterator[str] = map(str, count()) if present is None else iter(present)
        free = list(islice((device for device in candidates if (kind, device) not in self._users), needed))
        self.require_enough(kind, needed, free)
        self.mark_used(kind, free, user)
        return free

    def left_for_turns(self, kind: Accelerator) -> list[str]:
        """The machine's devices that no entry holds for good."""
        uses = ((device, self._users.get((kind, device))) for device in self._inventory.get(kind, ()))
        return [device for device, held in uses if held is None or held[1] is Use.IN_TURNS]

    def require_enough(self, kind: Accelerator, needed: int, free: list[str]) -> None:
        present = _this_machine_has(self._inventory.get(kind, []))
        lack = f"it needs {needed} {kind} devices and {len(free)} are free; {present}"
        require(len(free) >= needed, "instances", lack)


def _this_machine_has(devices: list[str]) -> str:
    return f"this machine has {', '.join(devices) or 'none'}"
