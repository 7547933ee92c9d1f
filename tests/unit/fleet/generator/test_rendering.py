"""The queue of images and videos, and the life of a result, on a fake clock."""

import os

import msgspec
import pytest

from fleet.generator.task_engine import Refusal
from fleet.generator.tasks import rendering
from fleet.generator.tasks.rendering import FETCH_SECONDS, RenderRunner
from ipc.generation.messages import End
from ipc.generation.server import ServerStream, _Frontend
from ipc.generation.shared_file import SharedFile, open_shared_file
from ipc.generation.tasks import IMAGE, RenderPiece, RenderProgress, RenderRequest, task_submit
from tests.support.task_engines import NoiseRenderer, noise


class Rig:
    def __init__(self):
        self.now = 0.0
        self.runner = RenderRunner(NoiseRenderer(), lambda: self.now)
        self.frontend = _Frontend()

    def add(self, priority=0, **fields):
        request = RenderRequest(**{"prompt": "a", "seed": 1, "format": "png", "is_local": True, **fields})
        submit = task_submit(IMAGE, request, 0, priority)
        submit.stream = id(submit)
        stream = self.frontend.streams[submit.stream] = ServerStream(submit, self.frontend)
        self.runner.add(stream)
        return stream

    def step(self):
        step = self.runner.plan()
        step.compute(lambda call: call())()
        return step.streams[0]

    def cancel(self, stream):
        stream.finish(End.CANCELLED)
        self.runner.remove(stream)

    def wait(self, seconds):
        self.now += seconds
        self.runner.tick()

    def pieces(self, stream):
        own = [delta for delta in self.frontend.pieces if delta.stream == stream.submit.stream]
        return [msgspec.msgpack.decode(delta.data, type=RenderPiece) for delta in own]


@pytest.fixture
def rig():
    return Rig()


def test_requests_run_by_priority_and_then_by_age_and_a_cancelled_one_never(rig):
    first, cancelled, second, urgent = rig.add(), rig.add(), rig.add(), rig.add(priority=-1)
    rig.cancel(cancelled)
    assert [rig.step(), rig.step(), rig.step(), rig.runner.plan()] == [urgent, first, second, None]


def test_a_waiting_request_hears_every_second_for_as_long_as_it_has_credit(rig):
    stream = rig.add()
    for _ in range(4):
        rig.wait(0.5)
    assert rig.pieces(stream) == [RenderProgress(started=False, percent=0)] * 3
    for _ in range(300):
        rig.wait(1)
    rig.step()
    assert (stream.credit, rig.pieces(stream)[-1].file_sizes) == (0, [64 * 64])


def test_a_full_queue_answers_as_busy(rig, monkeypatch):
    monkeypatch.setattr(rendering, "_MAX_REQUEST_BYTES", 1500)
    rig.add(images=[bytes(1000)])
    with pytest.raises(Refusal) as refusal:
        rig.add(images=[bytes(1000)])
    assert refusal.value.end is End.BUSY


@pytest.mark.parametrize("ending", ["fetched", "forgotten"])
def test_a_result_can_be_opened_until_its_stream_ends_and_stays_readable_after(rig, ending):
    stream = rig.add()
    rig.step()
    shared = rig.pieces(stream)[-1].shared
    rig.wait(FETCH_SECONDS - 1)
    with open_shared_file(shared) as file:
        rig.cancel(stream) if ending == "fetched" else rig.wait(2)
        assert (stream.ended, rig.runner.idle, file.read()) == (True, True, noise(1))
    with pytest.raises(FileNotFoundError):
        open_shared_file(shared)


def test_a_result_whose_request_was_cancelled_after_the_last_step_is_closed(rig):
    stream = rig.add()
    descriptors = set(os.listdir("/proc/self/fd"))
    deliver = rig.runner.plan().compute(lambda call: call())
    rig.cancel(stream)
    deliver()
    assert set(os.listdir("/proc/self/fd")) <= descriptors


def test_a_descriptor_that_has_been_used_again_is_not_opened(tmp_path):
    with (tmp_path / "other").open("w") as other, pytest.raises(FileNotFoundError):
        open_shared_file(SharedFile(os.getpid(), other.fileno(), "fleet-result-0"))


def test_another_node_gets_the_bytes_at_the_pace_of_its_credit(rig):
    stream = rig.add(is_local=False, size=(4096, 4096))
    rig.step()
    rig.wait(0)
    rendered, *parts = rig.pieces(stream)[2:]
    assert (rendered.shared, stream.credit) == (None, 0) and sum(len(part.data) for part in parts) <= 8 * 2**20
    rig.wait(FETCH_SECONDS + 1)
    assert stream.ended and rig.runner.idle
