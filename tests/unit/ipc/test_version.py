import re
import shutil
import subprocess
import sys
import time

import pytest

from tests.support.fleet import wait_until
from tests.support.paths import ROOT


@pytest.fixture
def build(tmp_path):
    (tmp_path / "ipc").mkdir()
    for name in "__init__.py", "version.py":
        shutil.copy(ROOT / "ipc" / name, tmp_path / "ipc")
    return tmp_path


def version_in(build, first="pass"):
    written_at = time.time()
    wait_until(lambda: time.time() > written_at + 0.02, interval=0.01)  # A start time is rounded down to 10 ms.
    program = f"import ipc.version; {first}; print(ipc.version.running_version())"
    return subprocess.check_output([sys.executable, "-B", "-c", program], cwd=build, text=True).strip()


def test_the_version_tells_builds_of_one_release_apart(build):
    first = version_in(build)
    assert re.fullmatch(r"[0-9.]+\+[0-9a-f]{8}", first)
    (build / "ipc/notes.txt").write_text("not code")
    assert version_in(build) == first
    (build / "ipc/new.py").write_text("x = 1")
    second = version_in(build)
    assert second != first and second.partition("+")[0] == first.partition("+")[0]


def test_the_version_is_unknown_if_the_code_changes_while_the_process_starts(build):
    assert version_in(build, "open('ipc/version.py', 'a').write('# new')") == "None"
