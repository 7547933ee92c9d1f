"""Pushes the topology to this node's frontends, and saves it so that the next coordinator starts with no gap."""

import contextlib
import logging

from coordinator.core.link import FrontendLink
from ipc import shortage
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
        self._can_save = True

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
        self._save()

    def keep_saved(self) -> None:
        """Saves the topology again if its file has gone, since a new frontend may have nothing else to start from."""
        if not self._file.path.exists():
            self._save()

    def _save(self) -> None:
        try:
            self._file.write(self.topology)
        except OSError as error:
            if lack := shortage.shown_by(error):
                shortage.report(lack)
            elif self._can_save:
                log.warning("cannot save the topology for the next coordinator and new frontends: %s", error)
            self._can_save = False
            with contextlib.suppress(OSError):
                self._file.path.unlink()  # An outdated one could bring back a removed worker or a revoked key.
        else:
            self._can_save = True

    def close_links(self) -> None:
        for link in list(self.links):
            link.close()
