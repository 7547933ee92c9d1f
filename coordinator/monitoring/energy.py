"""The processor's energy meters (RAPL), on hosts that let us read them."""

import contextlib
from pathlib import Path

from coordinator.monitoring.persistent_counter import Reading

POWERCAP = Path("/sys/class/powercap")


def read_energy(root: Path = POWERCAP) -> list[Reading]:
    """Joules by zone. A meter wraps within minutes under load, so it has to be read more often than that."""
    readings = []
    for folder in sorted(root.glob("intel-rapl:*")):  # AMD's meters have this name too.
        with contextlib.suppress(OSError, ValueError):
            joules, wraps_at = (int((folder / name).read_text()) / 1e6 for name in ("energy_uj", "max_energy_range_uj"))
            zone = (folder / "name").read_text().strip()
            if folder.name.count(":") > 1:
                zone = f"{(root / folder.name.rpartition(':')[0] / 'name').read_text().strip()}/{zone}"
            readings.append(Reading(zone, folder.name, joules, wraps_at))
    return readings
