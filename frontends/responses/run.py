"""One response being made: stored as running, generated, then stored for good before anyone is told."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager

import msgspec

from frontends.api.chunks import Json
from frontends.api.errors import ApiError, internal_error
from frontends.api.translation import read_completion, read_error
from frontends.http.headers import worker_header
from frontends.http.messages import WholeReply
from frontends.http.sse import DONE, data_of, split_events
from frontends.proxy.inprocess import InProcessReply
from frontends.responses.builder import ResponseBuilder, failed
from frontends.routes.handlers import not_found
from frontends.store.database import StoreError
from frontends.store.store import Record, Store

Relay = Callable[[], AbstractAsyncContextManager[InProcessReply]]

# A background response has no client to tell of a store's fault, so its last write is tried again for this long.
_STORE_RETRY_SECONDS = 30

log = logging.getLogger(__name__)


class Run:
    """It has a task of its own, because it can outlive its client, and a hang-up must not cut a write short."""

    def __init__(self, store: Store, record: Record | None, response: Json, relay: Relay, *, stream: bool) -> None:
        """`record` is None for a response that is not to be stored."""
        self.record = record
        self.response = response
        self.worker_header = b""
        self.refusal: WholeReply | None = None  # what the client gets instead of a response
        # Set once the client can be answered: with `refusal`, `events()` or `response`.
        self.answerable = asyncio.Event()
        self._store = store
        self._relay = relay
        self._stream = stream
        self._background: bool = response["background"]
        self._builder = ResponseBuilder(response, streaming=stream)
        self._generating: asyncio.Task[Json] | None = None
        self._stopped = False
        self._ended = False
        self._stop_cause: ApiError | None = None
        self._events_ready = asyncio.Event()
        self._events_taken = asyncio.Event()

    async def events(self) -> AsyncIterator[bytes]:
        while True:
            self._events_ready.clear()
            if events := self._builder.take_events():
                self._events_taken.set()
                yield events
            elif self._ended:
                return
            else:
                await self._events_ready.wait()

    def client_left(self) -> None:
        self._builder.mute()
        self._events_taken.set()
        if not (self._background and self.answerable.is_set()):
            self.stop()

    def stop(self, cause: ApiError | None = None) -> None:
        """Ends it as failed, or with no cause as cancelled."""
        if not self._stopped:
            self._stopped = True
            self._stop_cause = cause
            if self._generating:
                self._generating.cancel()

    async def execute(self) -> None:
        try:
            await self._begin()
            await self._keep(await self._outcome())
            self._builder.announce(self.response)
        except ApiError as error:
            self._fail(error)
        except Exception:
            log.exception("response %s failed", self.response["id"])
            self._fail(internal_error())
        finally:
            self._ended = True
            self._events_ready.set()
            self.answerable.set()

    async def _begin(self) -> None:
        if self.record is not None:
            self.record = await self._store.add(self.record, running=True)
            if self.record is None:
                raise not_found("previous response", self.response["previous_response_id"], "previous_response_id")
        if self._background and not self._stopped:
            self.answerable.set()

    async def _outcome(self) -> Json:
        self._generating = generating = asyncio.create_task(self._generate_or_fail())
        if self._stopped:
            generating.cancel()
        await asyncio.wait([generating])
        self._generating = None
        if not generating.cancelled():
            return generating.result()
        if self._stop_cause:
            return self._failed(self._stop_cause)
        return self._builder.interrupt() | {"status": "cancelled"}

    async def _generate_or_fail(self) -> Json:
        try:
            return await self._generate()
        except ApiError as error:
            return self._failed(error)

    def _failed(self, cause: ApiError) -> Json:
        if not self.answerable.is_set():
            self.refusal = self.refusal or cause.reply()
        return failed(self._builder.interrupt(), cause)

    async def _generate(self) -> Json:
        async with self._relay() as reply:
            self.worker_header = worker_header(reply.worker) if reply.worker else b""
            if reply.status != 200:
                body = await reply.read()
                if not self._background:
                    self.refusal = WholeReply(reply.status, reply.headers, body)
                raise read_error(reply.status, body)
            if self._stream:
                self.answerable.set()
            if b"text/event-stream" in reply.header(b"content-type").lower():
                async for chunk in reply:
                    await self._feed(chunk)
            else:
                self._builder.feed(read_completion(await reply.read()))
        return self._builder.complete(time.time())

    async def _feed(self, chunk: bytes) -> None:
        for event in split_events(chunk):
            if (data := (data_of(event) or b"").strip()) and data != DONE:
                self._builder.feed(read_completion(data))
        if self._builder.has_events:  # Waiting for the client here passes its back-pressure on to the worker.
            self._events_taken.clear()
            self._events_ready.set()
            await self._events_taken.wait()

    async def _keep(self, outcome: Json) -> None:
        self.response = outcome
        record = self.record
        if record is None:
            return
        if self.refusal or (self._stopped and not self.answerable.is_set()):  # No client will learn its id.
            with contextlib.suppress(StoreError):
                await self._store.delete(record)
        elif not await self._finish(record, msgspec.json.encode(outcome)):
            stored = await self._store.get("response", record.tenant, record.id)
            self.response = stored.read_body() if stored else outcome | {"status": "cancelled", "completed_at": None}

    async def _finish(self, record: Record, body: bytes) -> bool:
        give_up_at = time.monotonic() + _STORE_RETRY_SECONDS * self._background
        while True:
            try:
                return await self._store.finish(record, body)
            except StoreError:
                if time.monotonic() >= give_up_at:
                    raise
            await asyncio.sleep(1)

    def _fail(self, error: ApiError) -> None:
        if self.answerable.is_set():
            self._builder.announce(failed(self.response, error))
        else:
            self.refusal = error.reply()
