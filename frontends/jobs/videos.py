"""Video jobs. The worker has the truth; the store has each job's owner and its state when last seen."""

import asyncio
import contextlib
import secrets
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from frontends.api.errors import ApiError
from frontends.http import json_body
from frontends.jobs.owner import ask_owner, download, find_job
from frontends.proxy import inprocess
from frontends.proxy.ports import ProxyRequest
from frontends.routes.handlers import MAX_PAGE, Paging, json_response, listing, not_found, proxy_request_of
from frontends.store.database import StoreError
from frontends.store.store import Record, Store, is_valid_id

if TYPE_CHECKING:
    from frontends.process.wiring import Services

VIDEOS = "/v1/videos"
VIDEO, CONTENT, REMIX = (f"{VIDEOS}/{{id}}{suffix}" for suffix in ("", "/content", "/remix"))

_ENDED = ("completed", "failed", "cancelled")
_LOST = {"status": "failed", "error": {"code": "job_lost", "message": "The worker no longer has this job."}}
_INTERNAL_REQUEST_SECONDS = 3  # for requests to workers that the client did not ask for
_REFRESHES_AT_ONCE = 4
_decoder = msgspec.json.Decoder(dict[str, Any])


class Videos:
    def __init__(self, services: "Services", store: Store) -> None:
        self._services = services
        self._store = store

    async def create(self, request: Request) -> Response:
        call = replace(proxy_request_of(request), path=VIDEOS.encode())
        await self._store.page("video", call.tenant, None, 0, True)  # A broken store fails before work starts.
        return await self._submit(call, inprocess.relay(self._services, call, VIDEOS))

    async def remix(self, request: Request) -> Response:
        call, source = proxy_request_of(request), await find_job(self._store, "video", request)
        return await self._submit(call, ask_owner(self._services, call, source, REMIX))

    async def poll(self, request: Request) -> Response:
        job = await find_job(self._store, "video", request)
        return json_response(*await self._poll(replace(proxy_request_of(request), method=b"GET"), job))

    async def content(self, request: Request) -> Response:
        return download(
            self._services, proxy_request_of(request), await find_job(self._store, "video", request), CONTENT
        )

    async def delete(self, request: Request) -> Response:
        job = await find_job(self._store, "video", request)
        # The worker goes first: while it cannot delete the files, the client must be able to ask again.
        if job.worker in self._services.view.workers:
            async with ask_owner(self._services, proxy_request_of(request), job, VIDEO) as reply:
                body = await reply.read()
            if reply.status >= 300 and reply.status != 404:
                return json_response(body, reply.status, reply.headers)
        await self._store.delete(job)
        return json_response(msgspec.json.encode({"id": job.id, "object": "video.deleted", "deleted": True}))

    async def page(self, request: Request) -> Response:
        call, paging = proxy_request_of(request), Paging.of(request, default_limit=MAX_PAGE)
        after = await self._store.get("video", call.tenant, paging.after) if paging.after else None
        if paging.after and not after:
            raise not_found("video", paging.after, "after")
        jobs = await self._store.page("video", call.tenant, after, paging.limit + 1, paging.ascending)
        if unfinished := [job for job in jobs if job.read_body().get("status") not in _ENDED]:
            await self._refresh(call, unfinished)
            jobs = await self._store.page("video", call.tenant, after, paging.limit + 1, paging.ascending)
        return listing([job.read_body() for job in jobs[: paging.limit]], len(jobs) > paging.limit)

    async def _submit(
        self, call: ProxyRequest, request: AbstractAsyncContextManager[inprocess.InProcessReply]
    ) -> Response:
        async with request as reply:
            body = await reply.read()
        if reply.status >= 300 or reply.worker is None:
            return json_response(body, reply.status, reply.headers)
        name = _read_job(body)["id"]
        job = Record("video", call.tenant, name, body, reply.worker, name)
        try:
            # Ids are the worker's own, unless one is unfit for a URL or another worker has given it too.
            if not (is_valid_id(name) and await self._store.add(job)):
                job = replace(job, id=f"video_{secrets.token_hex(16)}")
                job = replace(job, body=_as_shown(job, body))
                await self._store.add(job)
        except ApiError:
            with contextlib.suppress(ApiError, TimeoutError):  # Nobody could ever fetch it, so stop the work.
                async with asyncio.timeout(_INTERNAL_REQUEST_SECONDS):
                    async with ask_owner(self._services, self._internal_request(call, b"DELETE"), job, VIDEO):
                        pass
            raise
        return json_response(job.body, reply.status, reply.headers)

    async def _poll(self, call: ProxyRequest, job: Record) -> tuple[bytes, int, bytes]:
        async with ask_owner(self._services, call, job, VIDEO) as reply:
            body = await reply.read()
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

    async def _refresh(self, call: ProxyRequest, jobs: list[Record]) -> None:
        """A worker that is down or slow leaves its jobs as they were last seen."""
        turns = {job.worker: asyncio.Semaphore(_REFRESHES_AT_ONCE) for job in jobs}

        async def refresh(job: Record) -> None:
            with contextlib.suppress(ApiError, TimeoutError):
                async with asyncio.timeout(_INTERNAL_REQUEST_SECONDS), turns[job.worker]:
                    await self._poll(self._internal_request(call, b"GET"), job)

        await asyncio.gather(*map(refresh, jobs))

    def _internal_request(self, call: ProxyRequest, method: bytes) -> ProxyRequest:
        return replace(call, id=self._services.ids.next_id(), method=method, query=b"", body=b"", stream=False)


def _read_job(body: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        job = _decoder.decode(body)
        name = job.get("id")
        if isinstance(name, str) and name.strip(".") and name.isprintable():
            return job
    raise ApiError(502, "The worker's reply is not a video job.", code="worker_failed")


def _as_shown(job: Record, body: bytes) -> bytes:
    return body if job.id == job.worker_job else json_body.edit(body, {"id": job.id})
