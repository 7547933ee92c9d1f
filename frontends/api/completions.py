"""OpenAI's chat completions and completions."""

from msgspec import Raw

from frontends.api.chunks import read_chunk
from frontends.api.endpoint import PromptEndpoint
from frontends.api.transcript import TextTranscript
from frontends.http import json_body
from frontends.http.headers import value_in
from frontends.http.json_body import value_of

_ASK_FOR_USAGE = b',"stream_options":{"include_usage":true}}'


class CompletionsEndpoint(PromptEndpoint):
    usage_on_request = True
    tool_call_markers = (b'"function"',)  # Some engines put `"tool_calls":null` in every event.
    keep_alive = b": keep-alive\n\n"

    def expected_choices(self, body: bytes) -> int:
        try:
            fields = json_body.fields_of(body)
            prompt = value_of(fields, "prompt")
            samples = value_of(fields, "n", 1)
        except (ValueError, RecursionError):
            return 1
        is_batch = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        prompts = len(prompt) if is_batch else 1
        return prompts * samples if isinstance(samples, int) else 1

    def is_event_stream(self, headers: bytes) -> bool:
        # Some engines label their streams as plain text, or not at all.
        return b"json" not in value_in(headers, b"content-type")

    def new_transcript(self) -> TextTranscript:
        return TextTranscript()

    def starts_tool_call(self, data: bytes) -> bool:
        return any(choice.delta and choice.delta.get("tool_calls") for choice in read_chunk(data).choices or ())


def with_usage(body: bytes) -> bytes:
    """The body of a streaming request, asking for a last event with the usage."""
    if body.find(b'"stream_options"') < 0:
        return b"".join((memoryview(body)[: body.rindex(b"}")], _ASK_FOR_USAGE))
    fields = json_body.fields_of(body)
    given = bytes(fields["stream_options"]) if value_of(fields, "stream_options") else b"{}"
    options = json_body.edit(given, {"include_usage": True})
    return json_body.encode(fields | {"stream_options": Raw(options)})


CHAT = CompletionsEndpoint("/v1/chat/completions")
COMPLETIONS = CompletionsEndpoint("/v1/completions")
