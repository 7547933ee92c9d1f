"""Fleet serves when it is installed with no extra, far from the checkout, from a wheel or from a git URL."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from fleet.schema.settings import DEFAULT_MODEL
from tests.support.fleet import Fleet
from tests.support.supervised_fleet import ROOT, succeeds

pytestmark = [pytest.mark.real, pytest.mark.timeout(1200)]

PACKAGES = ("coordinator", "fleet", "frontends", "ipc")


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return succeeds(subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=900))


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
def environment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", directory, cwd=directory)
    return directory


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
