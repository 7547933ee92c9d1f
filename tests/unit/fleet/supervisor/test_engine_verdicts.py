"""What the reconciler does with the coordinator's verdicts on an engine, on a fake clock."""

import pytest

from fleet.supervisor.core.hangs import ProcStat
from ipc.child import EngineVerdict
from tests.support.fake_processes import HANG_TIMEOUT, KILLED, World, engine

LIVENESS_TIMEOUT = engine(0).silence_timeout


def world_with_verdict(state):
    world = World.running(engines=[engine(0)])
    world.core.on_heartbeat(world["engine-0"], world.now)
    world.core.on_verdicts([EngineVerdict(world["engine-0"].spawn_serial, state)])
    return world


def seconds_until_killed(world, passes_probes):
    process = world["engine-0"]
    for seconds in range(1000):
        if process.killed:
            return seconds
        world.step(1)
        if passes_probes:
            world.core.on_heartbeat(process, world.now)
        world.core.on_proc_stat(process, ProcStat("sleeping", 0), world.now)
    return None


@pytest.mark.parametrize(
    ("state", "passes_probes", "seconds"),
    [("busy", False, None), ("hung", True, LIVENESS_TIMEOUT), ("stopped", True, HANG_TIMEOUT), ("broken", True, 0)],
)
def test_a_verdict_overrules_the_supervisors_own_probes(state, passes_probes, seconds):
    assert seconds_until_killed(world_with_verdict(state), passes_probes) == seconds


def test_a_verdict_does_not_touch_the_engines_successor():
    world = world_with_verdict("hung")
    world.exit("engine-0", KILLED)
    world.settle()
    assert seconds_until_killed(world, passes_probes=True) is None


def test_a_verdict_ends_with_its_coordinator():
    world = world_with_verdict("busy")
    world.exit("coordinator", KILLED)
    assert seconds_until_killed(world, passes_probes=False) == LIVENESS_TIMEOUT
