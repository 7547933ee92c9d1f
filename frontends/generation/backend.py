"""The backend for models on generators, and the frontend's only user of tokenizers."""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import msgspec

from frontends.api.errors import ApiError
from frontends.generation.fields import Body, Field, invalid
from frontends.generation.generation import Generation
from frontends.generation.prompts import MESSAGES, Prompt, chat_prompt, completion_prompts
from frontends.generation.request import CACHE_SALT, parse_request
from frontends.generation.text.model import ModelFilesError, TextModel
from frontends.generation.upstream import PrefillRequest, ReplyRequest
from frontends.proxy.ports import ProxyRequest, Receiver, UpstreamRequest
from ipc.child import Child
from ipc.generation.messages import PROXY_SOCKET, Transfer
from ipc.generation.proxies import Proxies, generator_name
from ipc.routing_key import RoutingKey, namespace, token_key
from ipc.settings.frontend import FrontendSettings
from ipc.settings.generator import BLOCK_TOKENS
from ipc.workers import Worker

T = TypeVar("T")

_IS_CHAT = {b"/v1/chat/completions": True, b"/v1/completions": False}
# A body up to this size is tokenized in about a millisecond, which is less than a hop to a thread can cost.
_INLINE_BYTES = 2048
# People call /tokenize to learn whether a text fits, so it goes on past the context length.
_MAX_TOKENIZE_TOKENS = 2**18
_RETURN_TOKEN_STRS = Field("return_token_strs", bool, False)
_LORA_PATH = Field("lora_path", str, "")


class GeneratorBackend:
    def __init__(self, child: Child[FrontendSettings], settings: FrontendSettings) -> None:
        self._child, self._settings = child, settings
        self._models: dict[str, TextModel] = {}
        self._threads = ThreadPoolExecutor(2, "tokenizer")
        self._proxies = Proxies(
            child.run_dir.zmq_endpoint(PROXY_SOCKET), settings.timeouts.worker_wait, settings.link.secret
        )

    def start(self) -> None:
        """Call it inside the running loop, before `Ready`. Unusable model files end the boot."""
        try:
            self._models = {model.name: TextModel(model) for model in self._settings.local_models}
        except ModelFilesError as error:
            self._child.cannot_boot(str(error))
        if any(model.generated for model in self._settings.local_models):
            self._proxies.connect()

    def close(self) -> None:
        self._proxies.close()
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def prepare(self, call: ProxyRequest) -> None:
        """Sets `call.generation` and `call.key`, or raises `ApiError`."""
        model, chat = self._model(call), _IS_CHAT.get(call.path)
        if chat is None:
            message = f"The model {model.name} serves only /v1/chat/completions and /v1/completions."
            raise ApiError(400, message, code="unsupported_route", param="model")

        def work() -> tuple[Generation, RoutingKey]:
            request = parse_request(call.body, model, chat=chat)
            key = _key(namespace(call.model, "", request.cache_salt), request.prompts, BLOCK_TOKENS)
            return Generation(call.id, model.name, request, model.pieces), key

        call.generation, call.key = await self._run(call, work)

    async def key_by_tokens(self, call: ProxyRequest, block_tokens: int) -> None:
        """For an HTTP engine that reports its cache in tokens. What is wrong with a body is for the engine to say."""
        model = self._models.get(call.model)
        if model is None or call.path not in _IS_CHAT:
            return

        def work() -> RoutingKey:
            body = Body(call.body)
            seed = namespace(call.model, body[_LORA_PATH], body[CACHE_SALT])
            return _key(seed, _prompts(body, model, model.max_context), block_tokens)

        with contextlib.suppress(ApiError):
            call.key = await self._run(call, work)

    async def tokenize(self, call: ProxyRequest) -> bytes:
        model = self._model(call)

        def work() -> bytes:
            body = Body(call.body)
            prompt, *others = _prompts(body, model, max(model.max_context, _MAX_TOKENIZE_TOKENS))
            if others:
                raise invalid("prompt", "`prompt` must be a single string.")
            reply = {"count": len(prompt.tokens), "max_model_len": model.max_context, "tokens": prompt.tokens}
            spellings = list(map(model.spelling, prompt.tokens)) if body[_RETURN_TOKEN_STRS] else None
            return msgspec.json.encode({**reply, "token_strs": spellings})

        return await self._run(call, work)

    def send(self, call: ProxyRequest, worker: Worker, receiver: Receiver) -> UpstreamRequest:
        """After a failure or a cancel, sending the same call again continues its reply."""
        return ReplyRequest(self._proxies, call, worker.spec, receiver)

    def send_prefill(
        self, call: ProxyRequest, prefill: Worker, decode: Worker, transfer_id: int, receiver: Receiver
    ) -> UpstreamRequest:
        """Start it in the same loop turn as `send_decode`, so that both cover the same tokens."""
        peer = decode.spec
        transfer = Transfer(leg="prefill", id=transfer_id, peer=generator_name(peer), peer_endpoint=peer.kv_endpoint)
        return PrefillRequest(self._proxies, call, prefill.spec, receiver, transfer)

    def send_decode(
        self, call: ProxyRequest, decode: Worker, prefill: Worker, transfer_id: int, receiver: Receiver
    ) -> UpstreamRequest:
        peer = prefill.spec
        endpoint = "" if peer.url == decode.spec.url else peer.kv_endpoint  # On one node, KV stays off the network.
        transfer = Transfer(leg="decode", id=transfer_id, peer=generator_name(peer), peer_endpoint=endpoint)
        return ReplyRequest(self._proxies, call, decode.spec, receiver, transfer)

    def _model(self, call: ProxyRequest) -> TextModel:
        if model := self._models.get(call.model):
            return model
        raise ApiError(404, f"This node has no tokenizer for {call.model!r}.", code="model_not_found", param="model")

    async def _run(self, call: ProxyRequest, work: Callable[[], T]) -> T:
        if len(call.body) <= _INLINE_BYTES:
            return work()
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)


def _prompts(body: Body, model: TextModel, limit: int) -> list[Prompt]:
    if MESSAGES in body:
        return [chat_prompt(body, model, limit, with_tools=True)]
    return completion_prompts(body, model, limit)


def _key(seed: int, prompts: list[Prompt], block_tokens: int) -> RoutingKey:
    """A batch goes where its first prompt is cached, and weighs as much as all of them."""
    key = token_key(seed, prompts[0].tokens, block_tokens)
    key.num_tokens = sum(len(prompt.tokens) for prompt in prompts)
    return key
