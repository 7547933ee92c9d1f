"""A frontend's way to every generator: this node's proxy, and other nodes' proxies while they are in use."""

import asyncio
from functools import partial

import zmq

from ipc.generation.client import GeneratorClient, Stream, StreamListener
from ipc.generation.connection import Context
from ipc.generation.messages import Submit
from ipc.generation.remote import SILENCE_SECONDS, configure_client
from ipc.workers import WorkerSpec

_IDLE_SECONDS = 60


def generator_name(worker: WorkerSpec) -> str:
    """The generator's name on its own node. In a cluster, its worker id is `NODE/NAME`."""
    return worker.id.rpartition("/")[2]


class Proxies:
    """One `GeneratorClient` for each proxy, made on first use."""

    def __init__(self, local_endpoint: str, timeout: float, secret: str) -> None:
        """Streams wait `timeout` seconds for the local proxy, as a supervisor will bring it back."""
        self._local_endpoint = local_endpoint
        self._timeout = timeout
        self._secret = secret
        self._context: Context | None = None
        self._clients: dict[str, GeneratorClient] = {}
        self._recently_used: set[str] = set()

    def connect(self, url: str = "") -> GeneratorClient:
        if client := self._clients.get(url):
            return client
        self._context = self._context or zmq.Context()
        if url:
            secure = partial(configure_client, endpoint=url, secret=self._secret)
            client = GeneratorClient(self._context, url, SILENCE_SECONDS, secure)
            asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._close_if_idle, url)
        else:
            client = GeneratorClient(self._context, self._local_endpoint, self._timeout)
        self._clients[url] = client
        return client

    def open(self, worker: WorkerSpec, submit: Submit, listener: StreamListener) -> Stream:
        self._recently_used.add(worker.url)
        return self.connect(worker.url).open(generator_name(worker), submit, listener)

    def close(self) -> None:
        while self._clients:
            self._clients.popitem()[1].close()
        if self._context:
            self._context.term()
            self._context = None

    def _close_if_idle(self, url: str) -> None:
        """Closes an unused remote client. ZMQ would otherwise keep dialling a node that has left."""
        if (client := self._clients.get(url)) is None:
            return
        if client.idle and url not in self._recently_used:
            self._clients.pop(url).close()
        else:
            self._recently_used.discard(url)
            asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._close_if_idle, url)
