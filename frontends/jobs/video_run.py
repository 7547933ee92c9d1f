"""One video being made on generators. It copies the job's progress to the store, and then the file.

The proxy moves the request to another generator after a failure. If the proxy gives up, as when a large model takes
long to load again, the run sends the request anew.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct

from frontends.api import video_events
from frontends.api.engine_errors import error_details, error_in
from frontends.api.errors import ApiError, internal_error
from frontends.api.video_events import Accepted, Completed, Content, Progress, VideoEvent
from frontends.http.sse import DONE, data_of, split_events
from frontends.memory.budget import Claim
from frontends.proxy.inprocess import InProcessReply
from frontends.store.database import StoreError
from frontends.store.store import Record, Store

# A job that has lost this many generators while it ran is probably what ends them.
MAX_STARTS = 3
# The same while it waited, which is more often another job's doing.
MAX_SUBMISSIONS = 10
GENERATOR_WAIT_SECONDS = 1800.0
_FIRST_PAUSE_SECONDS = 0.5
_LAST_PAUSE_SECONDS = 15.0
_SAVE_SECONDS = 0.25
_STORE_RETRY_SECONDS = 30.0

_decode_event = msgspec.json.Decoder(VideoEvent).decode
log = logging.getLogger(__name__)


class Video(Struct, kw_only=True):
    """A job, as clients see it."""

    id: str
    object: str = "video"
    model: str
    status: Literal["queued", "in_progress", "completed", "failed"] = "queued"
    progress: int = 0
    created_at: int
    completed_at: int | None = None
    prompt: str
    seed: int
    size: str
    seconds: str
    error: dict[str, str] | None = None


class Attached(NamedTuple):
    """A request that a generator already has."""

    events: AsyncIterator[VideoEvent]
    open_relay: AsyncExitStack


def is_from_generator(reply: InProcessReply) -> bool:
    return reply.header(b"content-type") == video_events.CONTENT_TYPE


async def read_events(reply: InProcessReply) -> AsyncIterator[VideoEvent]:
    """Raises `ApiError` for an error reply, and for an error event."""
    if not is_from_generator(reply):
        status = reply.status if reply.status >= 400 else 409  # An HTTP engine has taken the request.
        raise ApiError(status, error_details(reply.status, await reply.read())["message"])
    async for chunk in reply:
        for data in filter(None, map(data_of, split_events(chunk))):
            if error := error_in(data):
                raise ApiError(error.status, error.details["message"])
            if data != DONE:
                yield _decode_event(data)


class VideoRun:
    """A `LeasedRun`."""

    def __init__(
        self,
        store: Store,
        record: Record,
        attached: Attached | None,
        send_again: Callable[[], AbstractAsyncContextManager[InProcessReply]],
        claim: Claim,
    ) -> None:
        """`claim` covers the request. It grows with the file, and the run releases it at its end."""
        self.record = record
        self._store = store
        self._attached = attached
        self._send_again = send_again
        self._claim = claim
        self._video = msgspec.convert(record.read_body(), Video)
        self._file = bytearray()
        self._starts = 0
        self._submissions = 1 if attached else 0
        self._heard_at = time.monotonic()  # from a generator
        self._saved = record.body
        self._saved_at = 0.0
        self._stopped = asyncio.Event()
        self._is_wanted = True

    def stop(self, cause: ApiError | None = None) -> None:
        """With a cause, the job is left for another frontend."""
        self._is_wanted = cause is not None
        self._stopped.set()

    async def execute(self) -> None:
        try:
            await self._work_until_stopped()
        finally:
            self._claim.release()
            if self._attached:  # It was stopped before its first step.
                await self._attached.open_relay.aclose()

    async def _work_until_stopped(self) -> None:
        work = asyncio.create_task(self._work())
        work.add_done_callback(lambda _: self._stopped.set())
        await self._stopped.wait()
        if work.cancel():
            await asyncio.wait([work])
            if self._is_wanted:
                with contextlib.suppress(StoreError):  # The lease runs out by itself.
                    await self._store.abandon(self.record)

    async def _work(self) -> None:
        try:
            await self._generate()
            await self._finish(self._file)
            return
        except ApiError as error:
            cause = error.with_traceback(None)  # A traceback would keep the file in a cycle.
        except Exception:
            log.exception("video %s failed", self.record.id)
            cause = internal_error()
        self._video.status = "failed"
        self._video.completed_at = None
        self._video.error = {"code": cause.code or "generation_failed", "message": cause.message}
        with contextlib.suppress(StoreError):  # The lease runs out, and the job is started again.
            await self._finish(b"")

    async def _generate(self) -> None:
        """Returns once the video is whole."""
        pause = _FIRST_PAUSE_SECONDS
        while True:
            try:
                return await self._follow_request()
            except ApiError as error:
                is_passing = error.status == 429 or error.status >= 500
                is_late = time.monotonic() - self._heard_at > GENERATOR_WAIT_SECONDS
                if not is_passing or is_late or self._has_failed_too_often():
                    raise
            self._video.status = "queued"
            self._video.progress = 0
            self._drop_file()
            await self._save()
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LAST_PAUSE_SECONDS)

    async def _follow_request(self) -> None:
        attached = self._attached
        self._attached = None
        async with attached.open_relay if attached else AsyncExitStack() as open_relay:
            events = (
                attached.events if attached else read_events(await open_relay.enter_async_context(self._send_again()))
            )
            async for event in events:
                self._heard_at = time.monotonic()
                self._apply(event)
                if isinstance(event, Progress):
                    await self._save()
        if self._video.status != "completed":
            raise ApiError(502, "The generator's reply ended early.")

    def _has_failed_too_often(self) -> bool:
        """Ask it after a failure."""
        return self._starts >= MAX_STARTS or self._submissions >= MAX_SUBMISSIONS

    def _apply(self, event: VideoEvent) -> None:
        video = self._video
        if isinstance(event, Accepted):
            if self._has_failed_too_often():
                raise ApiError(502, f"The job lost its generator {self._submissions} times, and is given up.")
            self._submissions += 1
            video.status = "queued"
            self._drop_file()
            video.model = event.model
            video.seed = event.seed
        elif isinstance(event, Progress):
            if event.started and video.status == "queued":
                self._starts += 1
                video.status = "in_progress"
            video.progress = event.percent
        elif isinstance(event, Content):
            self._claim.grow(len(event.data))
            self._file += event.data
        elif isinstance(event, Completed):
            video.status = "completed"
            video.progress = 100
            video.completed_at = int(time.time())
            video.size = event.size
            video.seconds = event.seconds
        else:
            raise ApiError(400, event.reason, code="invalid_value")

    def _drop_file(self) -> None:
        self._claim.shrink(len(self._file))
        self._file.clear()

    async def _save(self) -> None:
        """A change that comes too soon is saved with the generator's next report, within a second."""
        body = msgspec.json.encode(self._video)
        now = time.monotonic()
        if body != self._saved and now - self._saved_at >= _SAVE_SECONDS:
            self._saved_at = now
            with contextlib.suppress(StoreError):  # The job goes on; its last write reports a lasting fault.
                await self._store.update_running(self.record, body)
                self._saved = body

    async def _finish(self, file: bytes | bytearray) -> None:
        give_up_at = time.monotonic() + _STORE_RETRY_SECONDS
        while True:
            try:
                await self._store.finish(self.record, msgspec.json.encode(self._video), file)
                return
            except StoreError:
                if time.monotonic() >= give_up_at:
                    raise
            await asyncio.sleep(1)
