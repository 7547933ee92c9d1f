"""Keeps calling the nodes that come before the one being followed, until one of them answers."""

import asyncio
import random
import ssl
from collections.abc import Callable, Sequence

from coordinator.cluster.nodes.channel import Channel, JoinError, call
from coordinator.cluster.nodes.line import Place
from coordinator.cluster.nodes.messages import Hello

_AT_ONCE = 4
_FIRST_PAUSE_SECONDS, _LAST_PAUSE_SECONDS = 0.05, 0.5


class Succession:
    def __init__(
        self,
        tls: ssl.SSLContext,
        hello: Callable[[], Hello],
        on_answer: Callable[[Place, Channel], None],
        on_failure: Callable[[], None],
    ) -> None:
        self._tls, self._hello, self._on_answer, self._on_failure = tls, hello, on_answer, on_failure
        self._calls: dict[Place, asyncio.Task[None]] = {}
        self.failures: dict[Place, JoinError] = {}

    @property
    def undecided(self) -> bool:
        """True until the first call to each place has ended."""
        return not self._calls.keys() <= self.failures.keys()

    def seek(self, places: Sequence[Place]) -> None:
        places = places[:_AT_ONCE]
        for place in self._calls.keys() - places:
            self._calls.pop(place).cancel()
            self.failures.pop(place, None)
        for place in places:
            if place not in self._calls:
                self._calls[place] = asyncio.create_task(self._call(place))

    async def _call(self, place: Place) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while True:
            # The spread also parts two nodes that call each other while they disagree about the line.
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, _LAST_PAUSE_SECONDS)
            try:
                channel, _ = await call(place.url, self._tls, self._hello())
            except JoinError as error:
                before, self.failures[place] = self.failures.get(place), error
                if str(before) != str(error):
                    self._on_failure()
            else:
                del self._calls[place]
                self.failures.pop(place, None)
                self._on_answer(place, channel)
                return
