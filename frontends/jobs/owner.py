"""Requests to the worker that owns a job."""

from contextlib import AbstractAsyncContextManager
from urllib.parse import quote

from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from frontends.api.endpoint import Endpoint
from frontends.api.errors import ApiError
from frontends.memory.budget import Claim
from frontends.proxy import inprocess
from frontends.proxy.proxy import Proxy
from frontends.proxy.request import ProxyRequest
from frontends.routes.handlers import CallbackResponse, not_found, proxy_request_of, send_stream, to_endpoint
from frontends.store.store import Kind, Record, Store

# A job's state is parsed on the event loop, and a page lists a hundred of them.
_MAX_JOB_BYTES = 2**20


async def find_job(store: Store, kind: Kind, request: Request) -> Record:
    name = request.path_params["id"]
    proxy_request = proxy_request_of(request)
    if job := await store.get(kind, proxy_request.tenant, name, claim=proxy_request.claim):
        return job
    raise not_found(kind, name)


def ask_owner(
    proxy: Proxy, proxy_request: ProxyRequest, job: Record, endpoint: Endpoint
) -> AbstractAsyncContextManager[inprocess.InProcessReply]:
    """The path is the endpoint's with the worker's own id for the job: nothing of the client's path travels."""
    worker = proxy.topology.workers.get(job.worker)
    if worker is None:
        raise ApiError(410, f"The worker that held this {job.kind} has left the fleet.", code="worker_gone")
    if not worker.models:
        raise ApiError(503, f"The worker that holds this {job.kind} is not ready.", code="no_worker", retry_after=1)
    path = endpoint.route.format(id=quote(job.worker_job, safe="")).encode()
    named = job.read_body().get("model")
    model = named if named in worker.models else worker.models[0]
    pinned = replace(to_endpoint(proxy_request, endpoint), path=path, pinned=job.worker, model=model)
    return inprocess.relay(proxy, pinned)


async def read_reply(reply: inprocess.InProcessReply, claim: Claim) -> bytes:
    """A worker's whole reply about a job, which `claim` then covers. Raises `ApiError`."""
    body = bytearray()
    async for chunk in reply:
        if len(body) + len(chunk) > _MAX_JOB_BYTES:
            raise ApiError(502, f"The worker's reply about a job is over {_MAX_JOB_BYTES} bytes.", code="worker_failed")
        claim.grow(len(chunk))
        body += chunk
    return bytes(body)


def download(proxy: Proxy, proxy_request: ProxyRequest, job: Record, endpoint: Endpoint) -> Response:
    async def write(send: Send) -> None:
        async with ask_owner(proxy, replace(proxy_request, method=b"GET"), job, endpoint) as reply:
            await send_stream(send, reply.status, reply.headers, reply, reply.length)

    return CallbackResponse(write)
