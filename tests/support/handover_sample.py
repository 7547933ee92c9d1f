"""Writes a sample of the state that this code hands over in an upgrade. Run it once for each new format."""

import os
import signal
import sys
import tempfile
from pathlib import Path

from fleet.supervisor import handover
from tests.support.paths import ROOT
from tests.support.supervised_fleet import model_entry, replaced, rows, stream, succeeds
from tests.support.upgraded_fleet import UpgradedFleet


def main():
    sleeper = model_entry("sleeper", min_replicas=0, max_replicas=2, engine="vllm", sleep=True)
    with tempfile.TemporaryDirectory() as directory, UpgradedFleet(Path(directory), engines=[sleeper]) as fleet:
        copy = Path(directory, "state.msgpack")
        stream(fleet.http, "hello", 3, "sleeper")
        crashed = rows(fleet, "words-0")[0]["pid"]
        os.kill(crashed, signal.SIGKILL)
        replaced(fleet, "words-0", crashed)
        succeeds(fleet.ctl("reload"))
        reading = "        state = file.read()\n"
        fleet.build.edit(
            "fleet/supervisor/__main__.py", reading, f"{reading}    open({str(copy)!r}, 'wb').write(state)\n"
        )
        succeeds(fleet.ctl("upgrade"))
        content = copy.read_bytes()
    # Keep this machine's paths out of the sample. The lengths stay, so the encoding holds.
    for path in sys.executable, str(ROOT), directory:
        content = content.replace(path.encode(), b"/".ljust(len(path.encode()), b"x"))
    sample = ROOT / f"tests/unit/fleet/supervisor/handovers/format-{handover.FORMAT}.msgpack"
    sample.parent.mkdir(exist_ok=True)
    sample.write_bytes(content)


if __name__ == "__main__":
    main()
