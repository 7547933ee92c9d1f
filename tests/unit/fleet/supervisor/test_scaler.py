"""Which replicas run. `ScaledWorld` also checks the memory budget and the devices at every start."""

import contextlib
import random
from functools import partial

import pytest

from fleet.schema.tree import SettingsError
from fleet.supervisor.model_commands import CommandError
from fleet.supervisor.planner import plan as planner
from ipc.replicas import GroupStatus
from tests.support.fake_processes import CRASHED
from tests.support.scaled_world import ScaledWorld, entry


@pytest.fixture(autouse=True)
def steady_code(monkeypatch):
    monkeypatch.setattr(planner, "code_fingerprint", lambda: "code")


def test_a_model_stops_idle_timeout_after_its_last_request_however_long_it_took_to_load():
    world = ScaledWorld(entry("a", idle_timeout=10), start_seconds=60)
    assert world.state("a") == "unloaded"
    world.use("a")
    assert world.run_until(lambda: not world.ready()) == pytest.approx(10, abs=0.5)
    assert world.starts["a"] == 1


def test_only_as_many_idle_models_give_way_as_it_takes():
    sizes = {"small": "1G", "large": "4G", "recent": "1G", "new": "4G"}
    world = ScaledWorld(*(entry(name, memory=size) for name, size in sizes.items()), memory_budget="6G")
    for name in sizes:
        world.use(name)
        world.run(5)
    assert world.ready() == ["new-0", "recent-0", "small-0"]


def test_an_evicted_replica_drains_for_as_long_as_its_requests_run():
    world = ScaledWorld(entry("a", devices=[0]), entry("b", devices=[0]), drain_timeout=5)
    world.use("a")
    world.holds_requests.add("a-0")
    world.busy.add("b")
    world.run(600)
    assert (world.state("b"), world.starts["b"]) == ("loading", 0)
    assert not world.core.pending_slots
    world.holds_requests.clear()
    world.run_until(lambda: world.ready() == ["b-0"], 5)


@pytest.mark.parametrize("start_seconds", [1, 10])
def test_busy_models_take_turns_that_are_long_beside_their_starts(start_seconds):
    world = ScaledWorld(*(entry(name, memory="1G") for name in "abc"), memory_budget="1G", start_seconds=start_seconds)
    world.busy |= {"a", "b", "c"}
    seconds = 50 * start_seconds
    world.run(seconds)
    assert world.served_seconds.total() > 0.65 * seconds
    assert max(world.starts[name] for name in "abc") - min(world.starts[name] for name in "abc") <= 1


@pytest.mark.parametrize("seed", range(8))
def test_no_model_starves_whatever_the_sizes_and_the_traffic(seed):
    rng = random.Random(seed)
    entries = [
        entry(name, memory=f"{rng.randint(1, 6)}G", max_replicas=2, **rng.choice([{}, {"devices": [0, 1]}]))
        for name in "abcde"
    ]
    world = ScaledWorld(*entries, memory_budget="6G")
    for _ in range(8):
        world.busy |= set(rng.sample("abcde", 2))
        world.overloaded = set(rng.sample(sorted(world.busy), 1))
        world.run(rng.uniform(5, 30))
        world.busy -= {name for name in world.busy if world.state(name) == "ready" and rng.random() < 0.5}
    # Each of the other four may start and have a turn first.
    assert max(world.longest_wait.values()) <= 4 * (2 + 6 + 1) + 3


def test_a_replica_takes_a_free_device_before_it_evicts_and_gives_up_an_extra_one_first():
    shared = {"devices": [0, 1], "max_replicas": 2}
    world = ScaledWorld(entry("a", **shared), entry("b", **shared))
    world.use("a")
    world.use("b")
    assert world.ready() == ["a-0", "b-1"]
    world.busy.add("a")
    world.overloaded.add("a")
    assert world.run_until(lambda: world.ready() == ["a-0", "a-1"]) > 30  # b has then long been idle.
    world.cache_worth = {"a-0": 10, "a-1": 5000}
    world.use("b")
    assert world.ready() == ["a-1", "b-0"]


def test_the_replica_whose_cache_is_worth_least_leaves():
    world = ScaledWorld(entry("a", min_replicas=1, max_replicas=3, idle_timeout=20))
    world.busy.add("a")
    world.overloaded.add("a")
    world.run_until(lambda: len(world.ready()) == 3)
    world.overloaded.clear()
    world.cache_worth = {"a-0": 10, "a-1": 5000, "a-2": 900}
    assert world.run_until(lambda: len(world.ready()) < 3) >= 20
    assert world.ready() == ["a-1"]


def test_a_failing_model_gives_its_room_back_and_is_tried_at_growing_intervals():
    world = ScaledWorld(entry("bad", memory="1G"), entry("good", memory="1G"), memory_budget="1G")
    world.fails = lambda process: process.spec.group == "bad"
    world.busy.add("bad")
    pauses = []
    for _ in range(4):
        world.run_until(lambda: world.state("bad") == "failed")
        pauses.append(world.run_until(lambda: world.state("bad") != "failed"))
    assert pauses == [5, 10, 20, 40]
    world.use("good")
    assert world.core.failure is None


def test_a_successor_that_fails_beside_the_old_replica_is_tried_again_in_its_place():
    fixed = {"min_replicas": 1}
    world = ScaledWorld(entry("a", **fixed))
    world.run(5)
    world.fails = lambda process: process.spec.role == "engine" and len(world.core.processes("engine")) > 1
    world.reload(entry("a", env={"NEW": "1"}, **fixed))
    world.run_until(lambda: not world.core.pending_slots)
    (process,) = world.core.processes("engine")
    assert (process.spec.name, process.spec.command.env, world.core.failure) == ("a-0", {"NEW": "1"}, None)


def test_a_reload_keeps_loaded_models_and_a_smaller_budget_keeps_the_most_recently_used():
    entries = [entry(name, memory="1G") for name in "abc"]
    world = ScaledWorld(*entries, memory_budget="3G")
    for name in "bca":
        world.use(name)
    world.reload(*entries, entry("d"), memory_budget="3G")
    world.run(5)
    assert (world.ready(), world.starts["a"]) == (["a-0", "b-0", "c-0"], 1)

    world.reload(*entries, memory_budget="2G")
    world.run(5)
    assert world.ready() == ["a-0", "c-0"]


def test_at_most_four_engines_sleep_and_one_that_cannot_is_stopped():
    world = ScaledWorld(*(entry(name, engine="vllm", sleep=True, devices=[0]) for name in "abcdef"))
    for name in "abcdef":
        world.use(name)
    assert [world.state(name) for name in "abcdef"] == ["unloaded", *["sleeping"] * 4, "ready"]
    world.call_error = lambda call: "404" if call.process.spec.group in "cf" and "sleep" in call.route else ""
    world.use("b")
    assert (world.starts["b"], world.state("f")) == (1, "unloaded")
    world.call_error = lambda call: "500" if "wake" in call.route else ""
    world.use("d")
    assert world.starts["d"] == 2


def test_an_adapter_is_loaded_while_it_is_used_and_its_failure_is_its_own():
    adapters = {"sql": "org/sql", "broken": "org/broken"}
    world = ScaledWorld(entry("a", engine="vllm", min_replicas=1, adapters=adapters, idle_timeout=10))
    world.call_error = lambda call: "400" if call.adapter == "broken" else ""
    world.busy |= {"sql", "broken"}
    world.run(4)
    states = {name: status.state for name, status in world.scaler.sets["a"].status.adapters.items()}
    assert (states, world.state("a")) == ({"sql": "ready", "broken": "failed"}, "ready")
    world.busy.remove("broken")
    world.run(30)
    assert ("/v1/unload_lora_adapter", "sql") not in world.calls
    world.busy.clear()
    assert 10 <= world.run_until(lambda: ("/v1/unload_lora_adapter", "sql") in world.calls) <= 12


@pytest.mark.parametrize(
    ("peer", "starts"),
    [
        ({"node": -1, "spare": 1, "has_room": True}, 0),  # It goes first.
        ({"node": 1, "spare": 1, "has_room": True}, 1),
        ({"node": -1, "spare": 1, "has_room": False}, 1),  # It would have to evict a model.
        ({"node": 1, "replicas": 1, "state": "loading"}, 0),
        ({"node": -1, "replicas": 1, "state": "failed"}, 1),
    ],
)
def test_a_node_loads_a_model_only_if_no_other_node_will(peer, starts):
    world = ScaledWorld(entry("a"))
    world.peers = (GroupStatus(name="a", models=("a",), **peer),)
    world.busy.add("a")
    world.run(5)
    assert world.starts["a"] == starts


def test_a_scaled_count_must_fit_and_holds_until_the_settings_change_it():
    def entries(count):
        return entry("a", memory="1G", min_replicas=count), entry("b", memory="1G")

    world = ScaledWorld(*entries(1), memory_budget="3G")
    commands = world.commands
    with pytest.raises(CommandError, match="do not fit within memory_budget, 3GiB"):
        commands.scale({"a": 4})
    world.use("b")
    has_scaled = commands.scale({"a": 3})
    world.run(1)
    world.run_until(has_scaled)
    world.reload(*entries(1), memory_budget="3G")
    world.busy.add("b")
    world.run(2)
    assert (world.ready(), world.state("b")) == (["a-0", "a-1", "a-2"], "failed")
    world.reload(*entries(2), memory_budget="3G")
    world.run(10)
    assert world.ready() == ["a-0", "a-1", "b-0"]


def test_a_scaled_count_gives_way_to_the_minimums_of_new_settings():
    entries = entry("a", memory="1G", min_replicas=1), entry("b", memory="1G", min_replicas=1)
    world = ScaledWorld(*entries, memory_budget="3G")
    world.commands.scale({"a": 2})
    world.run(5)
    world.reload(*entries, memory_budget="2G")
    world.run(5)
    assert world.ready() == ["a-0", "b-0"]


def test_a_model_that_keeps_crashing_has_no_longer_a_turn():
    world = ScaledWorld(entry("a", devices=[0]), entry("b", devices=[0]), start_seconds=10)
    world.use("a")
    world.busy |= {"a", "b"}
    for _ in range(3):
        world.run(15)
        for process in world.core.slots["a-0"].processes if "a-0" in world.ready() else ():
            world.core.on_exit(process, CRASHED, world.now)
    assert world.starts["b"] == 1


def test_a_reload_that_evicts_a_model_cuts_none_of_its_requests():
    world = ScaledWorld(entry("a", memory="1G"), memory_budget="2G", drain_timeout=1)
    world.use("a")
    world.holds_requests.add("a-0")
    world.reload(entry("a", memory="1G"), entry("c", memory="1G"), memory_budget="2G", drain_timeout=1)
    world.use("c")
    entries = entry("a", memory="1G"), entry("c", memory="1G"), entry("b", memory="1G", min_replicas=1)
    world.reload(*entries, memory_budget="2G", drain_timeout=1)
    world.run(30)
    world.holds_requests.clear()
    world.run_until(lambda: world.ready() == ["b-0", "c-0"], 10)


@pytest.mark.parametrize(("env", "name"), [({}, "a-1"), ({"CUDA_VISIBLE_DEVICES": "{replica}"}, "a-0")])
def test_a_successor_moves_only_if_its_number_does_not_matter(env, name):
    world = ScaledWorld(entry("a", min_replicas=1, env=env))
    world.run(5)
    world.reload(entry("a", min_replicas=1, env={"NEW": "1", **env}))
    world.run(10)
    assert world.ready() == [name]


def test_a_model_that_no_request_could_load_again_is_not_unloaded():
    world = ScaledWorld({"name": "a", "command": ["sh", "{port}"]})
    with pytest.raises(CommandError, match="fleetctl scale a=0"):
        world.commands.unload("a")


def random_entry(rng, name):
    least, most = rng.choice([(0, 1), (0, 1), (0, 2), (1, 1), (1, 2), (2, 2)])
    keys = {"min_replicas": least, "max_replicas": most, "idle_timeout": rng.choice([3, 300])}
    keys |= {"memory": f"{rng.randint(1, 3)}G", "env": {"VERSION": rng.choice(["1", "1", "2", "bad"])}}
    if rng.random() < 0.3:
        keys["devices"] = [f"{name}{device}" if least == most else device for device in rng.sample(range(3), most)]
    if rng.random() < 0.5:
        keys |= {"engine": "vllm", "sleep": True, "adapters": {f"{name}x": "org/x"}}
    return entry(name, **keys)


@pytest.mark.parametrize("seed", range(12))
def test_after_any_reloads_commands_and_kills_every_change_and_command_has_its_answer(seed):
    rng = random.Random(seed)
    entries = {name: entry(name) for name in "abc"}
    world = ScaledWorld(*entries.values())
    world.fails = lambda process: bool(process.spec.command) and process.spec.command.env.get("VERSION") == "bad"
    commands = world.commands
    unanswered = []
    for _ in range(25):
        name = rng.choice("abc")
        model = rng.choice([name] * 5 + [f"{name}x"])
        roll = rng.random()
        if roll < 0.35:
            world.busy ^= {model}
            world.overloaded = {rng.choice("abc")}
        elif roll < 0.6:
            changed = entries | {name: random_entry(rng, name)}
            with contextlib.suppress(SettingsError):
                world.reload(*changed.values(), memory_budget=f"{rng.choice([4, 6, 8])}G")
                entries = changed
        elif roll < 0.85:
            choices = (
                (commands.load, model, world.now),
                (commands.unload, model),
                (commands.scale, {name: rng.randrange(3)}),
            )
            unanswered.append(True)
            commands.run(partial(*rng.choice(choices)), lambda error: unanswered.pop())
        elif engines := world.core.processes("engine"):
            world.core.on_exit(rng.choice(engines), CRASHED, world.now)
        world.run(rng.choice([0.25, 1, 3, 8]))
    world.run(70)
    assert not (world.unfinished or unanswered)
    assert all(len(replicas.placed) >= replicas.least for replicas in world.scaler.sets.values())
