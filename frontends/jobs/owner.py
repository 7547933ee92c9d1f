"""Requests to the worker that owns a job."""

from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import TYPE_CHECKING
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from frontends.api.errors import ApiError
from frontends.proxy import inprocess
from frontends.proxy.ports import ProxyRequest
from frontends.routes.handlers import CallbackResponse, not_found, proxy_request_of, send_stream
from frontends.store.store import Kind, Record, Store

if TYPE_CHECKING:
    from frontends.process.wiring import Services


async def find_job(store: Store, kind: Kind, request: Request) -> Record:
    name = request.path_params["id"]
    if job := await store.get(kind, proxy_request_of(request).tenant, name):
        return job
    raise not_found(kind, name)


def ask_owner(
    services: "Services", call: ProxyRequest, job: Record, route: str
) -> AbstractAsyncContextManager[inprocess.InProcessReply]:
    """The path is `route` with the worker's own id for the job: nothing of the client's path travels."""
    worker = services.view.workers.get(job.worker)
    if worker is None:
        raise ApiError(410, f"The worker that held this {job.kind} has left the fleet.", code="worker_gone")
    if not worker.models:
        raise ApiError(503, f"The worker that holds this {job.kind} is not ready.", code="no_worker", retry_after=1)
    path = route.format(id=quote(job.worker_job, safe="")).encode()
    return inprocess.relay(services, replace(call, path=path, pinned=job.worker, model=worker.models[0]), route)


def download(services: "Services", call: ProxyRequest, job: Record, route: str) -> Response:
    async def write(send: Send) -> None:
        async with ask_owner(services, replace(call, method=b"GET"), job, route) as reply:
            await send_stream(send, reply.status, reply.headers, reply, reply.length)

    return CallbackResponse(write)
