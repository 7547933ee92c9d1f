"""Makes the request that one attempt sends, within the memory budget and without holding the event loop up."""

from functools import partial

from frontends.api.errors import ApiError
from frontends.api.translation import Translation
from frontends.memory.budget import Claim
from frontends.proxy.editing import edit_request
from frontends.proxy.failover import refused_resumption
from frontends.proxy.ports import ProxyDeps
from frontends.proxy.preparation import for_worker
from frontends.proxy.request import ProxyRequest
from frontends.proxy.resume import Resumer
from frontends.proxy.topology import meets
from ipc.engines import TOKEN_API
from ipc.workers import DECODE, Worker


def outgoing_request(
    request: ProxyRequest, deps: ProxyDeps, worker: Worker, translation: Translation | None
) -> ProxyRequest:
    """With all of its edits, but for those of a prefill and a decode leg. Raises `ApiError`."""
    request = for_worker(request, worker, deps.relay, translation)
    if worker.spec.role == DECODE or _goes_as_tokens(request, worker):
        return request
    return deps.transport.fit(request, worker)


async def edit_outgoing(
    request: ProxyRequest,
    deps: ProxyDeps,
    worker: Worker,
    translation: Translation | None,
    resumer: Resumer | None,
    copies: Claim,
) -> ProxyRequest | bytes:
    """For a heavy request, or the rest of a stream. It returns what `Resumer.remainder` does. Raises `ApiError`."""
    if _goes_as_tokens(request, worker):
        return request
    if resumer is None:
        edit = partial(outgoing_request, deps=deps, worker=worker, translation=translation)
        return await edit_request(request, edit, copies)
    try:
        edit = partial(for_worker, worker=worker, relay=deps.relay, translation=translation)
        request = await edit_request(request, edit, copies)
    except ApiError as error:
        raise refused_resumption(error.message) from None
    return await resumer.remainder(request, worker, copies)


def _goes_as_tokens(request: ProxyRequest, worker: Worker) -> bool:
    return request.tokenized is not None and meets(worker, TOKEN_API)
