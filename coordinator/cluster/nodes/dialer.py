"""Keeps calling the nodes that come before the one being followed, until one of them answers."""

import asyncio
import random
import ssl
from collections.abc import Callable, Sequence

from coordinator.cluster.nodes.channel import JoinError, NodeChannel, dial
from coordinator.cluster.nodes.election_order import Peer
from coordinator.cluster.nodes.messages import Hello

_AT_ONCE = 4
_FIRST_PAUSE_SECONDS = 0.05
_LAST_PAUSE_SECONDS = 0.5


class LeaderDialer:
    """One task per target. `on_failure` is called when the reason why a target fails has changed."""

    def __init__(
        self,
        tls: ssl.SSLContext,
        hello: Callable[[], Hello],
        on_answer: Callable[[Peer, NodeChannel], None],
        on_failure: Callable[[], None],
    ) -> None:
        self._tls = tls
        self._hello = hello
        self._on_answer = on_answer
        self._on_failure = on_failure
        self._calls: dict[Peer, asyncio.Task[None]] = {}
        self.failures: dict[Peer, JoinError] = {}

    @property
    def first_calls_pending(self) -> bool:
        """True until the first call to each peer has ended."""
        return not self._calls.keys() <= self.failures.keys()

    def set_targets(self, peers: Sequence[Peer]) -> None:
        peers = peers[:_AT_ONCE]
        for peer in self._calls.keys() - peers:
            self._calls.pop(peer).cancel()
            self.failures.pop(peer, None)
        for peer in peers:
            if peer not in self._calls:
                self._calls[peer] = asyncio.create_task(self._call(peer))

    async def _call(self, peer: Peer) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while True:
            # Pause at random, so that two nodes that disagree about the order do not keep calling each other at once.
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, _LAST_PAUSE_SECONDS)
            try:
                channel, _ = await dial(peer.url, self._tls, self._hello())
            except JoinError as error:
                before = self.failures.get(peer)
                self.failures[peer] = error
                if str(before) != str(error):
                    self._on_failure()
            else:
                del self._calls[peer]
                self.failures.pop(peer, None)
                self._on_answer(peer, channel)
                return
