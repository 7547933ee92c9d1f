"""From the texts of a request to an encoder's inputs, which are refused or truncated if they are too long."""

from collections.abc import Iterable, Iterator
from typing import Annotated, NamedTuple

from msgspec import Meta

from frontends.api.errors import CONTEXT_OVERFLOW, ApiError
from frontends.generation.fields import Body, Field, invalid
from frontends.generation.tasks.encoder_model import EncoderModel
from ipc.generation.tasks import RERANK, EncoderInput

MAX_INPUTS = 2048
_MAX_REQUEST_TOKENS = 2**20

_TRUNCATE = Field("truncate", bool, False)
_TRUNCATE_TO: Field[int | None] = Field("truncate_prompt_tokens", Annotated[int, Meta(ge=-1)], None)
_TRUNCATION_SIDE = Field("truncation_side", str, "right")
_PROMPT_NAME: Field[str | None] = Field("prompt_name", str, None)
_MAX_TOKENS_PER_DOC: Field[int | None] = Field("max_tokens_per_doc", Annotated[int, Meta(ge=1)], None)


class _Limit(NamedTuple):
    tokens: int  # with the special ones
    truncates: bool


class InputRules(NamedTuple):
    """What a request says of how its texts are read."""

    limit: _Limit
    prompt: str
    document_limit: int | None


def read_rules(body: Body, model: EncoderModel) -> InputRules:
    document_limit = body[_MAX_TOKENS_PER_DOC] if model.task == RERANK else None
    return InputRules(_read_limit(body, model), _read_prompt(body, model), document_limit)


def embedding_inputs(rules: InputRules, model: EncoderModel, texts: Iterable[str | list[int]]) -> list[EncoderInput]:
    """Token ids are taken as they are, with no prompt and no special tokens."""
    limit, prompt, _ = rules

    def inputs() -> Iterator[EncoderInput]:
        for index, text in enumerate(texts):
            if isinstance(text, str):
                tokens, is_whole = model.tokenize(prompt + text)
                _check_length(limit, len(tokens) + model.special_tokens, is_whole, "input", index)
                yield model.single(tokens[: limit.tokens - model.special_tokens])
            else:
                _check_length(limit, len(text), True, "input", index)
                yield EncoderInput(text[: limit.tokens])

    return _within_request_limit(inputs(), "input")


def rerank_inputs(rules: InputRules, model: EncoderModel, query: str, documents: Iterable[str]) -> list[EncoderInput]:
    limit, prompt, document_limit = rules
    query_tokens, is_query_whole = model.tokenize(prompt + query)

    def inputs() -> Iterator[EncoderInput]:
        for index, document in enumerate(documents):
            tokens, is_whole = model.tokenize(document)
            if document_limit and len(tokens) > document_limit:
                tokens = tokens[:document_limit]
                is_whole = True
            length = len(query_tokens) + len(tokens) + model.special_tokens
            _check_length(limit, length, is_query_whole and is_whole, "documents", index)
            first, second = _share_room(len(query_tokens), len(tokens), limit.tokens - model.special_tokens)
            yield model.pair(query_tokens[:first], tokens[:second])

    return _within_request_limit(inputs(), "documents")


def _read_limit(body: Body, model: EncoderModel) -> _Limit:
    if body[_TRUNCATION_SIDE] != "right":
        raise invalid(_TRUNCATION_SIDE.name, "Generators truncate only on the right.", "unsupported_value")
    tokens = body[_TRUNCATE_TO]
    if tokens is None or tokens == -1:
        return _Limit(model.max_context, tokens == -1 or body[_TRUNCATE])
    if not model.special_tokens < tokens <= model.max_context:
        allowed = f"-1, or from {model.special_tokens + 1} to {model.max_context}"
        raise invalid(_TRUNCATE_TO.name, f"`{_TRUNCATE_TO.name}` must be {allowed} for this model.")
    return _Limit(tokens, True)


def _read_prompt(body: Body, model: EncoderModel) -> str:
    name = body[_PROMPT_NAME] or model.default_prompt_name
    if name is None:
        return ""
    if name not in model.prompts:
        known = ", ".join(model.prompts) or "none"
        raise invalid(_PROMPT_NAME.name, f"The model has no prompt named {name[:200]!r}. It has: {known}.")
    if model.prompts[name] and not model.pools_prompts:
        message = "This model leaves its prompts out of the pooling, which generators cannot do."
        raise invalid(_PROMPT_NAME.name, message, "unsupported_value")
    return model.prompts[name]


def _check_length(limit: _Limit, length: int, is_whole: bool, param: str, index: int) -> None:
    if limit.truncates or (is_whole and length <= limit.tokens):
        return
    size = f"has {length} tokens" if is_whole else "is far too long"
    subject = f"`{param}[{index}]`" + (" with the query" if param == "documents" else "")
    message = f"{subject} {size}, and the model takes {limit.tokens}. Shorten it, or set `truncate` to true."
    raise ApiError(400, message, code=CONTEXT_OVERFLOW, param=param)


def _share_room(first: int, second: int, room: int) -> tuple[int, int]:
    """How much of each text of a pair is kept. The longer is cut first, as in transformers."""
    if first + second <= room:
        return first, second
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)


def _within_request_limit(inputs: Iterable[EncoderInput], param: str) -> list[EncoderInput]:
    taken = []
    tokens = 0
    for each in inputs:
        taken.append(each)
        tokens += len(each.tokens)
        if tokens > _MAX_REQUEST_TOKENS:
            raise invalid(param, f"A request may have {_MAX_REQUEST_TOKENS} tokens in all. Split `{param}`.")
    return taken
