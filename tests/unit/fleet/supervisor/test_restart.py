import pytest

from fleet.supervisor.core.slots import Phase
from fleet.supervisor.model_commands import CommandError
from fleet.supervisor.process_commands import ProcessCommands
from tests.support.scaled_world import STEP, ScaledWorld, entry


@pytest.fixture
def world():
    three = entry("three", models=["org/model"], min_replicas=3, max_replicas=3)
    world = ScaledWorld(three, entry("one", min_replicas=1), entry("rare", engine="vllm", sleep=True, idle_timeout=5))
    world.run(5)
    return world


def restart(world, name):
    return ProcessCommands(world.scaler, world.core, lambda process: None).restart(name)


def serials(world):
    return {name: [each.spawn_serial for each in slot.processes] for name, slot in world.core.slots.items()}


def changed(world, before):
    return sorted(name for name, now in serials(world).items() if now != before[name])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("three-1", ["three-1"]),
        ("three", ["three-0", "three-1", "three-2"]),
        ("org/model", ["three-0", "three-1", "three-2"]),
        ("engine", ["one-0", "three-0", "three-1", "three-2"]),
        ("frontend", ["frontend-0"]),
        ("coordinator", ["coordinator"]),
    ],
)
def test_a_name_restarts_just_its_processes_one_at_a_time(world, name, expected):
    before = serials(world)
    is_done = restart(world, name)
    world.run_until(lambda: is_done() or len(world.ready()) < 3 or not world.core.accepting)
    assert is_done() and len(world.ready()) == 4
    world.run(30)
    assert changed(world, before) == expected
    assert not world.core.pending_slots and not any(slot.restarts for slot in world.core.slots.values())


def test_two_commands_at_once_still_take_turns(world):
    commands = [restart(world, "three-0"), restart(world, "three-1")]
    world.run_until(lambda: all(is_done() for is_done in commands) or len(world.ready()) < 3)
    assert len(world.ready()) == 4


def test_an_only_replica_drains_first_and_its_model_is_loading_meanwhile(world):
    world.holds_requests.add("one-0")
    is_done = restart(world, "one")
    world.run(10)
    assert world.starts["one"] == 1 and world.state("one") == "loading" and not is_done()
    world.holds_requests.clear()
    world.run_until(lambda: world.state("one") != "loading")
    assert is_done() and world.state("one") == "ready"


def test_a_replica_that_cannot_start_ends_the_restart_and_is_no_failed_reload(world):
    world.fails = lambda process: True
    is_done = restart(world, "three")
    with pytest.raises(CommandError, match=r"(?s)three-0 exited with code 1.*ValueError"):
        world.run_until(is_done)
    world.run(60)
    assert world.ready() == ["one-0", "three-1", "three-2"]
    assert not (world.core.failure or world.core.pending_slots)

    world.fails = lambda process: False
    assert world.run_until(restart(world, "three-0")) <= world.start_seconds + 3 * STEP


def test_a_frontend_whose_successor_fails_serves_on(world):
    before = serials(world)
    world.fails = lambda process: True
    with pytest.raises(CommandError, match="frontend-0 exited"):
        world.run_until(restart(world, "frontend-0"))
    world.fails = lambda process: False
    world.run(30)
    assert serials(world) == before and world.core.accepting and not world.core.pending_slots


def test_a_sleeping_replica_is_stopped(world):
    world.use("rare")
    world.run_until(lambda: any(process.phase is Phase.ASLEEP for process in world.core.processes()))
    world.run_until(restart(world, "rare"))
    world.run(1)
    assert world.state("rare") == "unloaded"


def test_a_replica_that_is_removed_meanwhile_ends_the_wait(world):
    is_done = restart(world, "three")
    world.run(1)
    world.reload(entry("one", min_replicas=1))
    world.run_until(is_done, limit=30)
    assert world.ready() == ["one-0"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("thre-1", "did you mean three-1"),
        ("rare", "not running"),
        ("three-7", "not running"),
        ("supervisor", "upgrade"),
    ],
)
def test_what_cannot_be_restarted_is_refused(world, name, cause):
    with pytest.raises(CommandError, match=cause):
        restart(world, name)
