"""The state that outlasts a supervisor's code: that it is complete, and that the format of each release is read."""

import random
from pathlib import Path

import msgspec
import pytest

from fleet.supervisor import handover
from fleet.supervisor.core.process_table import build_process_table
from fleet.supervisor.core.reconcile import Reconciler
from fleet.supervisor.core.scaler import Scaler
from fleet.supervisor.errors import StartError
from fleet.supervisor.model_commands import ModelCommands
from tests.support.scaled_world import ScaledWorld, entry

SAMPLES = sorted(Path(__file__).with_name("handovers").glob("format-*.msgpack"))
MODELS = ("a", "b", "c")


def through_bytes(value):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(value), type=type(value))


def hand_over(world):
    core = Reconciler()
    scaler = Scaler(core)
    core.restore(through_bytes(world.core.snapshot()))
    scaler.restore(through_bytes(world.scaler.snapshot()))
    scaler.set_plan(through_bytes(world._plan), [0], world.now, rollback_on_failure=False)
    exiting = {process.spawn_serial for process in world._exiting}
    world._exiting = [process for process in core.processes() if process.spawn_serial in exiting]
    world.core = core
    world.scaler = scaler
    world.commands = ModelCommands(scaler, core)


def view(world):
    table = build_process_table(world.core, (), world.scaler.statuses)
    return sorted((row.name, row.state, row.restarts) for row in table.processes), table.groups, world.calls


@pytest.mark.parametrize("seed", range(2))
def test_a_supervisor_that_takes_over_decides_as_the_old_one_would_have(seed):
    sleeper = {"engine": "vllm", "sleep": True, "adapters": {"tuned": "org/tuned"}}
    entries = [
        entry("a", max_replicas=3, idle_timeout=8, memory="1GiB"),
        entry("b", max_replicas=1, idle_timeout=8, memory="2GiB", **sleeper),
        entry("c", max_replicas=2, idle_timeout=8, memory="1GiB"),
    ]
    undisturbed, upgraded = worlds = [ScaledWorld(*entries, memory_budget="3GiB") for _ in range(2)]
    rng = random.Random(seed)
    for _ in range(60):
        busy = set(rng.sample([*MODELS, "tuned"], rng.randrange(3)))
        overloaded = set(rng.sample(MODELS, 1))
        failing = rng.choice([None, None, "c"])
        seconds = rng.choice([0.25, 1, 3, 7])
        hand_over(upgraded)
        undisturbed.scaler.set_plan(undisturbed._plan, [0], undisturbed.now)  # It breaks ties by the plan's order.
        for world in worlds:
            world.busy = busy
            world.overloaded = overloaded
            world.fails = lambda process, failing=failing: process.spec.group == failing
            world.run(seconds)
        assert view(upgraded) == view(undisturbed)
    assert len(upgraded.starts) > len(MODELS)


def leaves(value, path=()):
    """A list may stand for a set, so the positions of its plain values do not count."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from leaves(inner, (*path, key))
    elif isinstance(value, list):
        for index, inner in enumerate(value):
            yield from leaves(inner, (*path, index) if isinstance(inner, dict | list) else path)
    else:
        yield path, value


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.stem)
def test_nothing_in_a_released_format_is_dropped(sample):
    """A sample is what a running supervisor wrote. `python -m tests.support.handover_sample` makes one."""
    content = sample.read_bytes()
    read = msgspec.msgpack.encode(handover.decode(content))
    assert set(leaves(msgspec.msgpack.decode(content))) - set(leaves(msgspec.msgpack.decode(read))) == set()


def test_the_present_format_has_a_sample():
    assert f"format-{handover.FORMAT}" in [sample.stem for sample in SAMPLES]


@pytest.mark.parametrize(
    ("state", "cause"),
    [({"format": 99}, "it has format 99"), ({"format": 1}, "missing required field"), ([], "Expected `object`")],
)
def test_a_state_that_cannot_be_read_is_refused_with_the_cause(state, cause):
    with pytest.raises(StartError, match=cause):
        handover.decode(msgspec.msgpack.encode(state))
