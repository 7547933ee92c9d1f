import os
import re
import socket
import subprocess

import psutil
import pytest

from tests.support.engine import Engine
from tests.support.fleet import FLEETCTL, Fleet, wait_until
from tests.support.supervised_fleet import succeeds


class Manager:
    """systemd's end of the notify socket."""

    def __init__(self, address):
        self.socket, self.lines = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM), []
        self.socket.bind(address)
        self.socket.settimeout(60)

    def until(self, pattern):
        """The lines up to the end of the next message that has a match."""
        start = len(self.lines)
        while not any(re.match(pattern, line) for line in self.lines[start:]):
            self.lines += self.socket.recv(4096).decode().split("\n")
        return self.lines[start:]


def test_notifications_follow_a_fleets_life(tmp_path):
    name = f"fleet-test-{os.getpid()}"
    manager, env = Manager(f"\0{name}"), {"NOTIFY_SOCKET": f"@{name}", "WATCHDOG_USEC": "1000000"}
    (tmp_path / "fleet.log").touch()
    journal = (tmp_path / "fleet.log").stat()
    env["JOURNAL_STREAM"] = f"{journal.st_dev}:{journal.st_ino}"
    with manager.socket, Engine() as engine:
        engine.loading = True
        with Fleet(tmp_path, "--upstream", engine.url, env=env, wait=False) as fleet:
            assert "READY=1" not in manager.until("EXTEND_TIMEOUT_USEC=[1-9]")
            wait_until(lambda: len(fleet.pids("frontend")) == 2, "the frontends", 90)
            assert "NOTIFY_SOCKET" not in psutil.Process(fleet.pids("frontend")[0]).environ()
            # With every upstream down the start still ends, and the status says what is missing.
            assert any(re.match("STATUS=.*worker", line) for line in manager.until("READY=1"))
            assert len(fleet.pids("frontend")) == 2
            assert fleet.admin.get("/health").status_code == 503
            engine.loading = False
            manager.until("STATUS=1 of 1 workers healthy")
            assert fleet.admin.get("/health").status_code == 200
            manager.until("WATCHDOG=1")

            with subprocess.Popen(
                [FLEETCTL, "upgrade", "--run-dir", fleet.run_dir], stderr=subprocess.DEVNULL
            ) as caller:
                manager.until("RELOADING=1")
                meanwhile = manager.until("READY=1")
            assert caller.returncode == 0
            # The watchdog allows for the exec, and no longer than that.
            periods = [line for line in meanwhile if line.startswith("WATCHDOG_USEC=")]
            assert periods == ["WATCHDOG_USEC=120000000", "WATCHDOG_USEC=1000000"]

            fleet.config_path.write_text("nonsense: 1")
            assert fleet.ctl("reload").returncode == 1
            assert any(line.startswith("MONOTONIC_USEC=") for line in manager.until("RELOADING=1"))
            assert any("unknown setting 'nonsense'" in line for line in manager.until("READY=1"))

            fleet.process.terminate()
            manager.until("STOPPING=1")
    assert all(re.match(r"<[3-7]>[\w-]+: ", line) for line in fleet.log().splitlines())


@pytest.mark.parametrize("flags", [[], ["--port", "443", "--upstream", "a:1", "--state-dir", "a b%c$d", "--dp-aware"]])
def test_systemd_accepts_the_unit(tmp_path, flags):
    (tmp_path / "my fleet.yaml").write_text("drain_timeout: 600")
    command = [FLEETCTL, "systemd", "-c", "my fleet.yaml", *flags]
    unit = succeeds(subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=60))
    (tmp_path / "fleet.service").write_text(unit)
    verdict = subprocess.run(["systemd-analyze", "verify", tmp_path / "fleet.service"], capture_output=True, text=True)
    assert (verdict.returncode, "fleet" in verdict.stdout + verdict.stderr) == (0, False), verdict.stderr

    values = dict(line.split("=", 1) for line in unit.splitlines() if re.match(r"\w+=", line))
    assert values["ExecStart"].startswith(f'{FLEETCTL} up -c "{tmp_path}/my fleet.yaml" ')
    assert values["ExecStart"].endswith(values["ExecReload"].partition(" reload")[2])
    assert (values["Type"], values["KillMode"], values["OOMPolicy"], values["User"]) == (
        "notify",
        "mixed",
        "continue",
        "fleet",
    )
    assert int(values["TimeoutStopSec"]) > 600
    assert not {"PrivateDevices", "DevicePolicy", "ProtectClock", "ProcSubset", "MemoryDenyWriteExecute"} & set(values)
    assert ("AmbientCapabilities" in values) == bool(flags)
    assert not flags or f'--state-dir "{tmp_path}/a b%%c$$d"' in values["ExecStart"]
