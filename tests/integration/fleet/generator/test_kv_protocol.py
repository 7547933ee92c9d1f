"""The transfer path's two ends, back to back in threads, over each transport."""

import contextlib
import os
import stat
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

import msgspec
import numpy as np
import pytest
from xxhash import xxh3_64_intdigest as checksum

from fleet.generator.engine import Page
from fleet.generator.kv.connection import KvConnection
from fleet.generator.kv.identity import KvIdentity
from fleet.generator.kv.messages import PeerFailed, Pull
from fleet.generator.kv.protocol import PageSender, make_pull, receive_pages, refusal_reason
from fleet.generator.kv.shared_memory import SEGMENT_NAME, SharedMemoryTransport
from fleet.generator.kv.tcp import TcpTransport

IDENTITY = KvIdentity(model="m", weights="w", engine="e", kv_format="f", kv_bytes_per_token=2**15)
# Twenty whole pages and a part of one, through eight slots.
PULL = make_pull(IDENTITY, (1, 0), 0, 32, 32 + 20 * 16 + 5)
CONTENT = [np.random.default_rng(n).integers(1, 256, 2**15 * (16 if n < 20 else 5), np.uint8) for n in range(21)]


def segments():
    found = []
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if SEGMENT_NAME in os.readlink(descriptor):
                found.append(stat.S_IMODE(descriptor.stat().st_mode))
    return found


class Pair:
    def __init__(self, kind, directory, pool, timeout=30, secret="same", deliver=None):
        transport = (
            SharedMemoryTransport(str(directory / "kv")) if kind == "shm" else TcpTransport("127.0.0.1", 0, "same")
        )
        with transport.listen() as listener:
            theirs = transport if kind == "shm" else TcpTransport(*listener.getsockname(), secret)
            self.decode = KvConnection(theirs.dial(30), timeout)
            self.prefill = KvConnection(listener.accept()[0], timeout)
        self.pages, self.arrived = SimpleQueue(), SimpleQueue()
        self.sent = pool.submit(self._send, transport)
        self.received = pool.submit(self._receive, theirs, deliver or self.arrived.put)

    def _send(self, transport):
        with contextlib.closing(self.prefill):
            transport.authenticate(self.prefill, dialled=False)
            PageSender(self.prefill, transport, self.prefill.receive(Pull)).send_pages(self.pages)

    def _receive(self, transport, deliver):
        with contextlib.closing(self.decode):
            transport.authenticate(self.decode, dialled=True)
            receive_pages(self.decode, transport, PULL, deliver)

    def offer(self, contents):
        for data in contents:
            self.pages.put(Page(data))

    def assert_all_arrived(self):
        self.sent.result(30), self.received.result(30)
        assert [checksum(self.arrived.get_nowait()) for _ in CONTENT] == [checksum(data) for data in CONTENT]


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as pool:
        yield pool
    assert segments() == [] and SEGMENT_NAME not in Path("/proc/self/maps").read_text()


@pytest.fixture(params=["shm", "tcp"])
def connect(request, tmp_path_factory, pool):
    return lambda **options: Pair(request.param, tmp_path_factory.mktemp("kv"), pool, **options)


def test_pages_arrive_whole_and_in_order(connect):
    pair = connect()
    pair.offer(CONTENT)
    pair.assert_all_arrived()


def test_no_page_is_read_before_its_producer_has_written_it(connect):
    class LateWrite:
        """The write happens only once someone has waited for it, so a read that does not wait gets zeros."""

        def __init__(self, content):
            self.content, self.data, self.waits = content, np.zeros_like(content), 0

        def wait(self, timeout):
            self.waits += 1
            if self.waits == 2:
                self.data[:] = self.content
            return self.waits >= 2

    pair = connect()
    for write in map(LateWrite, CONTENT):
        pair.pages.put(Page(write.data, write))
    pair.assert_all_arrived()


def test_a_page_that_is_never_written_fails_the_sender_s_side(connect):
    pair = connect(timeout=1)
    pair.pages.put(Page(CONTENT[0], threading.Event()))
    assert isinstance(pair.sent.exception(30), TimeoutError) and isinstance(pair.received.exception(30), PeerFailed)


def test_a_sender_that_is_still_computing_is_waited_for_past_the_timeout(connect):
    pair = connect(timeout=1)
    time.sleep(1.3)
    pair.offer(CONTENT)
    pair.assert_all_arrived()


def test_a_slow_reader_s_slots_are_not_overwritten(connect):
    def deliver(data):
        time.sleep(0.005)
        pair.arrived.put(data)

    pair = connect(deliver=deliver)
    pair.offer(CONTENT)
    pair.assert_all_arrived()


def test_a_reader_that_falls_silent_is_given_up(connect):
    release = threading.Event()
    pair = connect(timeout=1, deliver=lambda data: release.wait(30))
    pair.offer(CONTENT)
    error = pair.sent.exception(30)
    release.set()
    assert isinstance(error, PeerFailed) and "silent for 1 s" in str(error)


@pytest.mark.parametrize("side", ["prefill", "decode"])
def test_a_peer_removed_in_the_middle_ends_both_sides(connect, side):
    pair = connect(timeout=600)
    pair.offer(CONTENT[:3])
    assert checksum(pair.arrived.get(timeout=30)) == checksum(CONTENT[0])
    getattr(pair, side).abort()
    assert isinstance(pair.sent.exception(30), PeerFailed) and isinstance(pair.received.exception(30), PeerFailed)


def test_a_segment_is_private(tmp_path_factory, pool):
    pair = Pair("shm", tmp_path_factory.mktemp("kv"), pool)
    pair.offer(CONTENT[:1])
    pair.arrived.get(timeout=30)
    modes = segments()
    pair.offer(CONTENT[1:])
    assert set(modes) == {0o600}


def test_a_tcp_peer_with_another_secret_gets_nothing(tmp_path, pool):
    pair = Pair("tcp", tmp_path, pool, secret="other")
    pair.offer(CONTENT)
    assert all("kv_transfer.secret" in str(side.exception(30)) for side in (pair.sent, pair.received))
    assert pair.arrived.empty()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        *(
            ({"identity": msgspec.structs.replace(IDENTITY, **{key: "x"})}, key)
            for key in ("model", "weights", "kv_format")
        ),
        ({"identity": msgspec.structs.replace(IDENTITY, page_tokens=8)}, "page_tokens (16 against 8)"),
        ({"version": 99}, "versions"),
        ({"tokens_hash": 1}, "different prompts"),
        ({"start": 3}, "malformed"),
        ({"slots": 0}, "malformed"),
    ],
)
def test_the_handshake_names_what_differs(change, named):
    assert refusal_reason(PULL, IDENTITY, 0, PULL.end) == ""
    assert named in refusal_reason(msgspec.structs.replace(PULL, **change), IDENTITY, 0, PULL.end)
