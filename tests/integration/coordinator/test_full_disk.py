"""A coordinator whose run directory is on a full disk."""

import errno
from unittest import mock

from coordinator.core.publisher import TopologyPublisher
from ipc.link import Selected
from ipc.rundir import TOPOLOGY_FILE, RunDir
from ipc.workers import Topology
from tests.support.coordinator_process import Supervised, generator, roster
from tests.support.fleet import wait_until


def test_the_coordinator_says_so_once_goes_on_and_saves_when_there_is_room(tmp_path):
    with Supervised(tmp_path, roster(generator("a"))) as coordinator:
        wait_until(lambda: saved_workers(tmp_path) == ["a"], "the first topology to be saved")
        # The next write of the topology goes to a device that is always full.
        (tmp_path / f".{TOPOLOGY_FILE}.{coordinator.process.pid}").symlink_to("/dev/full")
        coordinator.set_roster(roster(generator("b")))
        warning = "the coordinator is out of disk space"
        wait_until(lambda: warning in coordinator.status()["warnings"], "the warning")
        link = coordinator.link()
        assert isinstance(link.select(1), Selected)
        assert coordinator.log().count("this process is out of disk space") == 1
        wait_until(lambda: saved_workers(tmp_path) == ["b"], "the topology to be saved")


def test_a_topology_that_cannot_be_saved_leaves_no_outdated_one(tmp_path):
    publisher = TopologyPublisher(RunDir(tmp_path))
    publisher.publish(Topology(frontends=2))
    assert (tmp_path / TOPOLOGY_FILE).exists()
    full = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch("ipc.state_file.write_atomically", side_effect=full), mock.patch("ipc.shortage.report") as report:
        publisher.publish(Topology(frontends=3))
    report.assert_called_once_with("disk space")
    assert not (tmp_path / TOPOLOGY_FILE).exists()


def saved_workers(directory):
    return [worker.spec.id for worker in TopologyPublisher(RunDir(directory)).topology.workers]
