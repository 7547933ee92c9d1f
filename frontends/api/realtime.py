"""/v1/realtime, whose events travel over a WebSocket."""

import msgspec

from frontends.api.endpoint import Endpoint
from frontends.api.usage import UNREPORTED, Counts, UsageHolder


class RealtimeEndpoint(Endpoint):
    method = b"GET"
    is_websocket = True


class _Event(UsageHolder, gc=False):
    response: UsageHolder | None = None


_decoder = msgspec.json.Decoder(_Event)


def counts_in_event(data: bytes) -> Counts:
    """The usage of one finished transcription or response."""
    if b'"usage"' not in data:
        return UNREPORTED
    try:
        event = _decoder.decode(data)
    except (ValueError, RecursionError):
        return UNREPORTED
    usage = (event.response or event).usage
    return usage.counts() if usage else UNREPORTED


REALTIME = RealtimeEndpoint("/v1/realtime")
