"""One response being made: stored as running, generated, then stored for good before anyone is told."""

import asyncio
import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable

import msgspec

from frontends.api.chunks import Json
from frontends.api.errors import CONTEXT_OVERFLOW, ApiError, internal_error
from frontends.api.translation import read_completion
from frontends.http.messages import Producer, Sink, WholeReply
from frontends.memory.budget import Claim
from frontends.memory.offload import needs_fork
from frontends.memory.subprocess import run_forked
from frontends.proxy.exchange import Exchange
from frontends.responses.answer import Answer
from frontends.responses.builder import LARGE_OUTPUT_BYTES, Ending, ResponseBuilder, failed
from frontends.responses.chat_sink import ChatSink
from frontends.routes.handlers import not_found
from frontends.store.database import StoreError
from frontends.store.store import WRITE_COPIES, Record, Store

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
        claim: Claim,
    ) -> None:
        """`record` is None for a response that is not to be stored. The run releases `claim` at its end.

        `count_failure` is for a failure that the exchange has not counted, such as the store's.
        """
        self.record = record
        self.answer = Answer(builder, take_client(self), builder.streaming)
        self._store = store
        self._builder = builder
        self._open_exchange: Callable[[Sink], Exchange] | None = open_exchange
        self._claim = claim
        self._count_failure = count_failure
        self._is_failure_counted = False
        self._chat = ChatSink(builder, self.answer, claim)
        self._exchange: Exchange | None = None
        self._background: bool = builder.response["background"]
        self._refusal: WholeReply | None = None  # what the client gets instead of a response
        self._cancelled = False

    # What the client's connection may do.

    def cancel(self) -> None:
        self.answer.detach()
        if self._background and self.answer.begun:
            self.resume()
        else:
            self.stop()

    def pause(self) -> None:
        self.answer.writable.clear()
        if self._exchange:
            self._exchange.pause()

    def resume(self) -> None:
        self.answer.writable.set()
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
            ending = await self._respond()
            if self._refusal and not self.answer.begun:
                self.answer.reply(self._refusal)
            else:
                await self.answer.finish(ending)
        finally:
            self._claim.release()

    async def _respond(self) -> Ending:
        try:
            await self._begin()
            await self._generate()
            return await self._keep(await self._outcome())
        except ApiError as error:
            return await self._failed(error, error.reply())
        except Exception:
            log.exception("response %s failed", self._builder.response["id"])
            return await self._failed(internal_error(), None)

    async def _begin(self) -> None:
        response = self._builder.response
        if self.record is not None:
            added = await self._store.add(self.record, running=True)
            self._claim.shrink(len(self.record.input))
            self.record = added and dataclasses.replace(added, input=b"")
            if self.record is None:
                raise not_found("previous response", response["previous_response_id"], "previous_response_id")
        if not self._background or self._chat.ended.is_set():
            return
        if self.answer.stream:
            self.answer.open_stream()
        else:
            self.answer.send_whole(msgspec.json.encode(response | {"status": "queued"}))

    async def _generate(self) -> None:
        if self._chat.ended.is_set():
            return
        assert self._open_exchange
        self._exchange = exchange = self._open_exchange(self._chat)
        self._open_exchange = None  # It holds the chat's body, which the exchange may give up early.
        try:
            if not self.answer.writable.is_set():
                exchange.pause()
            exchange.begin()
            await self._chat.ended.wait()
        finally:
            self._exchange = None
            if self._chat.error:
                exchange.fail(self._chat.error.reply())
            exchange.cancel()
            self._is_failure_counted = exchange.has_failed

    async def _outcome(self) -> Ending:
        if self._cancelled:
            return await self._cut_short(lambda response: response | {"status": "cancelled"})
        if error := self._chat.error:
            return await self._failed(error, self._chat.refusal)
        try:
            return await self._encoded(self._complete, self._chat.whole or b"")
        except ApiError as error:
            return await self._failed(error, None)
        finally:
            self._claim.shrink(len(self._chat.whole or b""))
            self._chat.whole = None

    def _complete(self) -> Json:
        if self._chat.whole is not None:
            self._builder.feed(read_completion(self._chat.whole))
        return self._builder.complete(time.time())

    async def _failed(self, cause: ApiError, refusal: WholeReply | None) -> Ending:
        if not self._is_failure_counted:
            self._is_failure_counted = True
            self._count_failure(cause.reply())
        if cause.code == CONTEXT_OVERFLOW:
            # OpenAI reports an overflow inside the stream, and Codex compacts its history only for that form.
            self.answer.open_stream()
            refusal = None
        if not self.answer.begun:
            self._refusal = refusal or cause.reply(self.answer.headers)
        return await self._cut_short(lambda response: failed(response, cause))

    async def _cut_short(self, with_status: Callable[[Json], Json]) -> Ending:
        """The response has its output so far, if there is the memory for that."""
        try:
            return await self._encoded(lambda: with_status(self._builder.interrupt()))
        except ApiError:
            return Ending.of(with_status(self._builder.response))

    async def _encoded(self, last_step: Callable[[], Json], unread: bytes = b"") -> Ending:
        """Has the builder take its last step, which may read a reply. Raises `ApiError`."""
        builder = self._builder
        if builder.output_bytes <= LARGE_OUTPUT_BYTES and not needs_fork(unread):
            return Ending.of(last_step())

        def work() -> list[bytes]:
            builder.take_pieces()  # The frontend has these itself.
            status, error, body = Ending.of(last_step())
            return [msgspec.json.encode((status, error, builder.sequence)), body, *builder.take_pieces()]

        self.answer.is_ending = True
        summary, body, *events = await run_forked(work, self._claim, builder.output_bytes + len(unread))
        status, error, sequence = msgspec.json.decode(summary)
        builder.add_pieces(events, sequence)
        return Ending(status, error, body)

    async def _keep(self, outcome: Ending) -> Ending:
        """Returns the response as the store has it."""
        record = self.record
        if record is None:
            return outcome
        if self._refusal or (self._cancelled and not self.answer.begun):  # No client will learn its id.
            with contextlib.suppress(StoreError):
                await self._store.delete(record)
            return outcome
        self._claim.resize(self._claim.size + WRITE_COPIES * len(outcome.body))
        is_kept = await self._finish(record, outcome.body)
        self._claim.shrink(WRITE_COPIES * len(outcome.body))
        if is_kept:
            return outcome
        # Whatever has ended it has stored no output, so the record is small.
        if stored := await self._store.get("response", record.tenant, record.id):
            return Ending.of(stored.read_body())
        return await self._cut_short(lambda response: response | {"status": "cancelled"})

    async def _finish(self, record: Record, body: bytes) -> bool:
        give_up_at = time.monotonic() + _STORE_RETRY_SECONDS * self._background
        while True:
            try:
                return await self._store.finish(record, body)
            except StoreError:
                if time.monotonic() >= give_up_at:
                    raise
            await asyncio.sleep(1)
