"""The byte budget for what running streams keep in case they have to be resumed."""

from collections.abc import Iterable

from frontends.proxy.exchange import Exchange


def enforce_budget(exchanges: Iterable[Exchange], budget: int) -> None:
    """The largest streams give up their request and text first: they go on, but can no longer be resumed."""
    held = [
        (len(exchange.call.body) + stream.transcript.size, exchange.call, stream.transcript)
        for exchange in exchanges
        if (stream := exchange.delivery.stream) and exchange.delivery.last_output_at
    ]
    excess = sum(size for size, _, _ in held) - budget
    if excess <= 0:
        return
    held.sort(key=lambda each: each[0], reverse=True)
    # Parsed text is a small part of its raw events, so parsing early is often enough.
    for _, _, transcript in held:
        if excess > 0:
            excess -= transcript.size
            transcript.parse_buffered()
            excess += transcript.size
    for _, call, transcript in held:
        if excess > 0:
            excess -= len(call.body) + transcript.size
            call.body = b""
            transcript.forget_text()
