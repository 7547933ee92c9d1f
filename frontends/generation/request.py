"""A chat or completion request, checked in two steps: before and after its prompts are tokenized."""

import random
from dataclasses import dataclass
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from frontends.api.errors import unreadable_body
from frontends.generation.answer_format import read_answer_format
from frontends.generation.fields import Body, Field, invalid
from frontends.generation.grammar import reply_grammar
from frontends.generation.prompts import (
    CONTINUE_FINAL_MESSAGE,
    MAX_SEQUENCES,
    Prompt,
    PromptDraft,
    chat_prompt,
    check_tokens,
    completion_prompts,
    too_long,
)
from frontends.generation.text.defaults import Penalty, RepetitionPenalty, Share, TopK
from frontends.generation.text.markup import HERMES
from frontends.generation.text.model import TextModel
from frontends.generation.text.parser import CallSyntax, ReplySyntax
from frontends.generation.tools import ToolUse, read_tools
from frontends.generation.unsupported import refuse_unsupported
from ipc.generation.messages import MAX_TOP_LOGPROBS, Constraints, Grammar, Sampling

# Over all of a request's sequences, each of which is sent with its own copy of the prompt and the grammar.
MAX_PROMPT_TOKENS = 2**22
MAX_GRAMMAR_BYTES = 16 * 2**20
_DEFAULT_COMPLETION_TOKENS = 16
_GREEDY_BELOW = 1e-5  # Dividing logits by less overflows.

_Count = Annotated[int, Meta(ge=1)]
_Alternatives = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
_Stop = Annotated[str, Meta(max_length=1024)]


class _StreamOptions(Struct):
    include_usage: bool | None = None


CACHE_SALT = Field("cache_salt", Annotated[str, Meta(max_length=1024)], "")
_STREAM = Field("stream", bool, False)
_STREAM_OPTIONS = Field("stream_options", _StreamOptions, _StreamOptions())
_N = Field("n", Annotated[int, Meta(ge=1, le=MAX_SEQUENCES)], 1)
_MAX_TOKENS = Field("max_tokens", _Count, 0)
_MAX_COMPLETION_TOKENS = Field("max_completion_tokens", _Count, 0)
_MIN_TOKENS = Field[int | None]("min_tokens", Annotated[int, Meta(ge=0)], None)
_TEMPERATURE = Field("temperature", Annotated[float, Meta(ge=0, le=2)], 1.0)
_TOP_P = Field("top_p", Share, 1.0)
_TOP_K = Field("top_k", TopK, 0)
_MIN_P = Field("min_p", Share, 0.0)
_SEED = Field("seed", int, -1)
_PRESENCE_PENALTY = Field("presence_penalty", Penalty, 0.0)
_FREQUENCY_PENALTY = Field("frequency_penalty", Penalty, 0.0)
_REPETITION_PENALTY = Field("repetition_penalty", RepetitionPenalty, 1.0)
_LOGIT_BIAS = Field[dict[int, float]](
    "logit_bias", Annotated[dict[int, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=1024)], {}
)
_CHAT_LOGPROBS = Field("logprobs", bool, False)
_TOP_LOGPROBS = Field("top_logprobs", _Alternatives, 0)
_COMPLETION_LOGPROBS = Field[int | bool]("logprobs", _Alternatives | bool, False)
_STOP = Field[str | list[str]]("stop", _Stop | Annotated[list[_Stop], Meta(max_length=32)], [])
_STOP_TOKEN_IDS = Field[list[int]]("stop_token_ids", Annotated[list[int], Meta(max_length=1024)], [])
_KEEP_STOP = Field("include_stop_str_in_output", bool, False)
_IGNORE_EOS = Field("ignore_eos", bool, False)
_SKIP_SPECIAL_TOKENS = Field("skip_special_tokens", bool, True)
_ECHO = Field("echo", bool, False)


@dataclass(slots=True)
class GenerationRequest:
    chat: bool
    stream: bool
    prompts: list[Prompt]
    # One for each choice: the first prompt's `n`, then the second's.
    samplings: list[Sampling]
    stops: list[str]
    keep_stop: bool
    skip_special_tokens: bool
    echo: bool
    starts_text: bool  # The reply is a text of its own, and does not continue the prompt.
    cache_salt: str
    syntax: ReplySyntax
    min_tokens: int
    constraints: bytes  # `Constraints` in msgpack; empty if there are none

    @property
    def n(self) -> int:
        return len(self.samplings) // len(self.prompts)


class RequestDraft(Struct, kw_only=True):
    """All that can be read of a request without a tokenizer. Fields that `GenerationRequest` has too mean the same."""

    chat: bool
    stream: bool
    prompts: list[PromptDraft]
    n: int
    sampling: Sampling
    seed: int
    max_tokens: int  # 0 if the client gave none
    max_tokens_param: str
    min_tokens: int | None
    stops: list[str]
    keep_stop: bool
    skip_special_tokens: bool
    echo: bool
    starts_text: bool
    cache_salt: str
    syntax: ReplySyntax
    grammar: Grammar | None


def read_request(raw: bytes, model: TextModel, *, chat: bool) -> RequestDraft:
    """It can run in a forked process. Raises `ApiError`."""
    try:
        return _read(Body(raw), model, chat)
    except RecursionError as error:  # A schema can be just shallow enough to be read, and too deep to be written.
        raise unreadable_body(error, raw) from None


def with_prompts(draft: RequestDraft, prompts: list[Prompt], model: TextModel) -> GenerationRequest:
    """Raises `ApiError`."""
    n = draft.n
    if n * sum(len(prompt.tokens) for prompt in prompts) > max(MAX_PROMPT_TOKENS, model.max_context):
        raise invalid("n", f"`n` times the prompts' length is over the limit of {MAX_PROMPT_TOKENS} tokens.")
    lengths = [_max_tokens(draft, model, len(prompt.tokens)) for prompt in prompts]
    min_tokens = _min_tokens(draft, model, min(lengths))
    seeds = [(most, _seed(draft.seed, choice)) for most in lengths for choice in range(n)]
    return GenerationRequest(
        chat=draft.chat,
        stream=draft.stream,
        prompts=prompts,
        samplings=[replace(draft.sampling, max_tokens=most, seed=seed) for most, seed in seeds],
        stops=draft.stops,
        keep_stop=draft.keep_stop,
        skip_special_tokens=draft.skip_special_tokens,
        echo=draft.echo,
        starts_text=draft.starts_text,
        cache_salt=draft.cache_salt,
        syntax=draft.syntax,
        min_tokens=min_tokens,
        constraints=_constraints(min_tokens, draft.grammar, n * len(prompts)),
    )


def _read(body: Body, model: TextModel, chat: bool) -> RequestDraft:
    n = body[_N]
    stop = body[_STOP]
    echo = body[_ECHO]
    stream = body[_STREAM]
    refuse_unsupported(body, n)
    body[_STREAM_OPTIONS]  # only checked: a generator's reply always reports usage
    tools = read_tools(body)
    if tools and not chat:
        raise invalid("tools", "`tools` is not supported in completions. Use a chat.", "unsupported_parameter")
    answer = read_answer_format(body)
    sampling = _sampling(body, model, chat)
    if echo and (chat or sampling.logprobs is not None):
        cause = "in chat" if chat else "with `logprobs`, as the engine does not score prompts"
        raise invalid("echo", f"`echo` is not supported {cause}.", "unsupported_parameter")
    limit = model.max_context
    prompts = [chat_prompt(body, model, limit, tools)] if chat else completion_prompts(body, model, limit)
    if n * len(prompts) > MAX_SEQUENCES:
        raise invalid("n", f"`n` times the number of prompts is {n * len(prompts)}, and the limit is {MAX_SEQUENCES}.")
    syntax = ReplySyntax(prompts[0].reasoning, tools and _call_syntax(model, tools, has_answer=answer is not None))
    grammar = reply_grammar(model, syntax, tools, answer)
    if grammar:  # Nothing can follow a grammar's end, so `ignore_eos` does not apply.
        sampling = replace(sampling, stop_token_ids=sorted({*sampling.stop_token_ids, *model.end_tokens}))
    max_tokens = _MAX_COMPLETION_TOKENS if _MAX_COMPLETION_TOKENS in body else _MAX_TOKENS
    return RequestDraft(
        chat=chat,
        stream=stream,
        prompts=prompts,
        n=n,
        sampling=sampling,
        seed=body[_SEED],
        max_tokens=body[max_tokens],
        max_tokens_param=max_tokens.name,
        min_tokens=body[_MIN_TOKENS],
        stops=[text for text in ([stop] if isinstance(stop, str) else stop) if text],
        keep_stop=body[_KEEP_STOP],
        skip_special_tokens=body[_SKIP_SPECIAL_TOKENS],
        echo=echo,
        starts_text=chat and not (body[CONTINUE_FINAL_MESSAGE] or answer),
        cache_salt=body[CACHE_SALT],
        syntax=syntax,
        grammar=grammar,
    )


def _call_syntax(model: TextModel, tools: ToolUse, has_answer: bool) -> CallSyntax:
    names = frozenset(function.name for function in tools.functions)
    # A model that has not learnt tools goes on calling them for as long as it is made to.
    single_by_default = tools.is_forced and model.tool_format is None
    is_single = single_by_default if tools.parallel is None else not tools.parallel
    return CallSyntax(model.tool_format or HERMES, names, tools.is_forced, is_single, only_at_start=has_answer)


def _constraints(min_tokens: int, grammar: Grammar | None, sequences: int) -> bytes:
    if not (min_tokens or grammar):
        return b""
    encoded = msgspec.msgpack.encode(Constraints(min_tokens, grammar))
    if sequences * len(encoded) > MAX_GRAMMAR_BYTES:
        raise invalid("n", f"The grammar's size, once for each choice, is over the limit of {MAX_GRAMMAR_BYTES} bytes.")
    return encoded


def _sampling(body: Body, model: TextModel, chat: bool) -> Sampling:
    defaults = model.defaults
    temperature = body.get(_TEMPERATURE, defaults.temperature if defaults.do_sample else 0.0)
    top_p = body.get(_TOP_P, defaults.top_p)
    ignore_eos = body[_IGNORE_EOS]
    bias = body[_LOGIT_BIAS]
    stop_tokens = body[_STOP_TOKEN_IDS]
    check_tokens(list(bias), model, "logit_bias")
    check_tokens(stop_tokens, model, "stop_token_ids")
    return Sampling(
        max_tokens=0,
        temperature=temperature if temperature >= _GREEDY_BELOW and top_p else 0.0,
        top_p=top_p or 1.0,
        top_k=max(0, min(body.get(_TOP_K, defaults.top_k), model.vocab_size)),
        min_p=body.get(_MIN_P, defaults.min_p),
        presence_penalty=body.get(_PRESENCE_PENALTY, defaults.presence_penalty),
        frequency_penalty=body.get(_FREQUENCY_PENALTY, defaults.frequency_penalty),
        repetition_penalty=body.get(_REPETITION_PENALTY, defaults.repetition_penalty),
        logit_bias=bias,
        logprobs=_logprobs(body, chat),
        ignore_eos=ignore_eos,
        stop_token_ids=sorted({*stop_tokens, *(() if ignore_eos else model.end_tokens)}),
    )


def _logprobs(body: Body, chat: bool) -> int | None:
    if not chat:
        wanted = body[_COMPLETION_LOGPROBS]
        return None if wanted is False else int(wanted)
    if body[_CHAT_LOGPROBS]:
        return body[_TOP_LOGPROBS]
    if body[_TOP_LOGPROBS]:
        raise invalid("top_logprobs", "`top_logprobs` needs `logprobs` to be true.")
    return None


def _max_tokens(draft: RequestDraft, model: TextModel, prompt_length: int) -> int:
    limit = model.max_context
    param = "messages" if draft.chat else "prompt"
    room = limit - prompt_length
    if not prompt_length:
        raise invalid(param, f"`{param}` is empty: the model needs at least one token.")
    if room < 1:
        raise too_long(param, limit, prompt_length)
    wanted = draft.max_tokens
    if wanted > room:
        message = (
            f"This model's maximum context length is {limit} tokens. The prompt has {prompt_length}, "
            f"which leaves {room} for the reply, and `{draft.max_tokens_param}` is {wanted}."
        )
        raise invalid(draft.max_tokens_param, message, "context_length_exceeded")
    default = model.defaults.max_new_tokens or (room if draft.chat else _DEFAULT_COMPLETION_TOKENS)
    return wanted or min(room, max(default, draft.min_tokens or 0))


def _min_tokens(draft: RequestDraft, model: TextModel, max_tokens: int) -> int:
    wanted = min(model.defaults.min_new_tokens, max_tokens) if draft.min_tokens is None else draft.min_tokens
    if wanted > max_tokens:
        raise invalid("min_tokens", f"`min_tokens` is {wanted}, and the reply can have only {max_tokens} tokens.")
    return wanted


def _seed(given: int, choice: int) -> int:
    """Always a definite one, so that another generator can go on with the same draws. -1 means any."""
    if given == -1:
        return random.getrandbits(64)
    seed = given % 2**64
    # Hash the seed with the choice's index, so that consecutive seeds share no choice.
    return xxh3_64_intdigest(choice.to_bytes(4), seed) if choice else seed
