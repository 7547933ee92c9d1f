"""What the proxy asks of an API."""

from typing import ClassVar

from frontends.api.chunks import read_chunk
from frontends.api.engine_errors import ERROR_MARKERS, EngineError, error_details, error_in
from frontends.api.media import with_stand_ins
from frontends.api.prompt_key import agent_key, plain_key
from frontends.api.request_fields import FormFields, RequestFields, namespace_of
from frontends.api.transcript import Transcript
from frontends.api.translation import Translation
from frontends.http import json_body
from frontends.http.messages import WholeReply
from frontends.http.sse import event_of
from ipc.routing_key import BYTES_PER_TOKEN, RoutingKey


class Endpoint:
    """One API. This base class assumes nothing of a request's or a reply's shape, so it fits any route."""

    method: ClassVar[bytes] = b"POST"
    is_websocket: ClassVar[bool] = False
    # A stream reports usage only when `stream_options` asks for it.
    usage_on_request: ClassVar[bool] = False
    # The first byte of an event that holds output. Any other event is parsed.
    event_start: ClassVar[int] = ord("d")
    # An event with any of these strings is parsed. The first of them finds usage.
    event_markers: ClassVar[tuple[bytes, ...]] = (b'_tokens"', *ERROR_MARKERS)
    # For a request with tools, these strings also find the start of a tool call.
    tool_call_markers: ClassVar[tuple[bytes, ...]] = ()
    # What a client ignores, but takes for a sign of life.
    keep_alive: ClassVar[bytes] = b""
    # For workers that lack this API.
    translation: ClassVar[Translation | None] = None

    def __init__(self, route: str, final_events: frozenset[str] = frozenset(), *, has_model: bool = True) -> None:
        """`route` is the path, and the label in metrics. `final_events` end a stream of typed events.

        `has_model`: the API is known to have a `model` field, so Fleet fills in one that is left out.
        """
        self.route = route
        self.path = route.encode()
        self.final_events = final_events
        self.has_model = has_model

    # Requests.

    def routing_key(self, fields: RequestFields, body: bytes, model: str, seed: int) -> RoutingKey:
        """`seed` is the model's namespace. With no prompt that an engine could cache, only the size counts."""
        return RoutingKey(1 if type(fields) is FormFields else len(with_stand_ins(body)) // BYTES_PER_TOKEN + 1)

    def expected_choices(self, body: bytes) -> int:
        return 1

    # Events.

    def is_event_stream(self, headers: bytes) -> bool:
        """Whether a reply to a streaming request holds events, though its content type does not say so."""
        return False

    def new_transcript(self) -> Transcript:
        return Transcript(self.final_events)

    def is_preamble(self, data: bytes) -> bool:
        """True for an event, such as a bare role, that some engines send before they have read the prompt."""
        chunk = read_chunk(data)
        if chunk.choices is None:
            return chunk.type in ("message_start", "content_block_start", "ping")
        return not any(
            choice.text
            or choice.finish_reason
            or any(value for name, value in (choice.delta or {}).items() if name != "role")
            for choice in chunk.choices
        )

    def is_framing(self, data: bytes) -> bool:
        """True for an event that only opens or closes something, so that the client can get it with the next output."""
        return False

    def starts_tool_call(self, data: bytes) -> bool:
        return False

    def hides_abort(self, last_events: bytes | bytearray) -> bool:
        """Whether a stream's tool calls and its end show that the engine broke it off, though it reports no abort."""
        return False

    # Errors.

    def error_in(self, document: bytes) -> EngineError | None:
        """The error that an event's data, or a whole reply with the status 200, reports."""
        return error_in(document)

    def was_aborted(self, body: bytes) -> bool:
        """Whether the engine broke off a whole reply that has the status 200."""
        return False

    def error_reply(self, reply: WholeReply) -> WholeReply:
        """An error, Fleet's own or an engine's, in this API's shape."""
        return reply

    def error_event(self, reply: WholeReply) -> bytes:
        """The same error, for a client whose stream has begun."""
        return event_of(bytes(json_body.raw({"error": error_details(reply.status, reply.body)})))


class PromptEndpoint(Endpoint):
    """An API that generates from a prompt, of which an engine may have cached a prefix."""

    # Any of its requests may have `cache_control` marks. On other APIs, only requests with tools are read for them.
    has_cache_marks: ClassVar[bool] = False

    def routing_key(self, fields: RequestFields, body: bytes, model: str, seed: int) -> RoutingKey:
        if fields.cache_salt or fields.lora_path or fields.extra_key:
            seed = namespace_of(fields, model)
        if fields.messages and (fields.tools or self.has_cache_marks):
            return agent_key(seed, fields)
        prompt = fields.messages or fields.prompt or fields.text or fields.input_ids or fields.inputs
        return plain_key(seed, prompt)

    def was_aborted(self, body: bytes) -> bool:
        if body.find(b'"abort"') == body.find(b'"server_interrupted"') == -1:
            return False
        error = self.error_in(body)
        return error is not None and error.aborted
