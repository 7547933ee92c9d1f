"""A frontend's open requests."""

import logging
from collections.abc import Callable

from frontends.api.errors import ApiError, internal_error
from frontends.http.messages import Sink, UpgradableSink
from frontends.memory.budget import REQUEST_BYTES
from frontends.proxy.exchange import Exchange
from frontends.proxy.ports import ProxyDeps
from frontends.proxy.request import ProxyRequest
from frontends.proxy.websocket import WebSocketExchange

log = logging.getLogger(__name__)


class Proxy:
    def __init__(self, deps: ProxyDeps) -> None:
        self.topology = deps.topology
        self.telemetry = deps.telemetry
        self.exchanges: set[Exchange] = set()
        self._deps = deps

    def open(self, request: ProxyRequest, sink: Sink) -> Exchange:
        """The caller connects the exchange to the sink's back-pressure, and then calls `begin` or `fail`."""
        return Exchange(self._deps, request, sink, self.exchanges)

    def open_websocket(self, request: ProxyRequest, sink: UpgradableSink) -> Exchange:
        return WebSocketExchange(self._deps, request, sink, self.exchanges)

    def tick(self, now: float) -> None:
        self._for_each(lambda exchange: exchange.tick(now))

    def on_topology(self) -> None:
        self._for_each(Exchange.on_topology)

    def fail_all(self, error: ApiError) -> None:
        self._for_each(lambda exchange: exchange.fail(error.reply()))

    def enforce_resume_budget(self) -> None:
        """The largest streams give up their request and text first: they go on, but can no longer be resumed."""
        streams = [exchange for exchange in self.exchanges if exchange.writer.stream and exchange.writer.last_output_at]
        excess = sum(exchange.resume_bytes for exchange in streams) - self._deps.relay.resume_budget_bytes
        over_own_budget = excess > 0  # Otherwise small streams are spared, as they would free next to nothing.
        if streams:
            excess = max(excess, -streams[0].request.claim.budget.room)
        if excess <= 0:
            return
        streams.sort(key=lambda exchange: exchange.resume_bytes, reverse=True)
        # Parsed text is a small part of its raw events, so parsing early is often enough.
        for exchange in streams:
            if excess > 0 and (stream := exchange.writer.stream):
                excess -= stream.transcript.size
                stream.transcript.parse_buffered()
                excess += stream.transcript.size
        for exchange in streams:
            if excess > 0 and (exchange.resume_bytes > REQUEST_BYTES or over_own_budget):
                excess -= exchange.resume_bytes
                exchange.drop_resume_state()

    def _for_each(self, action: Callable[[Exchange], None]) -> None:
        """A bug in one exchange ends that exchange alone."""
        for exchange in tuple(self.exchanges):
            try:
                action(exchange)
            except Exception:
                log.exception("request %d failed", exchange.request.id)
                exchange.fail(internal_error().reply())
