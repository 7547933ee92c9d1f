"""What every KV transport must do between its two ends, which run back to back in threads."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from queue import SimpleQueue

import numpy as np
import psutil
import pytest
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest as checksum

from fleet.generator.engine import Page
from fleet.generator.kv.messages import PeerFailed
from tests.support.fleet import wait_until
from tests.support.kv_ends import CONTENT, PULL, SHORT_PULL, End, Victims, queue_of


def checksums(pages):
    return [checksum(page.read(0)) for page in pages]


def holdings():
    process = psutil.Process()
    return process.num_fds(), sum(thread.name.startswith("kv-") for thread in threading.enumerate())


class Pair:
    """One transfer of `CONTENT`, which the test offers as it likes."""

    def __init__(self, prefill, decode, pool, deliver=None, **address):
        self.pages = SimpleQueue()
        self.arrived = SimpleQueue()
        self.connections = {}
        keep = self.connections.setdefault
        self.sent = pool.submit(prefill.send, lambda pull: self.pages, partial(keep, "prefill"))
        deliver = deliver or self.arrived.put
        self.received = pool.submit(decode.receive, PULL, deliver, partial(keep, "decode"), **address)

    def offer(self, contents):
        for data in contents:
            self.pages.put(Page(data))

    def assert_all_arrived(self):
        self.sent.result(30), self.received.result(30)
        assert checksums(self.arrived.get_nowait() for _ in CONTENT) == [checksum(data) for data in CONTENT]


class ProtocolConformance:
    """Needs a `transport` fixture, which gives the name."""

    @pytest.fixture
    def directory(self, tmp_path_factory):
        return tmp_path_factory.mktemp("kv")

    @pytest.fixture
    def pool(self):
        with ThreadPoolExecutor(32) as pool:
            yield pool

    @pytest.fixture
    def end(self, transport, directory):
        """Makes ends, and afterwards checks that they have freed everything."""
        descriptors = holdings()[0]
        with contextlib.ExitStack() as stack:
            yield lambda **options: stack.enter_context(contextlib.closing(End(transport, directory, **options)))
        wait_until(lambda: holdings()[0] <= descriptors and not holdings()[1], "the ends to free everything")

    @pytest.fixture
    def connect(self, end, pool):
        def connect(deliver=None, **options):
            prefill = end(**options)
            prefill.listen()
            return Pair(prefill, end(**options), pool, deliver)

        return connect

    def test_pages_arrive_whole_and_in_order(self, connect):
        pair = connect()
        pair.offer(CONTENT)
        pair.assert_all_arrived()

    def test_no_page_is_read_before_its_producer_has_written_it(self, connect):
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

    def test_a_page_that_is_never_written_fails_the_sender_s_side(self, connect):
        pair = connect(timeout=1)
        pair.pages.put(Page(CONTENT[0], threading.Event()))
        assert isinstance(pair.sent.exception(30), TimeoutError) and isinstance(pair.received.exception(30), PeerFailed)

    def test_a_sender_that_is_still_computing_is_waited_for_past_the_timeout(self, connect):
        pair = connect(timeout=1)
        time.sleep(1.3)
        pair.offer(CONTENT)
        pair.assert_all_arrived()

    def test_a_slow_reader_s_slots_are_not_overwritten(self, connect):
        def deliver(page):
            time.sleep(0.005)
            pair.arrived.put(page)

        pair = connect(deliver=deliver)
        pair.offer(CONTENT)
        pair.assert_all_arrived()

    def test_a_reader_that_falls_silent_is_given_up(self, connect):
        release = threading.Event()
        pair = connect(timeout=1, deliver=lambda page: release.wait(30))
        pair.offer(CONTENT)
        error = pair.sent.exception(30)
        release.set()
        assert isinstance(error, PeerFailed) and "silent for 1 s" in str(error)

    @pytest.mark.parametrize("side", ["prefill", "decode"])
    def test_a_peer_removed_in_the_middle_ends_both_sides(self, connect, side):
        pair = connect(timeout=600)
        pair.offer(CONTENT[:3])
        assert checksum(pair.arrived.get(timeout=30).read(0)) == checksum(CONTENT[0])
        pair.connections[side].abort()
        assert isinstance(pair.sent.exception(30), PeerFailed) and isinstance(pair.received.exception(30), PeerFailed)

    def test_transfers_that_start_together_and_some_that_are_cancelled_get_their_own_pages(self, end, pool):
        def content(number):
            return [np.roll(data, number) for data in CONTENT]

        def receive(number):
            pages, connections = [], []

            def deliver(page):
                pages.append(page)
                if number % 2 and len(pages) == number:
                    connections[0].abort()

            with pytest.raises(PeerFailed) if number % 2 else contextlib.nullcontext():
                decode.receive(replace(PULL, transfer=(number, 0)), deliver, connections.append)
            return checksums(pages)

        prefill, decode = end(), end()
        prefill.listen()
        for _ in range(8):
            pool.submit(prefill.send, lambda pull: queue_of(content(pull.transfer[0])))
        for number, arrived in enumerate(pool.map(receive, range(8))):
            assert arrived == [checksum(data) for data in content(number)][: number if number % 2 else None]

    def test_a_peer_killed_at_any_step_ends_the_transfer_and_leaves_nothing(self, transport, directory, end, pool):
        def kill_at_each_step(side, transfer):
            at_rest, errors = holdings(), []
            for step in count(1):
                victims.start(side, step)
                errors.append(pool.submit(transfer).exception(30))
                if not victims.was_killed():
                    break
            assert errors[-1] is None and {type(error) for error in errors if error} == {PeerFailed}
            wait_until(lambda: holdings() == at_rest, "the survivor to free everything")

        def receive():
            pages = []
            try:
                survivor.receive(SHORT_PULL, pages.append)
            finally:
                assert checksums(pages) == [checksum(data) for data in CONTENT[: len(pages)]]

        survivor = end(timeout=600)
        with Victims(transport, directory) as victims:
            kill_at_each_step("prefill", receive)
            survivor.listen()
            kill_at_each_step("decode", partial(survivor.send, lambda pull: queue_of(CONTENT[:2])))
