"""Turns the client's request into what a worker takes: tokens before selection, and a body after it."""

import dataclasses
from collections import Counter

import msgspec
from msgspec.structs import replace

from frontends.api.completions import CHAT, with_usage
from frontends.api.endpoint import PromptEndpoint
from frontends.api.errors import ApiError, unreadable_body
from frontends.api.translation import Translation
from frontends.memory.subprocess import HEAVY_BYTES
from frontends.proxy.model_names import body_naming_model
from frontends.proxy.ports import Tokenizer
from frontends.proxy.replay import with_seed
from frontends.proxy.request import ProxyRequest
from frontends.proxy.topology import ModelView, TopologyView, meets
from ipc.engines import HTTP_API, TOKEN_API, ChatStyle, profile_of, reasoning_prefill_of
from ipc.settings.frontend import RelaySettings
from ipc.workers import DECODE, Worker


async def prepare(
    request: ProxyRequest, model: ModelView, tokenizer: Tokenizer, topology: TopologyView
) -> ProxyRequest | bytes:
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
    if model.token_block:
        styles = _chat_styles(request, model, topology)
        if key := await tokenizer.token_key(request, model.token_block, styles):
            key.conversation_id = conversation
            return replace(request, key=key)
    return request


def _chat_styles(request: ProxyRequest, model: ModelView, topology: TopologyView) -> list[ChatStyle]:
    styles: Counter[ChatStyle] = Counter()
    for worker in model.serving:
        style = profile_of(worker).chat_style
        is_translated = request.endpoint.translation and needs_chat(request, worker, topology)
        styles[dataclasses.replace(style, messages=None) if is_translated else style] += 1
    return [style for style, _ in styles.most_common()] or [ChatStyle()]


def needs_chat(request: ProxyRequest, worker: Worker, topology: TopologyView) -> bool:
    """Whether the worker can serve the request only as a chat. An engine is taken to have an API until it says no."""
    endpoint = request.endpoint
    if not meets(worker, HTTP_API) or (worker.spec.id, endpoint.route) in topology.missing_routes:
        return True
    needs_prefill = worker.spec.role == DECODE and isinstance(endpoint, PromptEndpoint)
    return needs_prefill and worker.spec.kv_connector not in profile_of(worker).messages_connectors


def to_chat_route(request: ProxyRequest) -> ProxyRequest:
    """The request, addressed to chat completions. `for_worker` translates its body."""
    return replace(request, endpoint=CHAT, path=CHAT.path, query=b"", lacks_usage=request.stream)


def for_worker(
    request: ProxyRequest, worker: Worker, relay: RelaySettings, translation: Translation | None = None
) -> ProxyRequest:
    """The request as this worker gets it. `translation` is for a body of another API. Raises `ApiError`."""
    if request.tokenized and meets(worker, TOKEN_API):
        return request
    if translation:
        request = replace(request, body=msgspec.json.encode(translation.to_chat(request.body)))
    body = request.body
    try:
        if request.renames_model:
            body = body_naming_model(request, worker)
        if request.lacks_usage and relay.ask_for_usage:
            body = with_usage(body)
        if request.stream and relay.resume and _needs_seed(request, worker):
            body = with_seed(body, request.id)
    except (ValueError, RecursionError) as error:
        raise unreadable_body(error, body) from None
    return request if body is request.body else replace(request, body=body)


def _needs_seed(request: ProxyRequest, worker: Worker) -> bool:
    """Whether the stream may have to be resumed by a replay, which samples the same answer only with the same seed."""
    if not (profile_of(worker).takes_seed and request.endpoint.usage_on_request):
        return False
    if request.needs_replay:
        return True
    if request.endpoint is not CHAT:
        return False
    if len(request.body) > HEAVY_BYTES // 2:  # With its edits it may be too large for its reasoning to be continued.
        return True
    if request.may_pause:  # Reasoning is continued only by some workers, and only after a prompt without media.
        return reasoning_prefill_of(worker) is None or b'"image_url"' in request.body
    return profile_of(worker).reasoning_prefill is None
