"""The embeddings and rerank APIs on generators."""

import math
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from frontends.generation.attempts import TURN_BYTES
from frontends.generation.fields import Body, Field, invalid
from frontends.generation.footprint import LISTED_TOKEN_BYTES, tokenizing_bytes
from frontends.generation.tasks.attempt import TaskAttempt
from frontends.generation.tasks.encoder_inputs import (
    MAX_INPUTS,
    InputRules,
    embedding_inputs,
    read_rules,
    rerank_inputs,
)
from frontends.generation.tasks.encoder_model import EncoderModel
from frontends.generation.threads import TokenizerThreads
from frontends.memory.budget import Claim
from frontends.memory.offload import offload
from frontends.proxy.request import Attempt, ProxyRequest, Receiver
from ipc.generation.messages import Submit
from ipc.generation.proxies import Proxies
from ipc.generation.tasks import EMBED, Encoded, EncodeRequest, EncoderInput, task_submit
from ipc.routing_key import RoutingKey
from ipc.workers import Worker


class _Document(Struct):
    text: str


_TokenId = Annotated[int, Meta(ge=0, lt=2**31)]
# A longer list has too many tokens or inputs, so it is refused before its tree is built.
_MAX_COMMAS = 2**20 + MAX_INPUTS
_INPUT_BYTES = 256
_INPUT_TOKEN_BYTES = LISTED_TOKEN_BYTES + 16  # with the payload, its message, and ZMQ's copy of that

_INPUT: Field[Any] = Field("input", str | list[str | _TokenId | list[_TokenId]], None, math.inf)
_ENCODING_FORMAT = Field("encoding_format", Literal["float", "base64"], "float")
_DIMENSIONS: Field[int | None] = Field("dimensions", Annotated[int, Meta(ge=1, lt=2**31)], None)
_QUERY: Field[str | None] = Field("query", str, None)
_DOCUMENTS: Field[list[str | _Document]] = Field("documents", list[str | _Document], [], math.inf)
_TOP_N = Field("top_n", Annotated[int, Meta(ge=0)], 0)
_RETURN_DOCUMENTS = Field("return_documents", bool, True)

_decode_piece = msgspec.msgpack.Decoder(Encoded).decode
_encode = msgspec.json.Encoder().encode


class EncodingDraft(Struct):
    """A request's settings. Its texts go beside it, as JSON."""

    rules: InputRules
    count: int
    as_base64: bool = False
    dimensions: int | None = None
    query: str = ""
    top_n: int = 0


async def encoding_request(
    request: ProxyRequest, model: EncoderModel, proxies: Proxies, threads: TokenizerThreads
) -> ProxyRequest:
    """The request with its inputs tokenized. Raises `ApiError`."""
    claim = request.claim
    draft, texts = await offload(partial(read_encoding, request.body, model), EncodingDraft, claim, request.body)
    longest = max(len(draft.query.encode()), *map(len, texts[: draft.count]))
    work = partial(tokenized_encoding, request, model, proxies, draft, texts)
    tokenized = await threads.run(work, claim, len(request.body), tokenizing_bytes(longest, longest))
    claim.shrink(sum(map(len, texts[: draft.count])))
    claim.require(_INPUT_TOKEN_BYTES * tokenized.key.num_tokens + _INPUT_BYTES * draft.count)
    return tokenized


def read_encoding(raw: bytes, model: EncoderModel) -> tuple[EncodingDraft, list[bytes]]:
    """Gives as much of each input as the model may read, and then any documents for the reply. Raises `ApiError`."""
    body = Body(raw)
    # One character more than is read shows that a text goes on.
    characters = model.max_characters + 1
    if model.task == EMBED:
        as_base64 = body[_ENCODING_FORMAT] == "base64"
        inputs = _read_texts(body)
        draft = EncodingDraft(read_rules(body, model), len(inputs), as_base64, body[_DIMENSIONS])
        return draft, [_encode(each[:characters] if isinstance(each, str) else each) for each in inputs]
    query = body[_QUERY]
    if query is None:
        raise invalid(_QUERY.name, "`query` is required.", "missing_required_parameter")
    documents = _read_list(body, _DOCUMENTS)
    _check_count(_DOCUMENTS, len(documents))
    texts = [each if isinstance(each, str) else each.text for each in documents]
    draft = EncodingDraft(read_rules(body, model), len(texts), query=query[:characters], top_n=body[_TOP_N])
    shown = texts if body[_RETURN_DOCUMENTS] else []
    return draft, [*(_encode(text[:characters]) for text in texts), *map(_encode, shown)]


def tokenized_encoding(
    request: ProxyRequest, model: EncoderModel, proxies: Proxies, draft: EncodingDraft, texts: list[bytes]
) -> ProxyRequest:
    """Raises `ApiError`."""
    given = map(msgspec.json.decode, texts[: draft.count])
    encoding: _Encoding
    if model.task == EMBED:
        encoding = _Embeddings(proxies, model, draft, embedding_inputs(draft.rules, model, given), [])
    else:
        inputs = rerank_inputs(draft.rules, model, draft.query, given)
        encoding = _Reranking(proxies, model, draft, inputs, texts[draft.count :])
    return replace(request, key=RoutingKey(encoding.prompt_tokens), stream=False, tokenized=encoding)


class _Encoding(ABC):
    """The proxy's `TokenizedRequest`. It keeps the results so far, so another attempt asks only for the rest."""

    def __init__(
        self,
        proxies: Proxies,
        model: EncoderModel,
        draft: EncodingDraft,
        inputs: list[EncoderInput],
        shown: list[bytes],
    ) -> None:
        self.prompt_tokens = sum(len(each.tokens) for each in inputs)
        self._proxies = proxies
        self._model = model
        self._draft = draft
        self._inputs = inputs
        self._shown = shown
        self._rows: list[bytes] = []

    @property
    def output_tokens(self) -> int:
        """The results so far, by which the retry rules see that the request has got further."""
        return len(self._rows)

    def send(self, request: ProxyRequest, worker: Worker, receiver: Receiver) -> Attempt:
        rest = EncodeRequest(self._inputs[len(self._rows) :], self._draft.dimensions)
        submit = task_submit(self._model.task, rest, request.id, request.priority)
        return _EncodingAttempt(self._proxies, worker, submit, receiver, request.claim, self)

    def take(self, rows: list[bytes]) -> bool:
        """Returns whether every input now has its result."""
        self._rows += rows
        return len(self._rows) >= len(self._inputs)

    def reply(self, request_id: int) -> Iterator[bytes]:
        """In pieces, since it takes five times the memory of the results, and long to encode."""
        yield from self._results(request_id)
        usage = {"prompt_tokens": self.prompt_tokens, "total_tokens": self.prompt_tokens}
        yield b"]," + _encode({"model": self._model.name, "usage": usage})[1:]

    @abstractmethod
    def _results(self, request_id: int) -> Iterator[bytes]:
        """The reply, up to the end of its last result."""


class _Embeddings(_Encoding):
    def _results(self, request_id: int) -> Iterator[bytes]:
        yield b'{"object":"list","data":['
        for index, row in enumerate(self._rows):
            # Bytes are encoded as base64.
            embedding = row if self._draft.as_base64 else struct.unpack(f"<{len(row) // 4}f", row)
            yield (b"," if index else b"") + _encode({"object": "embedding", "index": index, "embedding": embedding})


class _Reranking(_Encoding):
    def _results(self, request_id: int) -> Iterator[bytes]:
        scores = [struct.unpack("<f", row)[0] for row in self._rows]
        best_first = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)
        yield b'{"id":"rerank-%d","results":[' % request_id
        for place, index in enumerate(best_first[: self._draft.top_n or None]):
            yield (b"," if place else b"") + _encode({"index": index, "relevance_score": scores[index]})[:-1]
            if self._shown:
                text = self._shown[index]
                yield b',"document":{"text":'
                yield from (text[start : start + TURN_BYTES] for start in range(0, len(text), TURN_BYTES))
                yield b"}"
            yield b"}"


class _EncodingAttempt(TaskAttempt):
    def __init__(
        self, proxies: Proxies, worker: Worker, submit: Submit, receiver: Receiver, claim: Claim, encoding: _Encoding
    ) -> None:
        super().__init__(proxies, worker, submit, receiver, claim)
        self._encoding = encoding
        self._request_id = submit.request_id

    def on_piece(self, data: bytes) -> None:
        if self._grow(len(data)) and self._encoding.take(_decode_piece(data).rows):
            self._streams.clear()  # The stream's end is in the same message, so it needs no cancel.
            self._reply_in_pieces(self._encoding.reply(self._request_id))


def _read_texts(body: Body) -> list[str | list[int]]:
    given = _read_list(body, _INPUT)
    if given is None:
        raise invalid(_INPUT.name, "`input` is required.", "missing_required_parameter")
    kinds = {str} if isinstance(given, str) else set(map(type, given))
    if len(kinds) > 1:
        raise invalid(_INPUT.name, "`input` must be a string, a list of token ids, or a list of either.")
    texts: list[Any] = [given] if isinstance(given, str) or kinds == {int} else given
    _check_count(_INPUT, len(texts))
    return texts


def _read_list(body: Body, field: Field[Any]) -> Any:
    if body.size(field) > _MAX_COMMAS and bytes(body.raw[field.name]).count(b",") > _MAX_COMMAS:
        raise invalid(field.name, f"`{field.name}` is too large. Split it over several requests.")
    return body[field]


def _check_count(field: Field[Any], count: int) -> None:
    if not 1 <= count <= MAX_INPUTS:
        raise invalid(field.name, f"`{field.name}` must have 1 to {MAX_INPUTS} entries, and has {count}.")
