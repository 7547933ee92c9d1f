import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ipc.wire import FrameReader, WireError, frame


@settings(derandomize=True)
@given(st.lists(st.binary(max_size=40), max_size=8), st.integers(1, 30))
def test_frames_survive_any_cutting(messages, size):
    data, reader = b"".join(map(frame, messages)), FrameReader(bytes)
    assert [each for start in range(0, len(data), size) for each in reader.feed(data[start : start + size])] == messages


def test_a_frame_over_the_bound_is_refused_before_it_is_buffered():
    with pytest.raises(WireError, match="over the limit"):
        FrameReader(bytes, max_bytes=100).feed(frame(bytes(200))[:4])


def test_a_frame_of_another_type_is_refused():
    with pytest.raises(WireError, match="Expected `int`"):
        FrameReader(int).feed(frame("text"))
