"""One response being made: stored as running, generated, then stored for good before anyone is told."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable

import msgspec

from frontends.api.chunks import Json
from frontends.api.errors import CONTEXT_OVERFLOW, ApiError, internal_error
from frontends.http.messages import Producer, Sink, WholeReply
from frontends.proxy.exchange import Exchange
from frontends.responses.answer import Answer
from frontends.responses.builder import ResponseBuilder, failed
from frontends.responses.chat_sink import ChatSink
from frontends.routes.handlers import not_found
from frontends.store.database import StoreError
from frontends.store.store import Record, Store

# A background response has no client to tell of a store's fault, so its last write is tried again for this long.
_STORE_RETRY_SECONDS = 30

log = logging.getLogger(__name__)


class Run:
    """A `Producer`. It has a task of its own, because it can outlive its client, and a hang-up must not cut a write
    to the store short. The task sleeps while the reply streams.
    """

    def __init__(
        self,
        store: Store,
        record: Record | None,
        builder: ResponseBuilder,
        open_exchange: Callable[[Sink], Exchange],
        take_client: Callable[[Producer], Sink],
        count_failure: Callable[[WholeReply], None],
    ) -> None:
        """`record` is None for a response that is not to be stored.

        `count_failure` is for a failure that the exchange has not counted, such as the store's.
        """
        self.record = record
        self.response = builder.response
        self.answer = Answer(builder, take_client(self), builder.streaming)
        self._store = store
        self._builder = builder
        self._open_exchange = open_exchange
        self._count_failure = count_failure
        self._is_failure_counted = False
        self._chat = ChatSink(builder, self.answer)
        self._exchange: Exchange | None = None
        self._background: bool = self.response["background"]
        self._refusal: WholeReply | None = None  # what the client gets instead of a response
        self._paused = False
        self._cancelled = False

    # What the client's connection may do.

    def cancel(self) -> None:
        self.answer.detach()
        if self._background and self.answer.begun:
            self.resume()
        else:
            self.stop()

    def pause(self) -> None:
        self._paused = True
        if self._exchange:
            self._exchange.pause()

    def resume(self) -> None:
        self._paused = False
        if self._exchange:
            self._exchange.resume()

    # What the frontend may do.

    def stop(self, cause: ApiError | None = None) -> None:
        """Ends it as failed, or with no cause as cancelled."""
        if not self._chat.ended.is_set():
            self._cancelled = cause is None
            self._chat.stop(cause)

    async def execute(self) -> None:
        try:
            await self._begin()
            await self._generate()
            await self._keep(self._outcome())
        except ApiError as error:
            self.response = self._failed(error, error.reply())
        except Exception:
            log.exception("response %s failed", self.response["id"])
            self.response = self._failed(internal_error(), None)
        if self._refusal and not self.answer.begun:
            self.answer.reply(self._refusal)
        else:
            self.answer.finish(self.response)

    async def _begin(self) -> None:
        if self.record is not None:
            self.record = await self._store.add(self.record, running=True)
            if self.record is None:
                raise not_found("previous response", self.response["previous_response_id"], "previous_response_id")
        if not self._background or self._chat.ended.is_set():
            return
        if self.answer.stream:
            self.answer.open_stream()
        else:
            self.answer.finish(self.response | {"status": "queued"})

    async def _generate(self) -> None:
        if self._chat.ended.is_set():
            return
        self._exchange = exchange = self._open_exchange(self._chat)
        try:
            if self._paused:
                exchange.pause()
            exchange.begin()
            await self._chat.ended.wait()
        finally:
            self._exchange = None
            if self._chat.error:
                exchange.fail(self._chat.error.reply())
            exchange.cancel()
            self._is_failure_counted = exchange.has_failed

    def _outcome(self) -> Json:
        if self._cancelled:
            return self._builder.interrupt() | {"status": "cancelled"}
        if error := self._chat.error:
            return self._failed(error, self._chat.refusal)
        try:
            return self._builder.complete(time.time())
        except ApiError as error:
            return self._failed(error, None)

    def _failed(self, cause: ApiError, refusal: WholeReply | None) -> Json:
        if not self._is_failure_counted:
            self._is_failure_counted = True
            self._count_failure(cause.reply())
        if cause.code == CONTEXT_OVERFLOW:
            # OpenAI reports an overflow inside the stream, and Codex compacts its history only for that form.
            self.answer.open_stream()
            refusal = None
        if not self.answer.begun:
            self._refusal = refusal or cause.reply(self.answer.headers)
        return failed(self._builder.interrupt(), cause)

    async def _keep(self, outcome: Json) -> None:
        self.response = outcome
        record = self.record
        if record is None:
            return
        if self._refusal or (self._cancelled and not self.answer.begun):  # No client will learn its id.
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
