"""The embeddings and rerank APIs on generators."""

import base64
import math
import struct
from abc import ABC, abstractmethod
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw, Struct
from msgspec.structs import replace

from frontends.generation.fields import Body, Field, invalid
from frontends.generation.tasks.attempt import TaskAttempt
from frontends.generation.tasks.encoder_inputs import MAX_INPUTS, embedding_inputs, rerank_inputs
from frontends.generation.tasks.encoder_model import EncoderModel
from frontends.http.messages import JSON_HEADERS
from frontends.proxy.request import Attempt, ProxyRequest, Receiver
from ipc.generation.messages import Submit
from ipc.generation.proxies import Proxies
from ipc.generation.tasks import EMBED, Encoded, EncodeRequest, EncoderInput, task_submit
from ipc.routing_key import RoutingKey
from ipc.workers import Worker


class _Document(Struct):
    text: str


_TokenId = Annotated[int, Meta(ge=0, lt=2**31)]
# Parsing a long list holds the interpreter's lock and stalls other streams, so the commas are counted first.
_MAX_COMMAS = 2**20 + MAX_INPUTS

_INPUT: Field[Any] = Field("input", str | list[str | _TokenId | list[_TokenId]], None, math.inf)
_ENCODING_FORMAT = Field("encoding_format", Literal["float", "base64"], "float")
_DIMENSIONS: Field[int | None] = Field("dimensions", Annotated[int, Meta(ge=1, lt=2**31)], None)
_QUERY: Field[str | None] = Field("query", str, None)
_DOCUMENTS: Field[list[str | _Document]] = Field("documents", list[str | _Document], [], math.inf)
_TOP_N = Field("top_n", Annotated[int, Meta(ge=0)], 0)
_RETURN_DOCUMENTS = Field("return_documents", bool, True)

_decode_piece = msgspec.msgpack.Decoder(Encoded).decode
_encode = msgspec.json.Encoder().encode


def encoding_request(request: ProxyRequest, model: EncoderModel, proxies: Proxies) -> ProxyRequest:
    """The request with its inputs tokenized. Raises `ApiError`."""
    kind = _Embeddings if model.task == EMBED else _Reranking
    encoding = kind(proxies, model, Body(request.body))
    return replace(request, key=RoutingKey(encoding.prompt_tokens), stream=False, tokenized=encoding)


class _Encoding(ABC):
    """The proxy's `TokenizedRequest`. It keeps the results so far, so another attempt asks only for the rest."""

    def __init__(self, proxies: Proxies, model: EncoderModel, inputs: list[EncoderInput]) -> None:
        self.prompt_tokens = sum(len(each.tokens) for each in inputs)
        self._proxies = proxies
        self._model = model
        self._inputs = inputs
        self._dimensions: int | None = None
        self._results: list[Any] = []

    @property
    def output_tokens(self) -> int:
        """The results so far, by which the retry rules see that the request has got further."""
        return len(self._results)

    def send(self, request: ProxyRequest, worker: Worker, receiver: Receiver) -> Attempt:
        rest = EncodeRequest(self._inputs[len(self._results) :], self._dimensions)
        submit = task_submit(self._model.task, rest, request.id, request.priority)
        return _EncodingAttempt(self._proxies, worker, submit, receiver, self)

    def take(self, rows: list[bytes], request_id: int) -> bytes | None:
        """Returns the reply once every input has its result."""
        self._results += [self._result(row) for row in rows]
        if len(self._results) < len(self._inputs):
            return None
        usage = {"prompt_tokens": self.prompt_tokens, "total_tokens": self.prompt_tokens}
        return _encode({**self._reply(request_id), "model": self._model.name, "usage": usage})

    @abstractmethod
    def _result(self, row: bytes) -> Any: ...

    @abstractmethod
    def _reply(self, request_id: int) -> dict[str, Any]: ...


class _Embeddings(_Encoding):
    def __init__(self, proxies: Proxies, model: EncoderModel, body: Body) -> None:
        self._as_base64 = body[_ENCODING_FORMAT] == "base64"
        super().__init__(proxies, model, embedding_inputs(body, model, _read_texts(body)))
        self._dimensions = body[_DIMENSIONS]

    def _result(self, row: bytes) -> Raw:
        """Encodes each embedding as it comes, so that a large reply does not stall the event loop at its end."""
        if self._as_base64:
            return Raw(b'"%b"' % base64.b64encode(row))
        return Raw(_encode(struct.unpack(f"<{len(row) // 4}f", row)))

    def _reply(self, request_id: int) -> dict[str, Any]:
        data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(self._results)]
        return {"object": "list", "data": data}


class _Reranking(_Encoding):
    def __init__(self, proxies: Proxies, model: EncoderModel, body: Body) -> None:
        query = body[_QUERY]
        if query is None:
            raise invalid(_QUERY.name, "`query` is required.", "missing_required_parameter")
        documents = _read_list(body, _DOCUMENTS)
        _check_count(_DOCUMENTS, len(documents))
        texts = [each if isinstance(each, str) else each.text for each in documents]
        self._top_n = body[_TOP_N] or len(texts)
        self._shown_texts = texts if body[_RETURN_DOCUMENTS] else None
        super().__init__(proxies, model, rerank_inputs(body, model, query, texts))

    def _result(self, row: bytes) -> float:
        score: float = struct.unpack("<f", row)[0]
        return score

    def _reply(self, request_id: int) -> dict[str, Any]:
        best_first = sorted(range(len(self._results)), key=self._results.__getitem__, reverse=True)
        results = [{"index": index, "relevance_score": self._results[index]} for index in best_first[: self._top_n]]
        if self._shown_texts:
            for result in results:
                result["document"] = {"text": self._shown_texts[result["index"]]}
        return {"id": f"rerank-{request_id}", "results": results}


class _EncodingAttempt(TaskAttempt):
    def __init__(
        self, proxies: Proxies, worker: Worker, submit: Submit, receiver: Receiver, encoding: _Encoding
    ) -> None:
        super().__init__(proxies, worker, submit, receiver)
        self._encoding = encoding
        self._request_id = submit.request_id

    def on_piece(self, data: bytes) -> None:
        if reply := self._encoding.take(_decode_piece(data).rows, self._request_id):
            self._streams.clear()  # The stream's end is in the same message, so it needs no cancel.
            self._reply(200, JSON_HEADERS, reply)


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
