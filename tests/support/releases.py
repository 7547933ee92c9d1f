"""Earlier releases, taken from git and run on this environment's libraries."""

import contextlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.paths import ROOT

# Every release that this code must stay compatible with, as a commit or a tag.
RELEASES = ("5c0fc0f", "d6a972e")
PACKAGES = ("coordinator", "fleet", "frontends", "ipc")


class Release:
    """A release's files, unpacked in `directory`. A process that is given `env` runs that release's code."""

    def __init__(self, name, directory):
        self.name = name
        self.directory = Path(directory)
        self.env = {"PYTHONPATH": str(self.directory)}
        archive = subprocess.run(["git", "archive", name], cwd=ROOT, capture_output=True, check=False)
        assert archive.returncode == 0, (
            f"release {name} is not in this checkout's history; in a shallow clone, run `git fetch --unshallow`. "
            f"git said: {archive.stderr.decode().strip()}"
        )
        subprocess.run(["tar", "--extract", "--directory", self.directory], input=archive.stdout, check=True)
        # The checkout is installed too. If it came first on the path, the tests would compare it with itself.
        locate = [sys.executable, "-P", "-c", "import fleet; print(fleet.__file__)"]
        assert subprocess.check_output(locate, env=self.env, text=True).startswith(str(self.directory))

    def doc(self, page):
        return (self.directory / "docs" / page).read_text()

    def examples(self, page, language):
        """The code blocks in that language on a page of the release's docs."""
        return re.findall(rf"^```{language}\n(.*?)^```", self.doc(page), re.MULTILINE | re.DOTALL)


class Build:
    """A copy of this checkout's packages in `directory`, to stand for a later release."""

    def __init__(self, directory):
        self.directory = Path(directory)
        for package in PACKAGES:
            shutil.copytree(ROOT / package, self.directory / package)

    def edit(self, name, old, new):
        path = self.directory / name
        text = path.read_text()
        assert old in text
        path.write_text(text.replace(old, new, 1))

    @contextlib.contextmanager
    def edited(self, name, old, new):
        original = (self.directory / name).read_text()
        self.edit(name, old, new)
        try:
            yield
        finally:
            (self.directory / name).write_text(original)

    def raise_wire_version(self, by=1):
        self.edit("ipc/wire.py", "WIRE_VERSION = ", f"WIRE_VERSION = {by} + ")


class Installation:
    """The code that a fleet finds on its path: a release or a build, and this checkout or a build after `upgrade`."""

    def __init__(self, release, directory):
        self._link = Path(directory, "installed")
        self._link.symlink_to(release.directory)
        self.env = {"PYTHONPATH": str(self._link)}

    def upgrade(self, directory=ROOT):
        staged = self._link.with_suffix(".new")
        staged.symlink_to(directory)
        staged.replace(self._link)
