"""Pushes the topology to this node's frontends, and saves it so that the next coordinator starts with no gap."""

import logging

from coordinator.core.link import FrontendLink
from ipc.rundir import TOPOLOGY_FILE, RunDir
from ipc.state_file import StateFile
from ipc.wire import frame
from ipc.workers import Topology

log = logging.getLogger(__name__)


class TopologyPublisher:
    """Holds the last published topology and the links that subscribe to it."""

    def __init__(self, run_dir: RunDir) -> None:
        self._file = StateFile(run_dir.path / TOPOLOGY_FILE, Topology)
        self.topology = self._file.read_or(Topology())
        self.links: set[FrontendLink] = set()

    def subscribe(self, link: FrontendLink) -> None:
        self.links.add(link)
        link.on_close = self.links.discard
        link.write(frame([self.topology]))

    def publish(self, topology: Topology) -> None:
        if topology == self.topology:
            return
        self.topology = topology
        encoded = frame([topology])
        for link in list(self.links):
            # `write` sends queued answers first, which name workers of the previous topology.
            link.write(encoded)
        try:
            self._file.write(topology)
        except OSError as error:
            log.warning("cannot save the topology, so the next coordinator will probe afresh: %s", error)

    def close_links(self) -> None:
        for link in list(self.links):
            link.close()
