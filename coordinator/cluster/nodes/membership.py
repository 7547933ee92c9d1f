"""Keeps this node's keys in etcd, all under one lease: its place in the election order, and the workers that it runs.

A coordinator that restarts moves the keys to its own lease, so the old one's expiry removes nothing.
"""

import asyncio
import contextlib
from collections.abc import Callable

import msgspec

from coordinator.cluster.etcd.client import Etcd, EtcdError, delete, put
from coordinator.cluster.etcd.mirror import RETRY_SECONDS
from coordinator.cluster.nodes.claims import Claim, EtcdClaims, holds, node_name
from coordinator.cluster.nodes.election_order import Peer
from ipc.settings.cluster import ClusterSettings

_STEPS_AT_ONCE = 100  # etcd takes 128 to a transaction.
_LEAVE_SECONDS = 1


class Membership:
    """A `Feed` that renews the lease and writes the offered keys."""

    def __init__(
        self, etcd: Etcd, settings: ClusterSettings, peer: Peer, claim: Claim, on_change: Callable[[], None]
    ) -> None:
        self._etcd = etcd
        self._settings = settings
        self._peer = peer
        self._claim = claim
        self._on_change = on_change
        self._root = f"/fleet/{settings.name}/"
        self._election_key = f"{self._root}coordinators/{peer.node}"
        self._workers: dict[str, bytes] | None = None  # None: leave them as our predecessor did
        self._is_candidate = True
        self._election_key_written = False  # under the present lease
        self._lease = 0
        self._changed = asyncio.Event()
        self.problem = ""
        self.id_taken = False
        self.revoke_on_close = False
        self.tried = asyncio.Event()

    def offer(self, workers: dict[str, bytes], is_candidate: bool) -> None:
        """`workers` are registrations by worker id. A node that is no candidate gives up its place in the order."""
        if (workers, is_candidate) != (self._workers, self._is_candidate):
            self._workers = workers
            self._is_candidate = is_candidate
            self._changed.set()

    async def run(self) -> None:
        while not self.id_taken:
            self._changed.clear()
            problem = ""
            try:
                await self._renew()
            except EtcdError as error:
                problem = str(error)
            if problem != self.problem or self.id_taken:
                self.problem = problem
                self._on_change()
            self.tried.set()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(RETRY_SECONDS if problem else self._settings.lease_seconds / 4):
                    await self._changed.wait()

    async def close(self) -> None:
        if not self.revoke_on_close:
            return
        with contextlib.suppress(EtcdError, TimeoutError):
            async with asyncio.timeout(_LEAVE_SECONDS):
                await self._etcd.revoke(self._lease)

    async def _renew(self) -> None:
        etcd = self._etcd
        if not (self._lease and await etcd.renew(self._lease)):
            self._lease = 0
            self._election_key_written = False
            # Check the claim first: while we had no lease, an operator was free to release our id.
            if not await holds(EtcdClaims(etcd, self._settings.name), self._peer.node, self._claim):
                self.id_taken = True
                return
            self._lease = await etcd.grant(self._settings.lease_seconds)
        own_entry = msgspec.json.encode(self._peer)
        wanted = {f"{self._root}workers/{name}": value for name, value in (self._workers or {}).items()}
        wanted |= {self._election_key: own_entry} if self._is_candidate else {}
        folder = f"{self._root}workers/{node_name(self._peer.node)}/"
        workers = () if self._workers is None else (await etcd.list(folder))[1]
        _, entries = await etcd.list(self._election_key)
        ours = (*workers, *(entry for entry in entries if entry.key == self._election_key.encode()))
        present = {entry.key.decode(errors="replace"): entry for entry in ours}
        if (before := present.get(self._election_key)) and before.value != own_entry:
            if self._election_key_written:  # Another fleet has started with a clone of our claim.
                self.id_taken = True
                return
            # Delete the key of an earlier run of this fleet. This run knows less than the standbys, so it goes last.
            await etcd.transact([delete(self._election_key)])
        steps = [delete(key) for key in present.keys() - wanted.keys()]
        for key, value in wanted.items():
            if key not in present or (present[key].value, present[key].lease) != (value, self._lease):
                steps.append(put(key, value, self._lease))
        for start in range(0, len(steps), _STEPS_AT_ONCE):
            await etcd.transact(steps[start : start + _STEPS_AT_ONCE])
        self._election_key_written = True
