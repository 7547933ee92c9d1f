"""Fleet serves when it is installed with no extra, far from the checkout, from a wheel or from a git URL.

The quick start makes the environment, and its other steps run there too.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile

import pytest

from fleet.schema.settings import DEFAULT_MODEL
from tests.support.fleet import Fleet, free_port, wait_until
from tests.support.manual import page
from tests.support.supervised_fleet import ROOT, succeeds

pytestmark = [pytest.mark.real, pytest.mark.timeout(1200)]

PACKAGES = ("coordinator", "fleet", "frontends", "ipc")


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return succeeds(subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=900))


def quick_start(steps):
    """The commands of those numbered steps, such as "1" or "3-9"."""
    blocks = page("docs/quick-start.md").blocks("sh")
    return "".join(text for heading, _, text in blocks if re.match(rf"[{steps}]\. ", heading))


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The work tree as it is now, committed."""
    copy = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "Snapshot", cwd=copy)
    return copy


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built from the source archive, as a release is."""
    dist = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", dist, repository, cwd=dist)
    return next(dist.glob("*.whl"))


@pytest.fixture(scope="module")
def environment(repository):
    """The virtual environment that the quick start's first step makes in a clone."""
    python_first = f"PATH={shlex.quote(os.path.dirname(sys.executable))}:$PATH\n"
    run("bash", "-ec", python_first + quick_start("1"), cwd=repository)
    return repository / ".venv"


def test_the_quick_start_works_as_written(repository, environment, tmp_path):
    port = free_port()
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env |= {"FLEET_PORT": str(port), "FLEET_COORDINATOR_PORT": str(free_port())}
    env |= {"FLEET_RUN_DIR": str(tmp_path / "run"), "FLEET_STATE_DIR": str(tmp_path / "state")}
    first_terminal = ". .venv/bin/activate\nexec " + quick_start("2")
    second_terminal = quick_start("3-9").replace("127.0.0.1:8000", f"127.0.0.1:{port}")
    log = tmp_path / "fleet.log"
    with log.open("w") as file:
        up = subprocess.Popen(["bash", "-ec", first_terminal], cwd=repository, env=env, stdout=file, stderr=file)
    try:
        serving = f"Fleet is serving on http://127.0.0.1:{port}"
        wait_until(lambda: serving in log.read_text() or up.poll() is not None, "the fleet to serve", 600)
        command = ["bash", "-e", "-o", "pipefail", "-c", second_terminal]
        shown = succeeds(subprocess.run(command, cwd=repository, env=env, capture_output=True, text=True, timeout=300))
        assert up.wait(30) == 0
    finally:
        up.kill()  # The guardian then ends its children.
        up.wait()
        print(log.read_text())

    assert "Paris" in shown
    for process in ("supervisor", "frontend-0", "frontend-1", "coordinator", "generator-0", "proxy"):
        assert re.search(rf"^{process} +\d+ +ready", shown, re.MULTILINE)
    assert re.search(r"generator-0 .*SIGKILL", log.read_text())
    assert '"completion_tokens":300' in shown
    assert "client's id story" in shown
    assert not re.search(r"^(No worker.*)\n\n\1$", shown, re.MULTILINE)
    assert "Traceback" not in log.read_text()


def test_the_wheel_holds_every_file_of_the_packages_and_no_other(repository, wheel):
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == set(run("git", "ls-files", *PACKAGES, cwd=repository).splitlines())
    assert {"coordinator/monitoring/page/index.html", "fleet/deploy/monitoring/alerts.yaml"} <= packed
    assert any(re.fullmatch(r"fleet/deploy/kubernetes/.*\.yaml", name) for name in packed)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_fleet_serves(source, repository, wheel, environment, tmp_path):
    pip, fleetctl = environment / "bin/pip", environment / "bin/fleetctl"
    run(pip, "uninstall", "--yes", "fleetctl", cwd=tmp_path)
    run(pip, "install", wheel if source == "wheel" else f"git+{repository.as_uri()}", cwd=tmp_path)
    assert wheel.name.split("-")[1] in run(fleetctl, "--version", cwd=tmp_path)
    assert "systemd" in run(fleetctl, "--help", cwd=tmp_path)  # It imports every command.

    fleet = Fleet(tmp_path, env={"PYTHONPATH": ""}, wait=False)
    fleet.program = str(fleetctl)
    with fleet:
        fleet.wait_ready(600)
        assert {process.cmdline()[0].rpartition("/")[0] for process in fleet.tree()} == {f"{environment}/bin"}
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        with fleet.openai() as client:
            reply = client.chat.completions.create(model=DEFAULT_MODEL, messages=messages, temperature=0, max_tokens=16)
        assert "Paris" in reply.choices[0].message.content

        assert (ROOT / "coordinator/monitoring/page/charts.js").read_text() in fleet.admin.get("/").text
        succeeds(fleet.ctl("reload"))
        succeeds(fleet.ctl("down"))
        assert fleet.process.wait(30) == 0
    assert "Traceback" not in fleet.log()
