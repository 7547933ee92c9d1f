"""The ways to go on with a stream of which the client already has a part."""

from collections.abc import Collection
from functools import partial
from typing import Protocol

from msgspec.structs import replace

from frontends.api.completions import CHAT
from frontends.api.transcript import TextTranscript
from frontends.http import json_body
from frontends.memory.budget import Claim
from frontends.memory.subprocess import HEAVY_BYTES, is_heavy
from frontends.proxy.continuation import Continuation, Prefill, can_continue, extend_chat, extend_prompt
from frontends.proxy.editing import edit_request
from frontends.proxy.engine_tokens import EngineTokenizer
from frontends.proxy.ports import ProxyDeps, Transport
from frontends.proxy.reasoning import prefill_reasoning
from frontends.proxy.replay import Replay
from frontends.proxy.request import ProxyRequest
from frontends.proxy.response_writer import ResponseWriter
from frontends.proxy.splice import CannotResume
from frontends.proxy.topology import ModelView, any_healthy, meets
from ipc.engines import CONTINUES_CHAT, HTTP_API, TOKEN_API, Capabilities, profile_of, reasoning_prefill_of
from ipc.workers import DECODE, Worker

_UNREADABLE = "a field of its request cannot be read"


class Resumer(Protocol):
    requires: Capabilities

    async def remainder(self, request: ProxyRequest, worker: Worker, copies: Claim) -> ProxyRequest | bytes:
        """The request for the rest of the stream, or its closing events if no token is left. Raises `ApiError`.

        `copies` covers any new body.
        """


class TokenResumer:
    """For generators. The tokenized request keeps the output so far, so the same request asks for the rest."""

    requires = TOKEN_API

    async def remainder(self, request: ProxyRequest, worker: Worker, copies: Claim) -> ProxyRequest:
        return request


class TextResumer:
    """For HTTP engines. The output so far becomes the end of the prompt where that is sound, and is replayed if not."""

    def __init__(self, transport: Transport, writer: ResponseWriter, requires: Capabilities, must_replay: bool) -> None:
        self.requires = requires
        self._must_replay = must_replay
        self._transport = transport
        self._writer = writer

    async def remainder(self, request: ProxyRequest, worker: Worker, copies: Claim) -> ProxyRequest | bytes:
        """`request` is a chat or a completion."""
        try:
            return await self._remainder(request, worker, copies)
        except CannotResume as reason:
            raise reason.api_error() from None
        except (ValueError, RecursionError):  # Until now, most of the body has only been skipped over.
            raise CannotResume(_UNREADABLE).api_error() from None

    async def _remainder(self, request: ProxyRequest, worker: Worker, copies: Claim) -> ProxyRequest | bytes:
        stream = self._writer.stream
        assert stream and isinstance(stream.transcript, TextTranscript)
        transcript = stream.transcript
        # The memory budget may drop the request and its text at any time.
        _check(request, transcript)
        prefill = None if self._must_replay else await self._prefill(request, worker, transcript)
        rest = prefill and Continuation(transcript.identity, prefill, has_text=bool(transcript.text))
        edited = await edit_request(request, partial(self._continued, rest, worker), copies) if rest else request
        _check(request, transcript)
        if rest is None or edited.body is request.body:
            replay = Replay(transcript.identity, transcript.reasoning.decode(), transcript.text.decode())
            stream.next_attempt(replay.rewrite)
            return await edit_request(request, partial(self._fitted, worker), copies)
        if edited.body:
            stream.next_attempt(rest.rewrite)
            return edited
        prompt_tokens = max(stream.counts[0], 0) or request.key.num_tokens
        return stream.feed(rest.closing_events(request, prompt_tokens))

    async def _prefill(self, request: ProxyRequest, worker: Worker, transcript: TextTranscript) -> Prefill | None:
        text = transcript.text.decode()
        reasoning = transcript.reasoning.decode()
        if not (text or reasoning) or (request.endpoint is CHAT and not meets(worker, CONTINUES_CHAT)):
            return None
        # A heavy body is read only in `_continued`, off the event loop. Reasoning needs its messages here.
        is_too_large = len(request.body) > HEAVY_BYTES if reasoning else is_heavy(request.body)
        fields = None if is_too_large else json_body.fields_or_none(request.body)
        if fields is not None and not can_continue(fields, has_text=bool(text)):
            return None
        engine = EngineTokenizer(self._transport, worker, request)
        if reasoning:
            way = reasoning_prefill_of(worker)
            # Token ids would be removed along with a client's own transfer fields.
            if fields is None or way is None or (way == "tokens" and request.may_have_kv_fields):
                return None
            return await prefill_reasoning(engine, way, fields, reasoning, text)
        counted = await engine.tokenize(text)
        tokens = transcript.reported_tokens or counted.total or transcript.content_events
        if request.endpoint is CHAT:
            return Prefill(partial(extend_chat, text=text), tokens)
        return Prefill(partial(extend_prompt, text=text, ids=counted.ids), tokens)

    def _continued(self, rest: Continuation, worker: Worker, request: ProxyRequest) -> ProxyRequest:
        """The same request if it cannot be continued, and one with no body if no token is left."""
        try:
            body = rest.body(request, profile_of(worker))
        except (ValueError, RecursionError):
            raise CannotResume(_UNREADABLE).api_error() from None
        if body is None:
            return request
        return self._fitted(worker, replace(request, body=body)) if body else replace(request, body=b"")

    def _fitted(self, worker: Worker, request: ProxyRequest) -> ProxyRequest:
        return request if worker.spec.role == DECODE else self._transport.fit(request, worker)


def choose_resumer(
    deps: ProxyDeps,
    request: ProxyRequest,
    writer: ResponseWriter,
    failed: Worker,
    lost: Collection[str],
    *,
    must_replay: bool,
) -> Resumer | None:
    """None if the client has no output yet, so that the next attempt can start afresh. Raises `CannotResume`."""
    stream = writer.stream
    if stream is None:
        if writer.started and not writer.is_event_stream:
            raise CannotResume("a part of it has been sent")
        return None
    transcript = stream.transcript
    transcript.parse_buffered()
    if not transcript.events:
        return None
    if not deps.relay.resume:
        raise CannotResume("`relay.resume` is off")
    if request.tokenized and meets(failed, TOKEN_API):
        return TokenResumer()
    if not isinstance(transcript, TextTranscript):
        raise CannotResume("streams of this route cannot be continued")
    _check(request, transcript)
    model = deps.topology.models.get(request.model)
    is_chat = request.endpoint is CHAT or request.endpoint.translation is not None
    # An engine that can continue a chat is preferred, since a replay may fail.
    has_output = bool(transcript.text or transcript.reasoning)
    continues = is_chat and has_output and not must_replay and model and _expects_chat_continuer(model, lost)
    return TextResumer(deps.transport, writer, HTTP_API | CONTINUES_CHAT if continues else HTTP_API, must_replay)


def _expects_chat_continuer(model: ModelView, lost: Collection[str]) -> bool:
    """Whether a worker that can continue a chat is healthy, or will be restarted."""
    is_supervised = any(worker.spec.supervised and meets(worker, CONTINUES_CHAT) for worker in model.serving)
    return is_supervised or any_healthy(model.serving, lost, CONTINUES_CHAT)


def _check(request: ProxyRequest, transcript: TextTranscript) -> None:
    if not request.body:
        raise CannotResume("the memory for resumption was used up")
    if not transcript.is_plain:
        raise CannotResume("it holds a part of a tool call, or other output that is neither text nor reasoning")
    if request.expected_choices() != 1:
        raise CannotResume("it has several choices")
