"""A copy of the keys under a prefix. It keeps its last content while etcd is away."""

import asyncio
import contextlib
from collections.abc import Callable

from coordinator.cluster.etcd.client import DeniedError, Etcd, EtcdError, KeyValue
from coordinator.cluster.last_known import LastKnown

RETRY_SECONDS = 0.5
_DENIED_SECONDS = 5


class Mirror:
    """A `Feed` that lists a prefix, watches it, and lists it again whenever the watch ends."""

    def __init__(self, etcd: Etcd, prefix: str, known: LastKnown, on_change: Callable[[], None]) -> None:
        self._etcd = etcd
        self._prefix = prefix
        self._known = known
        self._on_change = on_change
        self._entries = {entry.key: entry for entry in known.get(prefix, list[KeyValue]) or ()}
        self.problem = ""  # why the copy may be out of date
        self.current = False
        self.tried = asyncio.Event()

    def entries(self) -> dict[str, KeyValue]:
        """By the rest of their keys, the oldest first."""
        start = len(self._prefix.encode())
        entries = sorted(self._entries.values(), key=lambda entry: entry.create_revision)
        return {entry.key[start:].decode(errors="replace"): entry for entry in entries}

    async def run(self) -> None:
        while True:
            try:
                revision, entries = await self._etcd.list(self._prefix)
            except EtcdError as error:
                self._report(str(error))
                if isinstance(error, DeniedError):  # Wait longer, as each try costs etcd a password hash.
                    await asyncio.sleep(_DENIED_SECONDS)
            else:
                self._entries = {entry.key: entry for entry in entries}
                self._report("")
                # Ignore why a watch ends: the next listing catches up, or reports what is wrong.
                with contextlib.suppress(EtcdError):
                    await self._follow(revision)
            await asyncio.sleep(RETRY_SECONDS)

    async def _follow(self, revision: int) -> None:
        async with contextlib.aclosing(self._etcd.watch(self._prefix, revision)) as batches:
            async for events in batches:
                for event in events:
                    if event.type == "DELETE":
                        self._entries.pop(event.kv.key, None)
                    else:
                        self._entries[event.kv.key] = event.kv
                self._report("")

    def _report(self, problem: str) -> None:
        self.problem = problem
        self.current = not problem
        self._known.put(self._prefix, list(self._entries.values()))
        self._on_change()
        self.tried.set()
