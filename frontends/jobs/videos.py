"""The videos API. Of a job on an HTTP engine, the engine has the truth, and the store its state when last seen.

A job with no worker runs on generators, and is left to `GeneratedVideos`.
"""

import asyncio
import contextlib
import dataclasses
import secrets
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response

from frontends.api.endpoint import Endpoint
from frontends.api.errors import ApiError
from frontends.api.registry import VIDEOS
from frontends.api.request_fields import read_fields
from frontends.http import json_body
from frontends.jobs.generated_videos import GeneratedVideos
from frontends.jobs.owner import ask_owner, download, find_job, read_reply
from frontends.jobs.video_run import is_from_generator
from frontends.memory.offload import offload, offload_bytes
from frontends.proxy import inprocess
from frontends.proxy.proxy import Proxy
from frontends.proxy.request import ProxyRequest
from frontends.routes.handlers import MAX_PAGE, Paging, json_response, listing, not_found, proxy_request_of, to_endpoint
from frontends.store.database import StoreError
from frontends.store.store import Record, Store, is_valid_id

VIDEO = Endpoint("/v1/videos/{id}")
CONTENT = Endpoint("/v1/videos/{id}/content")
REMIX = Endpoint("/v1/videos/{id}/remix")

_ENDED = ("completed", "failed", "cancelled")
_LOST = {"status": "failed", "error": {"code": "job_lost", "message": "The worker no longer has this job."}}
_INTERNAL_REQUEST_SECONDS = 3  # for requests to workers that the client did not ask for
_REFRESHES_AT_ONCE = 4
_decoder = msgspec.json.Decoder(dict[str, Any])


class Videos:
    def __init__(self, proxy: Proxy, store: Store, generated: GeneratedVideos, next_id: Callable[[], int]) -> None:
        self._generated = generated
        self._next_id = next_id
        self._proxy = proxy
        self._store = store

    async def create(self, request: Request) -> Response:
        proxy_request = to_endpoint(proxy_request_of(request), VIDEOS)
        await self._store.page("video", proxy_request.tenant, None, 0, True)  # A broken store fails before work starts.
        return await self._submit(proxy_request, self._generated.relay(proxy_request))

    async def remix(self, request: Request) -> Response:
        proxy_request = proxy_request_of(request)
        source = await find_job(self._store, "video", request)
        if not source.worker:
            raise ApiError(400, "Generators cannot remix a video.", code="unsupported_route")
        if proxy_request.rules and (model := await _model_named(proxy_request)):
            proxy_request.rules.check(model, self._proxy.topology)
        return await self._submit(proxy_request, ask_owner(self._proxy, proxy_request, source, REMIX))

    async def poll(self, request: Request) -> Response:
        job = await find_job(self._store, "video", request)
        if not job.worker:
            await self._generated.resume_if_abandoned(proxy_request_of(request), job)
            return json_response(job.body)
        return json_response(*await self._poll(replace(proxy_request_of(request), method=b"GET"), job))

    async def content(self, request: Request) -> Response:
        job = await find_job(self._store, "video", request)
        if not job.worker:
            return await self._generated.content(request, job)
        return download(self._proxy, proxy_request_of(request), job, CONTENT)

    async def delete(self, request: Request) -> Response:
        job = await find_job(self._store, "video", request)
        # Delete on the worker first, so that the client can ask again if the worker fails.
        if job.worker in self._proxy.topology.workers:
            async with ask_owner(self._proxy, proxy_request_of(request), job, VIDEO) as reply:
                body = await read_reply(reply, proxy_request_of(request).claim)
            if reply.status >= 300 and reply.status != 404:
                return json_response(body, reply.status, reply.headers)
        await self._store.delete(job)
        return json_response(msgspec.json.encode({"id": job.id, "object": "video.deleted", "deleted": True}))

    async def page(self, request: Request) -> Response:
        proxy_request = proxy_request_of(request)
        paging = Paging.of(request, default_limit=MAX_PAGE)
        after = await self._store.get("video", proxy_request.tenant, paging.after) if paging.after else None
        if paging.after and not after:
            raise not_found("video", paging.after, "after")
        claim = proxy_request.claim
        read = partial(
            self._store.page, "video", proxy_request.tenant, after, paging.limit + 1, paging.ascending, claim
        )
        jobs = await read()
        unfinished, _ = await offload(lambda: (_unfinished(jobs), []), set[str], claim, *(job.body for job in jobs))
        if unfinished:
            await self._refresh(proxy_request, [job for job in jobs if job.id in unfinished])
            jobs = await read()
        return json_response(await offload_bytes(partial(_page, jobs, paging), claim, *(job.body for job in jobs)))

    async def _submit(
        self, proxy_request: ProxyRequest, relay: AbstractAsyncContextManager[inprocess.InProcessReply]
    ) -> Response:
        async with contextlib.AsyncExitStack() as open_relay:
            reply = await open_relay.enter_async_context(relay)
            if is_from_generator(reply):
                return await self._generated.create(proxy_request, reply, open_relay)
            body = await read_reply(reply, proxy_request.claim)
        if reply.status >= 300 or reply.worker is None:
            return json_response(body, reply.status, reply.headers)
        name = _read_job(body)["id"]
        job = Record("video", proxy_request.tenant, name, body, reply.worker, name)
        try:
            # Ids are the worker's own, unless one is unfit for a URL or another worker has given it too.
            if not (is_valid_id(name) and await self._store.add(job)):
                job = dataclasses.replace(job, id=f"video_{secrets.token_hex(16)}")
                job = dataclasses.replace(job, body=_as_shown(job, body))
                await self._store.add(job)
        except ApiError:
            with contextlib.suppress(ApiError, TimeoutError):  # Stop the job, because no client can fetch it.
                async with asyncio.timeout(_INTERNAL_REQUEST_SECONDS):
                    async with ask_owner(self._proxy, self._internal_request(proxy_request, b"DELETE"), job, VIDEO):
                        pass
            raise
        return json_response(job.body, reply.status, reply.headers)

    async def _poll(self, proxy_request: ProxyRequest, job: Record) -> tuple[bytes, int, bytes]:
        async with ask_owner(self._proxy, proxy_request, job, VIDEO) as reply:
            body = await read_reply(reply, proxy_request.claim)
        if reply.status == 200:
            _read_job(body)
            body = _as_shown(job, body)
            await self._remember(job, body)
        elif reply.status == 404:
            await self._remember(job, json_body.edit(job.body, _LOST))
        return body, reply.status, reply.headers

    async def _remember(self, job: Record, body: bytes) -> None:
        with contextlib.suppress(StoreError):  # Only lists would be out of date.
            if body != job.body and not await self._store.update(job, body):
                raise not_found("video", job.id)

    async def _refresh(self, proxy_request: ProxyRequest, jobs: list[Record]) -> None:
        """A worker that is down or slow leaves its jobs as they were last seen."""
        slots = {job.worker: asyncio.Semaphore(_REFRESHES_AT_ONCE) for job in jobs}

        async def refresh(job: Record) -> None:
            with contextlib.suppress(ApiError, TimeoutError):
                async with asyncio.timeout(_INTERNAL_REQUEST_SECONDS), slots[job.worker]:
                    if job.worker:
                        await self._poll(self._internal_request(proxy_request, b"GET"), job)
                    else:
                        await self._generated.resume_if_abandoned(proxy_request, job)

        await asyncio.gather(*map(refresh, jobs))

    def _internal_request(self, proxy_request: ProxyRequest, method: bytes) -> ProxyRequest:
        internal = replace(proxy_request, id=self._next_id(), is_internal=True)
        return replace(internal, method=method, query=b"", body=b"", stream=False)


async def _model_named(request: ProxyRequest) -> str | None:
    def work() -> tuple[str | None, list[bytes]]:
        return read_fields(request.headers, request.body).model, []

    return (await offload(work, str | None, request.claim, request.body))[0]


def _unfinished(jobs: list[Record]) -> set[str]:
    return {job.id for job in jobs if job.read_body().get("status") not in _ENDED}


def _page(jobs: list[Record], paging: Paging) -> bytes:
    return listing([job.read_body() for job in jobs[: paging.limit]], len(jobs) > paging.limit)


def _read_job(body: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        job = _decoder.decode(body)
        name = job.get("id")
        if isinstance(name, str) and name.strip(".") and name.isprintable():
            return job
    raise ApiError(502, "The worker's reply is not a video job.", code="worker_failed")


def _as_shown(job: Record, body: bytes) -> bytes:
    return body if job.id == job.worker_job else json_body.edit(body, {"id": job.id})
