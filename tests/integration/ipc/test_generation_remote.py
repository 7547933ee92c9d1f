"""Generators behind another node's proxy."""

import asyncio
import contextlib
import logging

import pytest
import zmq

from fleet.proxy.server import Proxy
from ipc.generation import proxies, remote
from ipc.generation.client import Loss
from ipc.generation.connection import ProxyConnection, readable
from ipc.generation.control import Register
from ipc.generation.messages import End
from ipc.generation.proxies import Proxies
from ipc.settings.generation import ProxySettings
from ipc.wire import WIRE_VERSION
from ipc.workers import WorkerSpec
from tests.support.fleet import free_port
from tests.support.generator_wire import Generator, Heard, running_proxy, submit, until

SECRET = "the cluster's secret"


@pytest.fixture
def url():
    return f"tcp://127.0.0.1:{free_port()}"


def worker(url):
    return WorkerSpec(id="node-b/generator-0", kind="generator", url=url)


def dialler(secret=SECRET):
    return contextlib.closing(Proxies("ipc://unused", 20, secret))


class Cable:
    """A TCP forwarder that records what passes, and can swallow it as a partition does."""

    def __init__(self, url):
        self.port, self.cut, self.seen = int(url.rpartition(":")[2]), False, b""

    async def __aenter__(self):
        self.server = await asyncio.start_server(self.join, "127.0.0.1", 0)
        self.url = f"tcp://127.0.0.1:{self.server.sockets[0].getsockname()[1]}"
        self.writers = []
        return self

    async def __aexit__(self, *_):
        for closable in (self.server, *self.writers):
            closable.close()

    async def join(self, reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.port)
        self.writers += [writer, far_writer]
        with contextlib.suppress(asyncio.CancelledError, OSError):
            await asyncio.gather(self.pump(reader, far_writer), self.pump(far_reader, writer))

    async def pump(self, reader, writer):
        while data := await reader.read(2**16):
            if not self.cut:
                self.seen += data
                writer.write(data)


async def test_traffic_is_encrypted_and_both_sides_notice_a_partition_and_recover(endpoint, url):
    settings = ProxySettings(listen=url, secret=SECRET, allow=("127.0.0.0/8",))
    with running_proxy(endpoint, settings), Generator(endpoint) as generator, dialler() as ends:
        await generator.joined()
        async with Cable(url) as cable:
            heard = Heard()
            ends.open(worker(cable.url), submit(cache_salt="in plain sight"), heard)
            (stream,) = await generator.take()
            generator.say(stream, [4])
            await until(lambda: heard.tokens)
            assert stream.submit.cache_salt == "in plain sight"
            assert b"CURVE" in cable.seen and b"plain sight" not in cable.seen

            cable.cut = True
            await until(lambda: generator.poll() and stream.ended and heard.ends)
            assert heard.ends == [Loss.PROXY_GONE]

            cable.cut = False
            await until(lambda: ends.connect(cable.url).connected)
            ends.open(worker(cable.url), submit(), heard)
            generator.say(*await generator.take(), [5], End.STOP)
            await until(lambda: heard.tokens == [4, 5])


@pytest.mark.parametrize(("secret", "allow"), [("another secret", ()), (SECRET, ("192.0.2.0/24",))])
async def test_a_wrong_secret_or_network_reaches_no_generator(endpoint, url, secret, allow, monkeypatch):
    monkeypatch.setattr(proxies, "SILENCE_SECONDS", 0.6)
    settings = ProxySettings(listen=url, secret=SECRET, allow=allow)
    with running_proxy(endpoint, settings), Generator(endpoint) as generator, dialler(secret) as ends:
        await generator.joined()
        heard = Heard()
        ends.open(worker(url), submit(), heard)
        await until(lambda: generator.poll() and heard.ends)
        assert (heard.ends, generator.streams) == ([Loss.NO_PROXY], [])


@pytest.mark.parametrize("knows_public_key", [False, True])
async def test_a_peer_without_the_clusters_key_is_not_admitted(endpoint, url, knows_public_key, caplog):
    def own_key(socket):
        remote.configure_client(socket, url, SECRET)
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()

    with running_proxy(endpoint, ProxySettings(listen=url, secret=SECRET)), zmq.Context() as context:
        connection = ProxyConnection(context, url, Register(WIRE_VERSION), own_key if knows_public_key else None)
        with contextlib.closing(connection), caplog.at_level(logging.WARNING):
            await until(lambda: readable(connection.monitor))
            assert connection.receive() is None
    assert ("unknown key" in caplog.text) == knows_public_key


async def test_an_oversized_message_costs_its_sender_the_connection(endpoint, url, monkeypatch):
    monkeypatch.setattr("fleet.proxy.server.MAX_MESSAGE_BYTES", 2**16)
    settings = ProxySettings(listen=url, secret=SECRET)
    with running_proxy(endpoint, settings), Generator(endpoint) as generator, dialler() as ends:
        await generator.joined()
        heard = Heard()
        ends.open(worker(url), submit(prompt=[1] * 2**17), heard)
        await until(lambda: generator.poll() and heard.ends)
        assert (heard.ends, generator.streams) == ([Loss.PROXY_GONE], [])


async def test_a_proxy_that_is_no_longer_used_is_no_longer_dialled(url, monkeypatch):
    monkeypatch.setattr(proxies, "_IDLE_SECONDS", 0.01)
    with dialler() as ends:
        first = ends.connect(url)
        await until(lambda: ends.connect(url) is not first)


def test_a_listener_beyond_loopback_needs_a_secret(endpoint):
    with pytest.raises(ValueError, match="secret"):
        Proxy(endpoint, ProxySettings(listen="tcp://192.0.2.1:7000"))
