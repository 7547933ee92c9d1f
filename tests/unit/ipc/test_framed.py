import asyncio

from ipc.framed import FramedProtocol
from ipc.wire import frame
from tests.support.fake_transport import FakeTransport


class Peer(FramedProtocol):
    def __init__(self):
        super().__init__(list[int])
        self.frames = []
        self.failures = []
        self.connection_made(FakeTransport())

    def frame_received(self, content):
        self.frames.append(content)

    def peer_failed(self, reason):
        self.failures.append(reason)


def after_one_turn(*steps):
    async def run():
        peer = Peer()
        for step in steps:
            step(peer)
        await asyncio.sleep(0)
        return peer

    return asyncio.run(run())


def test_the_messages_of_one_turn_go_as_one_frame():
    peer = after_one_turn(lambda p: p.send(1), lambda p: p.send(2))
    assert peer.transport.written == [frame([1, 2])]


def test_queued_messages_go_before_raw_bytes_and_before_a_close():
    peer = after_one_turn(lambda p: p.send(1), lambda p: p.write(b"raw"), lambda p: p.send(2), Peer.close)
    assert peer.transport.written == [frame([1]), b"raw", frame([2])]


def test_nothing_is_written_to_a_closed_connection():
    peer = after_one_turn(Peer.close, lambda p: p.send(1), lambda p: p.write(b"raw"), lambda p: p.send(2))
    assert peer.transport.written == []
    assert peer.outbox == []


def test_frames_arrive_whole_however_the_bytes_are_cut():
    data = frame([1]) + frame([2, 3])
    peer = after_one_turn(lambda p: p.data_received(data[:3]), lambda p: p.data_received(data[3:]))
    assert peer.frames == [[1], [2, 3]]


def test_a_bad_frame_aborts_the_connection():
    peer = after_one_turn(lambda p: p.data_received(frame("text")))
    assert peer.transport.ended == "aborted"
    assert peer.failures == ["it sent a bad frame: Expected `array`, got `str`"]


def test_a_peer_that_does_not_read_is_dropped():
    peer = after_one_turn(Peer.pause_writing)
    assert peer.transport.ended == "aborted"
    assert peer.failures == ["it does not read what it is sent"]
