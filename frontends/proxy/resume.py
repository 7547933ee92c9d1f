"""The ways to go on with a stream of which the client already has a part."""

from typing import Protocol

from frontends.api.completions import CHAT
from frontends.api.errors import ApiError
from frontends.api.transcript import TextTranscript
from frontends.proxy import continuation, engine_tokens
from frontends.proxy.continuation import CannotResume, Continuation
from frontends.proxy.event_stream import EventStream
from frontends.proxy.ports import ProxyDeps, Transport
from frontends.proxy.request import ProxyRequest
from frontends.proxy.response_writer import ResponseWriter
from frontends.proxy.topology import meets
from ipc.engines import CONTINUES_CHAT, HTTP_API, TOKEN_API, Capabilities, profile_of
from ipc.workers import Worker


class Resumer(Protocol):
    requires: Capabilities

    async def remainder(self, request: ProxyRequest, worker: Worker) -> ProxyRequest | bytes:
        """The request for the rest of the stream, or its closing events if no token is left. Raises `ApiError`."""


class TokenResumer:
    """For generators. The tokenized request keeps the output so far, so the same request asks for the rest."""

    requires = TOKEN_API

    async def remainder(self, request: ProxyRequest, worker: Worker) -> ProxyRequest:
        return request


class TextResumer:
    """For HTTP engines. The text so far becomes the end of the prompt."""

    def __init__(self, transport: Transport, stream: EventStream, transcript: TextTranscript) -> None:
        self.requires = HTTP_API | CONTINUES_CHAT if stream.endpoint is CHAT and transcript.text else HTTP_API
        self._transport = transport
        self._stream = stream
        self._transcript = transcript

    async def remainder(self, request: ProxyRequest, worker: Worker) -> ProxyRequest | bytes:
        transcript = self._transcript
        text = transcript.text.decode()
        counted = await engine_tokens.tokenize(self._transport, worker, request, text)
        tokens = transcript.reported_tokens or counted.total or transcript.content_events
        rest = Continuation(transcript.identity, text, tokens, counted.ids)
        try:
            # The memory budget may have dropped the request or its text since the failure.
            continuation.check(request, transcript)
            rest_request = rest.request(request, profile_of(worker))
        except (CannotResume, ValueError) as reason:
            message = f"A worker failed, and the reply cannot be resumed: {reason}."
            raise ApiError(502, message, code="worker_failed") from None
        if rest_request:
            self._stream.next_attempt(rest.rewrite)
            return rest_request
        prompt_tokens = max(self._stream.counts[0], 0) or request.key.num_tokens
        return self._stream.feed(rest.closing_events(request, prompt_tokens))


def choose_resumer(deps: ProxyDeps, request: ProxyRequest, writer: ResponseWriter, failed: Worker) -> Resumer | None:
    """None if the client has no output yet, so that the next attempt can start afresh. Raises `CannotResume`."""
    stream = writer.stream
    if stream is None:
        if writer.started:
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
    continuation.check(request, transcript)
    resumer = TextResumer(deps.transport, stream, transcript)
    model = deps.topology.models.get(request.model)
    if model and model.serving and not any(meets(worker, resumer.requires) for worker in model.serving):
        raise CannotResume("its engine is not known to continue an assistant message (see `continue_chat`)")
    return resumer
