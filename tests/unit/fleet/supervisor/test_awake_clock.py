"""The supervisor's clock across a suspension of the whole fleet."""

import time

import pytest

from fleet.supervisor.core.hangs import HangDetector, ProcStat
from fleet.supervisor.system.awake_clock import AwakeClock
from ipc.child import HEARTBEAT_SECONDS

SHORTEST_HANG_TIMEOUT = 2


@pytest.mark.parametrize("suspension", [1.1, 2.5, 3600])
def test_a_child_that_wakes_after_the_supervisor_is_not_taken_for_hung(monkeypatch, suspension):
    readings = iter([0, HEARTBEAT_SECONDS, HEARTBEAT_SECONDS + suspension])
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: next(readings))
        clock = AwakeClock()
        before = clock()
        after = clock()
    assert before == HEARTBEAT_SECONDS < after

    detector = HangDetector(since=0)
    detector.observe(ProcStat("stopped", 0), after)
    assert detector.stopped < SHORTEST_HANG_TIMEOUT
