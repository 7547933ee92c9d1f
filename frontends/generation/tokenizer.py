"""The proxy's `Tokenizer`, and the frontend's only user of models' tokenizers."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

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
from frontends.generation.footprint import sending_bytes
from frontends.generation.generation import Generation
from frontends.generation.model_cache import ModelCache
from frontends.generation.prompts import (
    MESSAGES,
    Prompt,
    PromptDraft,
    chat_prompt,
    completion_prompts,
    engine_prompt,
    max_prompt_bytes,
)
from frontends.generation.refusals import refusal, task_for
from frontends.generation.request import RequestDraft, read_request, with_prompts
from frontends.generation.tasks.encoder_model import EncoderModel
from frontends.generation.tasks.encoding import encoding_request
from frontends.generation.tasks.rendering import PipelineModel, rendering_request
from frontends.generation.text.model import TextModel
from frontends.generation.threads import TokenizerThreads
from frontends.generation.tools import read_tools
from frontends.memory.budget import Claim
from frontends.memory.offload import offload
from frontends.proxy.request import ProxyRequest
from ipc.engines import ChatStyle
from ipc.generation.messages import GENERATE
from ipc.generation.proxies import Proxies
from ipc.generation.tasks import EMBED, IMAGE, RERANK, VIDEO, task_of
from ipc.routing_key import RoutingKey, namespace, token_key
from ipc.settings.generation import LocalModel
from ipc.settings.generator import BLOCK_TOKENS

T = TypeVar("T")

# People call /tokenize to learn whether a text fits, so the count goes on past the context length.
_MAX_TOKENIZE_TOKENS = 2**18
_SPELLED_TOKEN_BYTES = 128
_RETURN_TOKEN_STRS = Field("return_token_strs", bool, False)


def load_model(model: LocalModel) -> TextModel | EncoderModel | PipelineModel:
    """Raises `ModelFilesError`. The planner calls this too, so that broken files are reported before any request."""
    task = task_of(Path(model.directory)) if model.generated else GENERATE
    if task in (EMBED, RERANK):
        return EncoderModel(model, task)
    if task in (IMAGE, VIDEO):
        return PipelineModel(model.name, task)
    return TextModel(model)


class _EnginePrompts(NamedTuple):
    """What an HTTP engine is expected to make of a request."""

    seed: int
    is_exact: bool
    prompts: list[PromptDraft]


class LocalTokenizer:
    def __init__(self, models: Iterable[LocalModel], proxies: Proxies) -> None:
        self._proxies = proxies
        self._threads = TokenizerThreads()
        self.models = ModelCache(models, load_model, self._threads.executor)

    def close(self) -> None:
        self._proxies.close()
        self._threads.executor.shutdown(wait=False, cancel_futures=True)

    async def for_generators(self, request: ProxyRequest) -> ProxyRequest | bytes:
        model = await self.models.get(request.model)
        if model is None:
            raise refusal(request)
        if isinstance(model, TextModel):
            return await self._for_text_model(request, model)
        if task_for(request.endpoint) != model.task:
            raise refusal(request, model.task)
        if isinstance(model, EncoderModel):
            return await encoding_request(request, model, self._proxies, self._threads)
        return await rendering_request(request, model, self._proxies)

    async def token_key(self, request: ProxyRequest, block_tokens: int, styles: list[ChatStyle]) -> RoutingKey | None:
        if not (isinstance(request.endpoint, PromptEndpoint) and task_for(request.endpoint) == GENERATE):
            return None
        claim = Claim(request.claim.budget)  # Only the key is kept.
        try:
            model = await self.models.get(request.model)
            if not isinstance(model, TextModel):
                return None
            read = partial(_engine_prompts, request, model, styles)
            expected = await self._read(read, _EnginePrompts | None, replace(request, claim=claim))
            if expected is None:
                return None
            prompts = await self._threads.tokenize(expected.prompts, model, claim)
            key = await self._threads.run(partial(_key, expected.seed, prompts, block_tokens), claim, len(request.body))
        except ApiError:
            return None  # What is wrong with the body is for the engine to say.
        finally:
            claim.release()
        key.approximate = not expected.is_exact
        return key

    async def _for_text_model(self, request: ProxyRequest, model: TextModel) -> ProxyRequest | bytes:
        if request.endpoint is TOKENIZE or request.endpoint is COUNT_TOKENS:
            return await self._count(request, model)
        if task_for(request.endpoint) != GENERATE:
            raise refusal(request, GENERATE)
        is_chat = request.endpoint is not COMPLETIONS
        draft = await self._read(
            lambda: read_request(_openai_body(request), model, chat=is_chat), RequestDraft, request
        )
        prompts = await self._threads.tokenize(draft.prompts, model, request.claim)
        work = partial(self._tokenized, request, model, draft, prompts)
        tokenized, size = await self._threads.run(work, request.claim, len(request.body))
        request.claim.require(size)
        return tokenized

    def _tokenized(
        self, request: ProxyRequest, model: TextModel, draft: RequestDraft, prompts: list[Prompt]
    ) -> tuple[ProxyRequest, int]:
        """The request, and the memory that sending it takes."""
        parsed = with_prompts(draft, prompts, model)
        key = _key(namespace(request.model, "", parsed.cache_salt), prompts, BLOCK_TOKENS)
        generation = Generation(request.id, model.name, parsed, model.pieces)
        return replace(request, key=key, tokenized=GeneratorRequest(self._proxies, generation)), sending_bytes(parsed)

    async def _count(self, request: ProxyRequest, model: TextModel) -> bytes:
        draft, spells = await self._read(partial(_counted_prompt, request, model), tuple[PromptDraft, bool], request)
        (prompt,) = await self._threads.tokenize([draft], model, request.claim)
        if request.endpoint is COUNT_TOKENS:
            return token_count_reply(len(prompt.tokens))
        work = partial(_tokenize_reply, prompt.tokens, model, spells)
        return await self._threads.run(
            work, request.claim, len(request.body), _SPELLED_TOKEN_BYTES * len(prompt.tokens)
        )

    async def _read(self, read: Callable[[], T], kind: Any, request: ProxyRequest) -> T:
        """Reads the body, with no use of a tokenizer."""
        value, _ = await offload(lambda: (read(), []), kind, request.claim, request.body)
        return value


def _engine_prompts(request: ProxyRequest, model: TextModel, styles: list[ChatStyle]) -> _EnginePrompts | None:
    try:
        return _read_as_engine(request, model, styles)
    except (ValueError, RecursionError):
        return None


def _read_as_engine(request: ProxyRequest, model: TextModel, styles: list[ChatStyle]) -> _EnginePrompts | None:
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
    return _EnginePrompts(seed, is_exact, prompts)


def _openai_body(request: ProxyRequest) -> bytes:
    translation = request.endpoint.translation
    return msgspec.json.encode(translation.to_chat(request.body)) if translation else request.body


def _counted_prompt(request: ProxyRequest, model: TextModel) -> tuple[PromptDraft, bool]:
    """The prompt, and whether the reply is to spell its tokens."""
    body = Body(_openai_body(request) if request.endpoint is COUNT_TOKENS else request.body)
    limit = max(model.max_context, _MAX_TOKENIZE_TOKENS)
    if MESSAGES in body:
        return chat_prompt(body, model, limit, read_tools(body)), body[_RETURN_TOKEN_STRS]
    prompt, *others = completion_prompts(body, model, limit)
    if others:
        raise invalid("prompt", "`prompt` must be a single string.")
    return prompt, body[_RETURN_TOKEN_STRS]


def _tokenize_reply(tokens: list[int], model: TextModel, spells: bool) -> bytes:
    reply = {"count": len(tokens), "max_model_len": model.max_context, "tokens": tokens}
    return msgspec.json.encode({**reply, "token_strs": list(map(model.spelling, tokens)) if spells else None})


def _key(seed: int, prompts: list[Prompt], block_tokens: int) -> RoutingKey:
    """A batch goes where its first prompt is cached, and weighs as much as all of its prompts."""
    key = token_key(seed, prompts[0].tokens, block_tokens)
    key.num_tokens = sum(len(prompt.tokens) for prompt in prompts)
    return key
