"""The unit that `fleetctl systemd` prints, run by a real systemd in a virtual machine. The tests share one boot."""

import json
import shutil

import pytest
import yaml

from tests.support.cluster import streamed_text
from tests.support.debian_vm import DebianVm, run_on_host
from tests.support.engine import MODEL, expected_text
from tests.support.fleet import wait_until
from tests.support.paths import ROOT

pytestmark = [pytest.mark.real, pytest.mark.timeout(1800)]

FLEETCTL = "/opt/fleet/bin/fleetctl"
CONFIG = "/etc/fleet/fleet.yaml"
ENGINE_ENVIRONMENT = "/home/operator/venv"
# Like SGLang's preset, this names no path: only the unit's PATH can lead `python3` to the right environment.
ENGINE = {"name": "words", "command": ["python3", "-m", "words_engine", "--port", "{port}", "--gap", "0.1"]}
SLOW_SECONDS = 300


class Unit:
    """The unit, installed as the docs say, from a shell in which the engine's environment is active."""

    def __init__(self, vm):
        self.vm = vm
        vm.run("useradd --system --no-create-home --shell /usr/sbin/nologin fleet; mkdir /etc/fleet")
        self.write_config()
        vm.run(f"""
            . {ENGINE_ENVIRONMENT}/bin/activate
            {FLEETCTL} systemd -c {CONFIG} > /etc/systemd/system/fleet.service
        """)

    def write_config(self, **changes):
        self.vm.run(f"cat > {CONFIG}", yaml.safe_dump({"http_workers": 2, "engines": [ENGINE], **changes}))

    def systemctl(self, verb):
        return self.vm.run(f"systemctl {verb} fleet")

    def show(self, key):
        return self.systemctl(f"show --value --property={key}").strip()

    def pids(self):
        return set(self.vm.run("cat /sys/fs/cgroup/system.slice/fleet.service/cgroup.procs").split())

    def journal(self):
        return self.vm.run("journalctl --unit fleet --no-pager")

    def curl(self, path, body=None):
        data = f" --json '{json.dumps(body)}'" if body else ""
        return f"curl --silent --show-error --fail-with-body http://127.0.0.1:8000{path}{data}"

    def call(self, path, body=None):
        return json.loads(self.vm.run(self.curl(path, body)))

    def admin(self, path):
        """The status code and the body."""
        reply = self.vm.run(f"curl --silent --write-out %{{http_code}} http://127.0.0.1:8001{path}")
        return int(reply[-3:]), reply[:-3]

    def check_that_it_serves(self, model=MODEL):
        reply = self.call("/v1/completions", {"model": model, "prompt": "hello", "max_tokens": 3})
        assert reply["choices"][0]["text"] == expected_text("hello", 3)

    def start_stream(self, tokens):
        """Returns, once the stream is running, a function that checks that it ends whole."""
        body = {"model": MODEL, "prompt": "a long one", "max_tokens": tokens, "stream": True}
        finished = self.vm.start(self.curl("/v1/completions", body))
        wait_until(lambda: json.loads(self.admin("/status")[1])["workers"][0]["in_flight"], "the stream to run")

        def check():
            assert streamed_text(finished().stdout.splitlines()) == expected_text("a long one", tokens)

        return check

    def wait_for_restart(self, old_pids):
        def restarted():
            return self.show("MainPID") not in {"0", *old_pids} and self.show("ActiveState") == "active"

        wait_until(restarted, "systemd to restart the unit", SLOW_SECONDS)
        assert not old_pids & set(self.vm.run("ls /proc").split())
        self.check_that_it_serves()


@pytest.fixture(scope="module")
def vm(tmp_path_factory):
    vm = DebianVm(tmp_path_factory.mktemp("vm"))
    run_on_host("chroot", vm.root, "/usr/bin/python3", "-m", "venv", "--without-pip", ENGINE_ENVIRONMENT)
    (site_packages,) = vm.root.glob(f"{ENGINE_ENVIRONMENT[1:]}/lib/*/site-packages")
    shutil.copy(ROOT / "tests/support/engine.py", site_packages / "words_engine.py")
    with vm:
        yield vm


@pytest.fixture(scope="module")
def installed(vm):
    unit = Unit(vm)
    # The unit's own period is a minute. A drop-in shortens the wait for a frozen supervisor.
    drop_in = "/etc/systemd/system/fleet.service.d"
    assert "\nWatchdogSec=" in vm.run("cat /etc/systemd/system/fleet.service")
    vm.run(f"mkdir {drop_in}; cat > {drop_in}/watchdog.conf; systemctl daemon-reload", "[Service]\nWatchdogSec=20\n")
    return unit


@pytest.fixture
def stopped(installed):
    installed.systemctl("stop")
    yield installed
    print(installed.journal()[-8000:])


@pytest.fixture
def unit(installed):
    """The unit, running with its first settings."""
    try:
        installed.write_config()
        installed.systemctl("start")
        yield installed
    finally:
        print(installed.journal()[-8000:])


def test_it_serves_as_soon_as_the_start_returns_from_an_engine_in_a_virtual_environment(unit):
    assert unit.admin("/health")[0] == 200
    unit.check_that_it_serves()
    assert set(unit.vm.run(f"ps --no-headers -o user -p {','.join(unit.pids())}").split()) == {"fleet"}
    status = json.loads(unit.vm.run(f"{FLEETCTL} status --json -c {CONFIG}"))
    assert sorted(row["role"] for row in status["processes"]) == ["coordinator", "engine", "frontend", "frontend"]


def test_a_reload_applies_new_settings_and_cuts_no_stream(unit):
    supervisor = unit.show("MainPID")
    unit.write_config(aliases={"other": MODEL})
    check_stream = unit.start_stream(tokens=300)
    unit.systemctl("reload")
    unit.check_that_it_serves("other")
    check_stream()
    assert unit.show("MainPID") == supervisor


def test_a_reload_of_wrong_settings_fails_and_changes_nothing(unit):
    supervisor = unit.show("MainPID")
    unit.write_config(drain_timeuot=5)
    assert unit.vm.start("systemctl reload fleet")().returncode == 1
    wait_until(lambda: "unknown setting 'drain_timeuot'" in unit.journal(), "the cause to be logged")
    assert unit.show("ActiveState") == "active"
    assert unit.show("MainPID") == supervisor
    unit.check_that_it_serves()


def test_an_upgrade_replaces_the_supervisor_under_the_same_pid_and_keeps_the_engine(unit):
    def engine_pids(status):
        return [row["pid"] for row in status["processes"] if row["role"] == "engine"]

    before = json.loads(unit.admin("/status")[1])
    old_pids = unit.pids()
    unit.vm.run("echo '# another build' >> /opt/fleet/lib/*/site-packages/ipc/wire.py")
    check_stream = unit.start_stream(tokens=300)
    assert "The fleet has upgraded to" in unit.vm.run(f"{FLEETCTL} upgrade -c {CONFIG}")
    check_stream()
    after = json.loads(unit.admin("/status")[1])
    assert after["supervisor"]["started_at"] > before["supervisor"]["started_at"]
    assert after["supervisor"]["version"] not in (None, before["supervisor"]["version"])
    assert engine_pids(after) == engine_pids(before)
    kept = {unit.show("MainPID"), *map(str, engine_pids(before))}
    wait_until(lambda: unit.pids() & old_pids == kept, "the old frontends to go", SLOW_SECONDS)
    assert (unit.show("ActiveState"), unit.show("NRestarts")) == ("active", "0")
    unit.check_that_it_serves()
    fed_at = int(unit.show("WatchdogTimestampMonotonic"))
    wait_until(lambda: int(unit.show("WatchdogTimestampMonotonic")) > fed_at, "the new supervisor's ping", 60)


def test_the_watchdog_is_fed_and_replaces_a_frozen_supervisor(unit):
    supervisor = unit.show("MainPID")
    fed_at = int(unit.show("WatchdogTimestampMonotonic"))
    wait_until(lambda: int(unit.show("WatchdogTimestampMonotonic")) > fed_at, "the next ping", 60)
    assert "Watchdog timeout" not in unit.journal()

    pids = unit.pids()
    unit.vm.run(f"kill -STOP {supervisor}")
    unit.wait_for_restart(pids)
    assert "Watchdog timeout" in unit.journal()


def test_a_killed_supervisor_is_restarted_with_its_stored_state(unit):
    stored = unit.call("/v1/responses", {"model": MODEL, "input": "hello", "max_output_tokens": 16})
    pids = unit.pids()
    unit.vm.run(f"kill -KILL {unit.show('MainPID')}")
    unit.wait_for_restart(pids)
    assert unit.call(f"/v1/responses/{stored['id']}")["output"] == stored["output"]


def test_a_stop_waits_for_a_running_stream_and_leaves_nothing(unit):
    check_stream = unit.start_stream(tokens=100)
    unit.systemctl("stop")
    check_stream()
    assert unit.show("Result") == "success"
    assert unit.vm.start("pgrep --list-full --uid fleet")().stdout == ""
    assert "Traceback" not in unit.journal()


def test_a_start_finishes_while_every_upstream_is_down(vm, stopped):
    stopped.write_config(engines=[], upstreams=["127.0.0.1:9100"], http_workers=1)
    vm.run(f"timeout {SLOW_SECONDS} systemctl start fleet")
    assert stopped.show("ActiveState") == "active"
    assert stopped.admin("/health")[0] == 503
    assert "127.0.0.1:9100" in stopped.show("StatusText")

    vm.run(f"systemd-run --unit upstream {ENGINE_ENVIRONMENT}/bin/python3 -m words_engine --port 9100")
    wait_until(lambda: stopped.admin("/health")[0] == 200, "the upstream to be found", SLOW_SECONDS)
    stopped.check_that_it_serves()


def test_wrong_settings_fail_the_start_with_no_restart(vm, stopped):
    stopped.write_config(drain_timeuot=5)
    assert vm.start("systemctl start fleet")().returncode == 1
    assert stopped.show("ExecMainStatus") == "2"
    # A unit that is about to be restarted is "activating".
    assert stopped.show("ActiveState") == "failed"
