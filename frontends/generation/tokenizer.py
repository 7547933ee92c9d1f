"""The proxy's `Tokenizer`, and the frontend's only user of models' tokenizers."""

import asyncio
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from frontends.api.completions import COMPLETIONS
from frontends.api.endpoint import PromptEndpoint
from frontends.api.errors import ApiError
from frontends.api.media import with_stand_ins
from frontends.api.messages.endpoint import COUNT_TOKENS
from frontends.api.messages.reply import token_count_reply
from frontends.api.registry import TOKENIZE
from frontends.api.request_fields import namespace_of, read_fields
from frontends.generation.attempts import GeneratorRequest
from frontends.generation.engine_chat import engine_chat, is_predictable
from frontends.generation.fields import Body, Field, invalid
from frontends.generation.generation import Generation
from frontends.generation.model_cache import ModelCache
from frontends.generation.prompts import (
    MESSAGES,
    Prompt,
    chat_prompt,
    completion_prompts,
    engine_prompt,
    max_prompt_bytes,
)
from frontends.generation.refusals import refusal, task_for
from frontends.generation.request import parse_request
from frontends.generation.tasks.encoder_model import EncoderModel
from frontends.generation.tasks.encoding import encoding_request
from frontends.generation.tasks.rendering import PipelineModel, rendering_request
from frontends.generation.text.model import TextModel
from frontends.generation.tools import read_tools
from frontends.proxy.request import ProxyRequest
from ipc.engines import ChatStyle
from ipc.generation.messages import GENERATE
from ipc.generation.proxies import Proxies
from ipc.generation.tasks import EMBED, IMAGE, RERANK, VIDEO, task_of
from ipc.routing_key import RoutingKey, namespace, token_key
from ipc.settings.generation import LocalModel
from ipc.settings.generator import BLOCK_TOKENS

T = TypeVar("T")

# A body up to this size is tokenized on the event loop, because a hop to a thread can cost more.
_INLINE_BYTES = 2048
# People call /tokenize to learn whether a text fits, so the count goes on past the context length.
_MAX_TOKENIZE_TOKENS = 2**18
_RETURN_TOKEN_STRS = Field("return_token_strs", bool, False)


def load_model(model: LocalModel) -> TextModel | EncoderModel | PipelineModel:
    """Raises `ModelFilesError`. The planner calls this too, so that broken files are reported before any request."""
    task = task_of(Path(model.directory)) if model.generated else GENERATE
    if task in (EMBED, RERANK):
        return EncoderModel(model, task)
    if task in (IMAGE, VIDEO):
        return PipelineModel(model.name, task)
    return TextModel(model)


class LocalTokenizer:
    def __init__(self, models: Iterable[LocalModel], proxies: Proxies) -> None:
        self._proxies = proxies
        self._threads = ThreadPoolExecutor(2, "tokenizer")
        self.models = ModelCache(models, load_model, self._threads)

    def close(self) -> None:
        self._proxies.close()
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def for_generators(self, request: ProxyRequest) -> ProxyRequest | bytes:
        model = await self.models.get(request.model)
        if model is None:
            raise refusal(request)
        if isinstance(model, TextModel):
            return await self._for_text_model(request, model)
        if task_for(request.endpoint) != model.task:
            raise refusal(request, model.task)
        prepare = encoding_request if isinstance(model, EncoderModel) else rendering_request
        return await self._run(prepare, request, model, self._proxies)

    async def token_key(self, request: ProxyRequest, block_tokens: int, styles: list[ChatStyle]) -> RoutingKey | None:
        if not (isinstance(request.endpoint, PromptEndpoint) and task_for(request.endpoint) == GENERATE):
            return None
        try:
            model = await self.models.get(request.model)
            if not isinstance(model, TextModel):
                return None
            return await self._run(_engine_key, request, model, block_tokens, styles)
        except (ApiError, ValueError, RecursionError):
            return None  # What is wrong with the body is for the engine to say.

    async def _for_text_model(self, request: ProxyRequest, model: TextModel) -> ProxyRequest | bytes:
        if request.endpoint is TOKENIZE:
            return await self._run(_tokenize_reply, request, model)
        if request.endpoint is COUNT_TOKENS:
            return await self._run(_count_tokens_reply, request, model)
        if task_for(request.endpoint) != GENERATE:
            raise refusal(request, GENERATE)
        return await self._run(self._tokenized, request, model)

    def _tokenized(self, request: ProxyRequest, model: TextModel) -> ProxyRequest:
        parsed = parse_request(_openai_body(request), model, chat=request.endpoint is not COMPLETIONS)
        key = _key(namespace(request.model, "", parsed.cache_salt), parsed.prompts, BLOCK_TOKENS)
        generation = Generation(request.id, model.name, parsed, model.pieces)
        return replace(request, key=key, tokenized=GeneratorRequest(self._proxies, generation))

    async def _run(self, work: Callable[..., T], request: ProxyRequest, *arguments: object) -> T:
        if len(request.body) <= _INLINE_BYTES:
            return work(request, *arguments)
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, request, *arguments)


def _engine_key(
    request: ProxyRequest, model: TextModel, block_tokens: int, styles: list[ChatStyle]
) -> RoutingKey | None:
    body = with_stand_ins(request.body)
    if len(body) > max_prompt_bytes(model.max_context):
        return None
    seed = namespace_of(read_fields(request.headers, body), request.model)
    is_exact = is_predictable(body)
    if request.endpoint is not COMPLETIONS and model.template:
        is_messages = request.endpoint.translation is not None
        chats = [
            msgspec.json.encode(engine_chat(body, style, model.template, is_messages=is_messages)) for style in styles
        ]
        body = chats[0]
        is_exact &= len(set(chats)) == 1
    fields = Body(body)
    limit = model.max_context
    prompts = [engine_prompt(fields, model, limit)] if MESSAGES in fields else completion_prompts(fields, model, limit)
    key = _key(seed, prompts, block_tokens)
    key.approximate = not is_exact
    return key


def _openai_body(request: ProxyRequest) -> bytes:
    translation = request.endpoint.translation
    return msgspec.json.encode(translation.to_chat(request.body)) if translation else request.body


def _count_tokens_reply(request: ProxyRequest, model: TextModel) -> bytes:
    (prompt,) = _prompts(Body(_openai_body(request)), model, max(model.max_context, _MAX_TOKENIZE_TOKENS))
    return token_count_reply(len(prompt.tokens))


def _tokenize_reply(request: ProxyRequest, model: TextModel) -> bytes:
    body = Body(request.body)
    prompt, *others = _prompts(body, model, max(model.max_context, _MAX_TOKENIZE_TOKENS))
    if others:
        raise invalid("prompt", "`prompt` must be a single string.")
    reply = {"count": len(prompt.tokens), "max_model_len": model.max_context, "tokens": prompt.tokens}
    spellings = list(map(model.spelling, prompt.tokens)) if body[_RETURN_TOKEN_STRS] else None
    return msgspec.json.encode({**reply, "token_strs": spellings})


def _prompts(body: Body, model: TextModel, limit: int) -> list[Prompt]:
    if MESSAGES in body:
        return [chat_prompt(body, model, limit, read_tools(body))]
    return completion_prompts(body, model, limit)


def _key(seed: int, prompts: list[Prompt], block_tokens: int) -> RoutingKey:
    """A batch goes where its first prompt is cached, and weighs as much as all of its prompts."""
    key = token_key(seed, prompts[0].tokens, block_tokens)
    key.num_tokens = sum(len(prompt.tokens) for prompt in prompts)
    return key
