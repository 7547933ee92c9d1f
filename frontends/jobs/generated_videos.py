"""Video jobs on generators. The store has the truth: each job's request, its state and its file."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import partial

import msgspec
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response

from frontends.api.errors import ApiError
from frontends.api.registry import VIDEOS
from frontends.api.video_events import Accepted
from frontends.http.headers import value_in, without_prefixed
from frontends.jobs.video_run import Attached, Video, VideoRun, read_events
from frontends.memory.budget import REQUEST_BYTES, Claim
from frontends.proxy import inprocess
from frontends.proxy.proxy import Proxy
from frontends.proxy.request import ProxyRequest
from frontends.routes.handlers import CallbackResponse, json_response, proxy_request_of, send_stream, to_endpoint
from frontends.store.leases import LeasedRuns
from frontends.store.store import FILE_PART_BYTES, WRITE_COPIES, Record, Store

_MP4_HEADERS = b"content-type: video/mp4\r\n"


class GeneratedVideos:
    def __init__(self, proxy: Proxy, store: Store, runs: LeasedRuns[VideoRun], next_id: Callable[[], int]) -> None:
        self._proxy = proxy
        self._store = store
        self._runs = runs
        self._next_id = next_id

    @asynccontextmanager
    async def relay(self, request: ProxyRequest) -> AsyncIterator[inprocess.InProcessReply]:
        """Sends a request that may outlive its client. What the sending takes has a claim of its own."""
        claim = Claim(request.claim.budget)
        try:
            async with inprocess.relay(self._proxy, replace(request, claim=claim)) as reply:
                yield reply
        finally:
            claim.release()

    async def create(
        self, request: ProxyRequest, reply: inprocess.InProcessReply, open_relay: AsyncExitStack
    ) -> Response:
        """Makes a job of a request that a generator has taken. The job takes `open_relay` over."""
        events = read_events(reply)
        accepted = await anext(events)
        assert isinstance(accepted, Accepted)
        video = Video(
            id=f"video_{secrets.token_hex(16)}", created_at=int(time.time()), **msgspec.structs.asdict(accepted)
        )
        body = msgspec.json.encode(video)
        request.claim.require((1 + WRITE_COPIES) * len(request.body))
        # Joining large bytes releases the GIL.
        stored_request = await asyncio.to_thread(b"\n".join, (value_in(request.headers, b"content-type"), request.body))
        job = await self._store.add(Record("video", request.tenant, video.id, body, input=stored_request), running=True)
        assert job
        self._start(request, job, Attached(events, open_relay.pop_all()), request.claim.transfer())
        return json_response(body, 200, _with_content_type(reply.headers, b"application/json"))

    async def resume_if_abandoned(self, asking: ProxyRequest, job: Record) -> None:
        """Starts a job again whose frontend has gone. It then runs with the key of the request that asks for it."""
        if not job.abandoned:
            return
        claim = Claim(asking.claim.budget)
        try:
            stored = await self._store.get("video", job.tenant, job.id, with_input=True, claim=claim)
            if stored is None:
                return
            claim.require(REQUEST_BYTES + (1 + WRITE_COPIES) * len(stored.input))
            if not await self._store.take_over(job):
                return
            content_type, _, body = stored.input.partition(b"\n")
            headers = _with_content_type(asking.headers, content_type)
            request = replace(to_endpoint(asking, VIDEOS), method=b"POST", query=b"", headers=headers, body=body)
            self._start(request, stored, None, claim.transfer())
        finally:
            claim.release()

    async def content(self, request: Request, job: Record) -> Response:
        if request.query_params.get("variant", "video") != "video":
            raise ApiError(400, "Generators make only the variant `video`.", code="unsupported_value", param="variant")
        file = await self._store.open_file(job)
        if file is None:
            await self.resume_if_abandoned(proxy_request_of(request), job)
            status = job.read_body()["status"]
            raise ApiError(400, f"The video is not ready: its status is {status}.", code="video_not_ready")
        size, parts = file
        proxy_request_of(request).claim.require(min(size, 2 * FILE_PART_BYTES))  # a part, and the database's copy
        return CallbackResponse(partial(send_stream, status=200, headers=_MP4_HEADERS, chunks=parts, length=size))

    def _start(self, request: ProxyRequest, job: Record, attached: Attached | None, claim: Claim) -> None:
        def send_again() -> AbstractAsyncContextManager[inprocess.InProcessReply]:
            return self.relay(replace(request, id=self._next_id()))

        self._runs.start(VideoRun(self._store, job, attached, send_again, claim))


def _with_content_type(headers: bytes, content_type: bytes) -> bytes:
    return without_prefixed(headers, (b"content-type:",)) + b"content-type: %b\r\n" % content_type
