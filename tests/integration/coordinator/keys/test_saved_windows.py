import time

import msgpack

from ipc.keys import KeyLimits
from ipc.link import Refusal, Selected
from ipc.rundir import QUOTAS_FILE
from tests.support.coordinator_process import Supervised, generator, roster
from tests.support.fleet import wait_until


def test_the_windows_that_an_earlier_release_saved_in_a_file_go_on(tmp_path):
    path = tmp_path / QUOTAS_FILE
    key_limits = {"red": KeyLimits(requests_per_minute=3)}
    with Supervised(tmp_path, roster(generator("a")), key_limits=key_limits) as coordinator:
        wait_until(path.exists, "the accounts to be saved")
        coordinator.kill()
        use = {"first_at": time.monotonic(), "last_at": time.monotonic(), "amount": 2}
        path.write_bytes(msgpack.packb({**msgpack.unpackb(path.read_bytes()), "windows": {"red": [[use], []]}}))
        coordinator.restart()
        link = coordinator.link()
        assert isinstance(link.select(1, tenant="red"), Selected)
        assert link.select(2, tenant="red").reason == Refusal.RATE_LIMIT
