"""The proxy's sockets. The broker decides where each message goes."""

import time

import zmq

from fleet.proxy.broker import Broker, SendResult
from ipc.addresses import is_loopback
from ipc.generation.connection import DONTWAIT, MORE, readable
from ipc.generation.control import MAX_MESSAGE_BYTES
from ipc.generation.remote import ZapAuthenticator, configure_server
from ipc.settings.generation import ProxySettings

# Messages queued for one peer. Credit keeps a live peer far below it; a peer that reaches it is dropped.
QUEUE_MESSAGES = 2**17
_BATCH = 1024
# After a disconnection, pings repeat at doubling gaps, because ZMQ reports it before sends to that peer fail.
_FIRST_PING_SECONDS = 0.005
_LAST_PING_SECONDS = 10
_EHOSTUNREACH = int(zmq.EHOSTUNREACH)
_EAGAIN = int(zmq.EAGAIN)


class Proxy:
    """A ROUTER socket for local peers and, in a cluster, for other nodes' frontends."""

    def __init__(self, endpoint: str, settings: ProxySettings, queue_messages: int = QUEUE_MESSAGES) -> None:
        self._context = zmq.Context()
        router = self._router = self._context.socket(zmq.ROUTER)
        router.router_mandatory = True  # Makes an undeliverable send raise, rather than drop the message.
        router.sndhwm = queue_messages
        router.rcvhwm = 0
        router.maxmsgsize = MAX_MESSAGE_BYTES
        router.backlog = 1024
        self._monitor = router.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._broker = Broker(self._send)
        self._authenticator: ZapAuthenticator | None = None
        self._poller = zmq.Poller()
        self._ping_due = float("inf")
        self._ping_gap = 0.0
        self.watch(router)
        self.watch(self._monitor)
        try:
            router.bind(endpoint)
            if settings.listen:
                self._listen(settings)
        except BaseException:
            self.close()
            raise

    def watch(self, source: object) -> None:
        """Makes `poll` return when this descriptor is readable."""
        self._poller.register(source, zmq.POLLIN)

    def poll(self, timeout: float) -> list[object]:
        """Waits for work and does it. Returns the sources that were readable."""
        timeout = min(timeout, self._ping_due - time.monotonic(), 0.05 if self._broker.has_failed_peers else timeout)
        ready = [source for source, _ in self._poller.poll(max(0, int(timeout * 1000) + 1))]
        if self._authenticator and self._authenticator.socket in ready:
            self._authenticator.answer()
        if self._monitor in ready:
            self._monitor.recv_multipart()
            self._ping_gap = _FIRST_PING_SECONDS
            self._ping_due = min(self._ping_due, time.monotonic() + self._ping_gap)
        if (now := time.monotonic()) >= self._ping_due:
            self._broker.ping_all()
            self._ping_gap *= 2
            self._ping_due = now + self._ping_gap if self._ping_gap < _LAST_PING_SECONDS else float("inf")
        self._forward()
        if self._broker.has_failed_peers:
            self._broker.drop_failed_peers()
        return ready

    def close(self) -> None:
        self._router.disable_monitor()
        self._monitor.close(0)
        self._router.close(linger=200)
        self._context.destroy(linger=0)

    def _listen(self, settings: ProxySettings) -> None:
        if not settings.secret and not is_loopback(settings.listen.removeprefix("tcp://").rpartition(":")[0]):
            raise ValueError("a listener beyond loopback needs the cluster's secret")
        self._authenticator = ZapAuthenticator(self._context, settings.secret, settings.allow)
        self.watch(self._authenticator.socket)
        configure_server(self._router, settings.listen, settings.secret)
        self._router.bind(settings.listen)

    def _forward(self) -> None:
        router = self._router
        route = self._broker.route
        for _ in range(_BATCH):
            if not readable(router):
                return
            frames = [router.recv(DONTWAIT, copy=False)]
            while frames[-1].more:
                frames.append(router.recv(DONTWAIT, copy=False))
            if len(frames) == 3:
                route(frames[0].bytes, frames[1].bytes, frames[2].bytes)

    def _send(self, recipient: bytes, sender: bytes, payload: bytes) -> SendResult:
        try:
            self._router.send(recipient, MORE | DONTWAIT)
        except zmq.ZMQError as error:
            if error.errno not in (_EHOSTUNREACH, _EAGAIN):
                raise
            return SendResult.FULL if error.errno == _EAGAIN else SendResult.CLOSED
        self._router.send(sender, MORE)
        self._router.send(payload)
        return SendResult.OK
