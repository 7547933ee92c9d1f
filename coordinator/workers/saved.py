"""The last topology, on disk, so that the next coordinator starts with no gap in health or models."""

import logging

import msgspec

from ipc.rundir import TOPOLOGY_FILE, RunDir
from ipc.workers import Topology

log = logging.getLogger(__name__)


def load_topology(run_dir: RunDir) -> Topology:
    try:
        return msgspec.msgpack.decode((run_dir.path / TOPOLOGY_FILE).read_bytes(), type=Topology)
    except (OSError, ValueError):
        return Topology()


def save_topology(run_dir: RunDir, topology: Topology) -> None:
    try:
        run_dir.write(TOPOLOGY_FILE, msgspec.msgpack.encode(topology))
    except OSError as error:
        log.warning("cannot save the topology, so the next coordinator will probe afresh: %s", error)
