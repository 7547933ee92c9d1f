"""Turns the client's request into what a worker takes: tokens before selection, and a body after it."""

from msgspec.structs import replace

from frontends.api.completions import with_usage
from frontends.api.errors import ApiError, unreadable_body
from frontends.api.request_fields import with_model
from frontends.proxy.ports import Tokenizer
from frontends.proxy.request import ProxyRequest
from frontends.proxy.topology import ModelView, meets
from ipc.engines import HTTP_API, TOKEN_API
from ipc.workers import Worker


async def prepare(request: ProxyRequest, model: ModelView, tokenizer: Tokenizer) -> ProxyRequest | bytes:
    """Tokenizes the request, so that any of the model's workers can take it and its key is in tokens.

    Returns the whole reply instead, if no worker is needed. Raises `ApiError`.
    """
    conversation = request.key.conversation_id
    if model.capabilities & TOKEN_API:
        try:
            prepared = await tokenizer.for_generators(request)
        except ApiError:
            # What generators refuse is left to the model's HTTP engines, if it has any.
            if not model.capabilities & HTTP_API:
                raise
        else:
            if isinstance(prepared, bytes):
                return prepared
            prepared.key.conversation_id = conversation
            return replace(prepared, requires=0)
    if model.token_block and (key := await tokenizer.token_key(request, model.token_block)):
        key.conversation_id = conversation
        return replace(request, key=key)
    return request


def for_worker(request: ProxyRequest, worker: Worker, ask_for_usage: bool) -> ProxyRequest:
    """The request as this worker gets it. Raises `ApiError`."""
    if request.tokenized and meets(worker, TOKEN_API):
        return request
    body = request.body
    try:
        if request.renames_model:
            body = with_model(request.headers, body, request.model)
        if request.lacks_usage and ask_for_usage:
            body = with_usage(body)
    except (ValueError, RecursionError) as error:
        raise unreadable_body(error, body) from None
    return request if body is request.body else replace(request, body=body)
