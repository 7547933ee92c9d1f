"""The coordinator's port on 0.0.0.0, inside a network namespace of its own, where nothing else can reach it."""

import json
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

pytestmark = pytest.mark.real

_INSIDE = """
import json, subprocess, sys
from tests.support.coordinator_process import Supervised, generator, roster

subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
with Supervised(sys.argv[1], roster(generator("g")), host="0.0.0.0", admin_token="token") as coordinator:
    def statuses(**options):
        return {path: coordinator.tcp.get(path, **options).status_code for path in sys.argv[2:]}

    found = [statuses(), statuses(headers={"authorization": "Bearer token"})]
print(json.dumps(found))
"""


def test_only_health_and_metrics_are_open(tmp_path):
    opened, guarded = ["/health", "/metrics"], ["/", "/status", "/workers", "/perf_metrics"]
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-c", _INSIDE, tmp_path, *opened, *guarded]
    output = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    without_token, with_token = json.loads(output.splitlines()[-1])
    assert without_token == dict.fromkeys(opened, 200) | dict.fromkeys(guarded, 401)
    assert set(with_token.values()) == {200}
