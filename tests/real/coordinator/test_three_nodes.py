"""The cluster's proof. `pytest -s` shows the failover times."""

import os
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

pytestmark = pytest.mark.real


@pytest.mark.timeout(420)
def test_three_nodes_serve_through_a_dead_leader_a_partition_and_no_etcd(tmp_path):
    # Every process and namespace lives inside these, so the kernel removes them all however the test ends.
    private = ["--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    as_root = ["--map-root-user"] * (os.getuid() != 0)
    scenario = [sys.executable, "-m", "tests.support.three_nodes", str(tmp_path)]
    command = ["setpriv", "--pdeathsig", "KILL", "unshare", *as_root, *private, *scenario]
    assert subprocess.run(command, cwd=ROOT, timeout=400).returncode == 0
