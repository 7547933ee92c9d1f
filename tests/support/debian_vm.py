"""A Debian virtual machine that runs systemd, with this checkout installed in /opt/fleet.

It is the host's own Debian release, from the host's apt sources, on emulated x86-64 with no network device. Tests run
commands in it through qemu's guest agent. The system and Fleet's dependencies are built once and kept in `.tools`.
"""

import base64
import contextlib
import hashlib
import json
import platform
import shutil
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

from tests.support.fleet import wait_until
from tests.support.paths import ROOT

PACKAGES = "curl dbus linux-image-cloud-amd64 procps python3-venv qemu-guest-agent systemd-sysv udev"
CACHE = ROOT / ".tools/debian"
COMMAND_SECONDS = 600
POLL_SECONDS = 0.5  # Each poll costs the emulated guest far more than it costs the host.
# Emulation is slow, so the guest skips all that it can: it starts only the agent and probes no devices. Fixed
# addresses let qemu reuse the code that it has translated for an earlier process.
KERNEL_ARGUMENTS = (
    "root=/dev/vda rw console=ttyS0 panic=-1 quiet mitigations=off norandmaps cryptomgr.notests fsck.mode=skip "
    "systemd.unit=agent.service systemd.mask=systemd-udev-trigger.service systemd.mask=timers.target"
)
AGENT_UNIT = """
[Unit]
Requires=basic.target
After=basic.target

[Service]
ExecStart=/bin/sh -c 'modprobe virtio_console; exec qemu-ga --path /dev/vport*'
Restart=always
"""


def run_on_host(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert result.returncode == 0, f"{command} failed:\n{result.stdout[-2000:]}{result.stderr[-4000:]}"
    return result.stdout


def base_system():
    """The cached root directory. It is built again when the release, the packages or Fleet's dependencies change."""
    release = platform.freedesktop_os_release()["VERSION_CODENAME"]
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    root = CACHE / hashlib.sha256(repr((release, PACKAGES, dependencies)).encode()).hexdigest()[:16]
    if root.exists():
        return root
    # Stay on one file system: a build that was killed may have left /dev or /proc mounted in its folder.
    run_on_host("rm", "--recursive", "--force", "--one-file-system", CACHE)
    CACHE.mkdir(parents=True)
    partial = CACHE / "partial"
    query = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    mirrors = run_on_host(*query, f"Release: {release}", "Component: main").split()
    assert mirrors, f"this machine's apt sources have no entry for {release} main"
    run_on_host("mmdebstrap", "--variant=apt", f"--include={PACKAGES}", release, partial, mirrors[0])
    run_on_host("chroot", partial, "/usr/bin/python3", "-m", "venv", "/opt/fleet")
    with wheelhouse(partial) as wheels:
        version = run_on_host("chroot", partial, "/usr/bin/python3", "--version").split()[1]
        options = ["--dest", wheels, "--only-binary=:all:", "--python-version", version]
        run_on_host(sys.executable, "-m", "pip", "download", *options, *dependencies)
    return partial.rename(root)


@contextlib.contextmanager
def wheelhouse(root):
    """Yields a folder to put wheels in, and then installs them in the guest's /opt/fleet."""
    wheels = root / "wheels"
    wheels.mkdir()
    yield wheels
    names = [f"/wheels/{wheel.name}" for wheel in wheels.iterdir()]
    run_on_host("chroot", root, "/opt/fleet/bin/pip", "--isolated", "install", "--no-index", "--no-deps", *names)
    shutil.rmtree(wheels)


class DebianVm:
    """Add files under `root`, then boot it: `with vm: vm.run("systemctl ...")`."""

    def __init__(self, directory):
        self.directory = Path(directory)
        self.root = self.directory / "root"
        self._base = base_system()
        run_on_host("cp", "--archive", self._base, self.root)
        (self.root / "etc/systemd/system/agent.service").write_text(AGENT_UNIT)
        with wheelhouse(self.root) as wheels:
            run_on_host(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", wheels, ROOT)

    def __enter__(self):
        disk = self.directory / "disk"
        console = self.directory / "console.log"
        run_on_host("mke2fs", "-q", "-t", "ext4", "-d", self.root, disk, "2G")
        shutil.rmtree(self.root)
        with contextlib.ExitStack() as stack:
            stack.callback(disk.unlink)
            self._socket, theirs = socket.socketpair()
            stack.enter_context(self._socket)
            self._socket.settimeout(COMMAND_SECONDS)
            self._agent = stack.enter_context(self._socket.makefile("rw"))
            command = [
                *("setpriv", "--pdeathsig", "KILL"),  # qemu ends even if the test's process is killed.
                *("qemu-system-x86_64", "-accel", "tcg,thread=multi", "-cpu", "Nehalem", "-smp", "2", "-m", "2G"),
                *("-nodefaults", "-nic", "none", "-display", "none", "-no-reboot", "-serial", "stdio"),
                *("-kernel", self._base / "vmlinuz", "-initrd", self._base / "initrd.img"),
                *("-append", KERNEL_ARGUMENTS),
                *("-drive", f"file={disk},format=raw,if=virtio,cache=unsafe"),
                *("-chardev", f"socket,id=agent,fd={theirs.fileno()}", "-device", "virtio-serial"),
                *("-device", "virtserialport,chardev=agent,name=org.qemu.guest_agent.0"),
            ]
            with theirs, console.open("wb") as log:
                qemu = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, pass_fds=[theirs.fileno()]
                )
            stack.enter_context(qemu)
            stack.callback(qemu.kill)
            try:
                self._call("guest-ping")
            except (OSError, ValueError) as error:
                error.add_note(f"The guest did not boot:\n{console.read_text(errors='replace')[-6000:]}")
                raise
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def start(self, script, stdin=""):
        """Starts a bash script as root. Returns a function that waits for it and gives its `CompletedProcess`."""
        arguments = {"path": "/bin/bash", "arg": ["-ec", script], "capture-output": True}
        if stdin:
            arguments["input-data"] = base64.b64encode(stdin.encode()).decode()
        started = self._call("guest-exec", arguments)

        def result():
            status = self._call("guest-exec-status", started)
            if not status["exited"]:
                return None
            out, err = (base64.b64decode(status.get(key, "")).decode() for key in ("out-data", "err-data"))
            return subprocess.CompletedProcess(script, status.get("exitcode", -1), out, err)

        return lambda: wait_until(result, f"`{script}` to end", COMMAND_SECONDS, POLL_SECONDS)

    def run(self, script, stdin=""):
        """The output of a script that must succeed."""
        result = self.start(script, stdin)()
        assert result.returncode == 0, f"`{script}` exited with {result.returncode}:\n{result.stdout}{result.stderr}"
        return result.stdout

    def _call(self, command, arguments=None):
        print(json.dumps({"execute": command, "arguments": arguments or {}}), file=self._agent, flush=True)
        reply = json.loads(self._agent.readline())
        assert "return" in reply, reply
        return reply["return"]
