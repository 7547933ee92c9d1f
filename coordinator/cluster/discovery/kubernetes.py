"""Follows the EndpointSlices of one label selector: list, watch, and list again when a watch cannot go on."""

import asyncio
import contextlib
import random
from collections.abc import AsyncIterator, Callable

import aiohttp
import msgspec
from msgspec import Struct

from coordinator.cluster.discovery.endpoint_slices import EndpointSlice, Metadata
from coordinator.cluster.discovery.kubeconfig import ApiAccess
from coordinator.cluster.last_known import LastKnown
from coordinator.net.client import FAILURES, describe, read_all, read_lines

_LIST_SECONDS = 15
_WATCH_SECONDS = 240
_FIRST_RETRY_SECONDS = 0.25
_LAST_RETRY_SECONDS = 8.0


class _Listing(Struct):
    metadata: Metadata
    items: list[EndpointSlice] | None = None


class _Event(Struct):
    type: str
    object: EndpointSlice  # With the type ERROR it is a Status, of which we need nothing.


class _Status(Struct):
    message: str = ""


class SliceWatch:
    """A `Feed` of the slices that match one selector."""

    def __init__(
        self,
        session: aiohttp.ClientSession,
        access: ApiAccess,
        selector: str,
        known: LastKnown,
        on_change: Callable[[], None],
    ) -> None:
        self._session = session
        self._access = access
        self._selector = selector
        self._known = known
        self._on_change = on_change
        self._url = f"{access.server}/apis/discovery.k8s.io/v1/namespaces/{access.namespace}/endpointslices"
        self._cache_key = f"{self._url}?{selector}"
        self.slices = known.get(self._cache_key, dict[str, EndpointSlice]) or {}
        self.problem = ""
        self.tried = asyncio.Event()

    async def run(self) -> None:
        pause = _FIRST_RETRY_SECONDS
        while True:
            try:
                version = await self._list()
                while version := await self._watch(version):
                    pause = _FIRST_RETRY_SECONDS
                    await asyncio.sleep(pause)
            except FAILURES as error:
                self._report(f"{self._access.server}: {describe(error)}")
            # Pause at random, or all clients of a restarted API server would come back at once.
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, _LAST_RETRY_SECONDS)

    async def _list(self) -> str:
        async with self._get({}, _LIST_SECONDS) as reply:
            listing = msgspec.json.decode(await read_all(reply), type=_Listing)
        self.slices = {one.metadata.name: one for one in listing.items or ()}
        self._report("")
        return listing.metadata.resource_version

    async def _watch(self, version: str) -> str:
        """The version to go on from, once the server has ended the watch; empty when that one is too old."""
        query = {"watch": "1", "allowWatchBookmarks": "1", "timeoutSeconds": str(_WATCH_SECONDS)}
        async with self._get(query | {"resourceVersion": version}, _WATCH_SECONDS + _LIST_SECONDS) as reply:
            if reply.status == 410:
                return ""
            async for line in read_lines(reply):
                event = msgspec.json.decode(line, type=_Event)
                if event.type == "ERROR":
                    return ""
                version = event.object.metadata.resource_version
                if event.type == "DELETED":
                    self.slices.pop(event.object.metadata.name, None)
                elif event.type != "BOOKMARK":
                    self.slices[event.object.metadata.name] = event.object
                self._report("")
        return version

    @contextlib.asynccontextmanager
    async def _get(self, query: dict[str, str], seconds: float) -> AsyncIterator[aiohttp.ClientResponse]:
        async with self._session.get(
            self._url,
            params=query | {"labelSelector": self._selector},
            headers=self._access.headers(),
            timeout=aiohttp.ClientTimeout(total=seconds, sock_connect=3),
            allow_redirects=False,
        ) as reply:
            if reply.status not in (200, 410):
                message = reply.reason
                with contextlib.suppress(ValueError):
                    message = msgspec.json.decode(await read_all(reply), type=_Status).message
                raise ValueError(f"it answered {reply.status}: {message}")
            yield reply

    def _report(self, problem: str) -> None:
        self.problem = problem
        self._known.put(self._cache_key, self.slices)
        self._on_change()
        self.tried.set()
