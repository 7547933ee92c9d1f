"""The APIs that reach an engine. No other route does, because engines have open admin routes on the same port."""

from collections.abc import Iterable

from frontends.api.completions import CHAT, COMPLETIONS
from frontends.api.endpoint import Endpoint, PromptEndpoint
from frontends.api.messages.endpoint import COUNT_TOKENS, MESSAGES
from frontends.api.realtime import REALTIME

_SPEECH_ENDS = frozenset({"speech.audio.done"})
_TRANSCRIPT_ENDS = frozenset({"transcript.text.done"})
_IMAGE_ENDS = frozenset({"image_generation.completed", "image_edit.completed"})
_RESPONSE_ENDS = frozenset({"response.completed", "response.failed", "response.incomplete"})
# A route from the settings may speak any of these APIs.
_ANY_END = MESSAGES.final_events | _SPEECH_ENDS | _TRANSCRIPT_ENDS | _IMAGE_ENDS | _RESPONSE_ENDS

GENERATE = PromptEndpoint("/generate", has_model=False)
TOKENIZE = Endpoint("/tokenize")
EMBEDDINGS = Endpoint("/v1/embeddings")
RERANKS = (Endpoint("/v1/rerank"), Endpoint("/v2/rerank"), Endpoint("/rerank"))
IMAGE_GENERATIONS = Endpoint("/v1/images/generations", _IMAGE_ENDS)
IMAGE_EDITS = Endpoint("/v1/images/edits", _IMAGE_ENDS)
VIDEOS = Endpoint("/v1/videos")

_RELAYED = (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    COUNT_TOKENS,
    GENERATE,
    TOKENIZE,
    Endpoint("/detokenize"),
    Endpoint("/v1/tokenize"),
    Endpoint("/v1/detokenize"),
    EMBEDDINGS,
    Endpoint("/v2/embed"),
    Endpoint("/pooling"),
    Endpoint("/encode", has_model=False),
    Endpoint("/classify"),
    Endpoint("/v1/classify"),
    Endpoint("/score"),
    Endpoint("/v1/score"),
    *RERANKS,
    Endpoint("/v1/audio/speech", _SPEECH_ENDS),
    Endpoint("/v1/audio/transcriptions", _TRANSCRIPT_ENDS),
    Endpoint("/v1/audio/translations", _TRANSCRIPT_ENDS),
    Endpoint("/v1/videos/generations"),
    REALTIME,
)


def relayed_endpoints(extra_routes: Iterable[str]) -> dict[bytes, Endpoint]:
    """The endpoints whose requests go straight to the proxy, by path."""
    extra = [Endpoint(route, _ANY_END, has_model=False) for route in extra_routes]
    return {endpoint.path: endpoint for endpoint in (*extra, *_RELAYED)}
