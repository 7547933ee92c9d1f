import random

import pytest

from fleet.supervisor.core.hangs import ProcStat
from fleet.supervisor.core.process_table import build_process_table
from fleet.supervisor.core.slots import Kill, Phase, Send, Terminate
from ipc.child import Drain, Reconfigure
from tests.support.fake_processes import CRASHED, DRAIN_TIMEOUT, FINISHED, HANG_TIMEOUT, KILLED, World, engine


def test_an_unasked_exit_is_restarted_at_once_and_then_with_growing_waits():
    world, waits = World.running(generators=1), []
    for _ in range(10):
        since = world.now
        world.exit("generator-0", FINISHED)
        while not world.spawned():
            assert ("generator-0", "backoff") in world.states()
            world.step(0.25)
        waits.append(world.now - since)
    assert waits == [0, 0.25, 0.5, 1, 2, 4, 8, 16, 30, 30]
    assert world.core.failure is None

    world.ready("generator-0")
    world.step(10)
    world.exit("generator-0", CRASHED)
    assert world.spawned() == ["generator-0"]
    row = next(info for info in build_process_table(world.core, ()).processes if info.role == "generator")
    assert (row.restarts, row.detail, row.last_output) == (11, CRASHED.cause, CRASHED.output)


def test_a_first_start_fails_on_the_childs_own_error_but_survives_a_kill():
    world = World()
    world.exit("frontend-0", KILLED)
    assert world.core.failure is None and world.spawned() == ["frontend-0"]
    world.exit("frontend-1", CRASHED)
    assert world.core.failure == "frontend-1 exited with code 1\n  Traceback\n  ValueError: no"
    assert not world.step(60)


def test_a_child_that_is_killed_at_every_start_cannot_boot():
    world = World(generators=1)
    for _ in range(3):
        world.step(1)
        world.exit("generator-0", KILLED)
    assert world.core.failure == "generator-0 was killed by SIGKILL"


def test_a_reload_drains_each_frontend_only_once_its_successor_is_ready():
    world = World.running(generators=1)
    old = world["frontend-0"]
    world.want(generators=1, reload=1, policy=b"new")
    assert world.spawned() == ["frontend-0", "frontend-1"]
    assert [action for action in world.actions if isinstance(action, Send)] == [
        Send(world["coordinator"], Reconfigure(b"new"))
    ]
    assert world["frontend-0"].shard != old.shard
    assert world.ready("frontend-0") == [Send(old, Drain(DRAIN_TIMEOUT, replaced=True))]
    assert world.core.pending_slots
    world.ready("frontend-1")
    assert not world.core.pending_slots
    assert not world.step(DRAIN_TIMEOUT)
    assert Kill(old) in world.step(5)


def test_going_back_after_a_failed_reload_keeps_the_old_frontends():
    world = World.running()
    old = world.core.processes()
    world.want(reload=1, code="b")
    world.core.on_cannot_boot(world["frontend-0"], "no key")
    world.exit("frontend-0", CRASHED)
    assert world.core.failure == "frontend-0 cannot start: no key"
    world.want(rollback_on_failure=False)
    world.settle()
    assert world.core.processes() == old


def test_a_further_reload_waits_for_free_process_ids_but_a_crash_does_not():
    world = World.running(frontends=31)
    world.want(frontends=31, reload=1)
    assert len(world.spawned()) == 31
    world.ready(*world.spawned())
    world.want(frontends=31, reload=2)
    assert world.spawned() == ["frontend-0"]
    world.exit("frontend-30", KILLED)
    assert world.spawned() == ["frontend-30"]
    assert sorted(process.shard for process in world.core.processes()) == list(range(64))
    world.settle()


def test_scaling_down_hands_the_spare_listeners_over_first():
    world = World.running(frontends=4)
    untouched = world["frontend-1"]
    world.want(frontends=3)
    assert world.spawned() == ["frontend-0"] and not world.did(Send)
    assert world["frontend-0"].spec.sockets == (0, 3)
    world.ready("frontend-0")
    assert world.did(Send) == ["frontend-0", "frontend-3"]
    world.settle()
    assert world["frontend-1"] is untouched


def test_a_frontend_in_a_crash_loop_lends_its_listener_until_it_recovers():
    world = World.running()
    for _ in range(4):
        world.step(3)
        world.exit("frontend-1", CRASHED)
    assert not world.core.accepting
    world.ready("frontend-0")
    assert world["frontend-0"].spec.sockets == (0, 1) and world.core.accepting
    world.settle()
    world.step(10)
    world.settle()
    assert world["frontend-0"].spec.sockets == (0,)


def test_new_code_reaches_the_coordinator_and_proxy_after_the_frontends_and_spares_generators():
    world = World.running(generators=1)
    generator = world["generator-0"]
    world.want(generators=1, code="b")
    assert not world.did(Send)
    world.ready("frontend-0", "frontend-1")
    assert {"coordinator", "proxy"} <= set(world.did(Send)) and not world.spawned()
    world.settle()
    assert world["generator-0"] is generator and world["proxy"].spec.digest == "b"


def test_engines_roll_one_at_a_time_each_after_its_last_request():
    world = World.running(engines=[engine(0), engine(1)])
    assert not world.want(engines=[engine(0, "b"), engine(1, "b")])
    assert build_process_table(world.core, ()).worker_states == {"engine-0": "draining", "engine-1": "ready"}
    world.core.on_drained(["engine-0"])
    world.step()
    assert world.did(Terminate) == ["engine-0"]
    world.exit("engine-0")
    assert world.spawned() == ["engine-0"] and world["engine-1"].phase is Phase.READY
    world.ready("engine-0")
    assert world["engine-1"].phase is Phase.READY
    world.step(1)
    assert world["engine-1"].phase is Phase.DRAINING
    world.step(DRAIN_TIMEOUT)
    assert world.did(Terminate) == ["engine-1"]


def test_a_removed_engine_serves_until_its_replacement_is_ready_unless_that_needs_its_device():
    world = World.running(engines=[engine(0, devices=[0]), engine(1, devices=[1])])
    world.want(engines=[engine(2, devices=[1]), engine(3, devices=[3])])
    assert world.spawned() == ["engine-3"]
    assert (world["engine-0"].phase, world["engine-1"].phase) == (Phase.READY, Phase.DRAINING)
    world.settle()
    assert [name for name, _ in world.states() if "engine" in name] == ["engine-2", "engine-3"]


def test_a_stop_goes_in_stages_and_repairs_what_draining_requests_need():
    world = World.running(generators=1)
    world.core.stop(world.now)
    assert world.step() == [Send(world[name], Drain(DRAIN_TIMEOUT)) for name in ("frontend-0", "frontend-1")]
    world.exit("generator-0", KILLED)
    assert world.spawned() == ["generator-0"]
    world.ready("generator-0")
    world.exit("frontend-0")
    world.exit("frontend-1")
    assert world.did(Send) == ["generator-0"]
    world.exit("generator-0")
    assert sorted(world.did(Send)) == ["coordinator", "proxy"]
    world.exit("proxy")
    world.exit("coordinator")
    assert world.core.finished


def test_a_stop_at_once_kills_everything_and_restarts_nothing():
    world = World.running(generators=1)
    world.core.stop(world.now, at_once=True)
    world.step()
    assert len(world.did(Kill)) == 5
    assert not world.exit("generator-0", KILLED)


def seconds_until_killed(world, name, state, cpu_share, limit=1000):
    process, started = world[name], world.now
    while world.now - started < limit:
        world.core.on_proc_stat(process, ProcStat(state, world.now * cpu_share), world.now)
        if Kill(process) in world.step():
            return world.now - started
        world.now += 1
    return None


@pytest.mark.parametrize(
    ("name", "state", "cpu_share", "expected"),
    [
        ("frontend-0", "stopped", 0, HANG_TIMEOUT),
        ("frontend-0", "sleeping", 0, HANG_TIMEOUT),  # a deadlock
        ("frontend-0", "runnable", 1, HANG_TIMEOUT),  # a stuck loop
        ("frontend-0", "runnable", 0.02, 50 * HANG_TIMEOUT),  # starved of the CPU
        ("frontend-0", "disk", 0, 10 * HANG_TIMEOUT),
        ("generator-0", "runnable", 4, 6 * HANG_TIMEOUT),  # a long step
        ("generator-0", "stopped", 0, HANG_TIMEOUT),
        ("engine-0", "stopped", 0, HANG_TIMEOUT),
        ("engine-0", "sleeping", 0, 60),
    ],
)
def test_silence_is_weighed_by_what_the_process_could_have_done(name, state, cpu_share, expected):
    world = World.running(generators=1, engines=[engine(0)])
    assert seconds_until_killed(world, name, state, cpu_share) == pytest.approx(expected, abs=2)


def test_a_slow_start_is_left_alone_while_it_reports_progress():
    world = World(generators=1)
    assert seconds_until_killed(world, "generator-0", "sleeping", 0, limit=100) is None
    world.core.on_progress(world["generator-0"], "converting", world.now)
    assert seconds_until_killed(world, "generator-0", "sleeping", 0) == 120


@pytest.mark.parametrize("seed", range(60))
def test_any_storm_keeps_the_invariants_and_ends_on_the_last_plan(seed):
    rng, world = random.Random(seed), World.running(generators=1)
    core, wanted = world.core, {"generators": 1}
    for turn in range(150):
        process, roll = rng.choice(core.processes()), rng.random()
        served = {fd for p in world.in_phase(Phase.READY, "frontend") for fd in p.spec.sockets}
        if roll < 0.1:
            devices = rng.sample(range(4), 4)
            engines = [engine(index, f"{devices[index]}", [devices[index]]) for index in range(rng.randrange(4))]
            wanted = {"frontends": rng.choice([1, 2, 3, 5, 31]), "generators": rng.randrange(3), "engines": engines}
            wanted |= {"reload": turn * rng.randrange(2), "code": rng.choice("aab"), "model": rng.choice("aab")}
            world.want(rollback_on_failure=False, **wanted)
        elif roll < 0.2:
            served = set()
            world.exit(process, rng.choice([KILLED, CRASHED]))
        else:
            for process in rng.sample(core.processes(), (len(core.processes()) + 1) // 2):
                if process in world.told_to_exit:
                    core.on_exit(process, FINISHED, world.now)
                else:
                    core.on_ready(process, world.now)
            core.on_drained([p.spec.name for p in world.in_phase(Phase.DRAINING) if rng.random() < 0.5])
            world.step(rng.random())
        assert served <= {fd for p in world.in_phase(Phase.READY, "frontend") for fd in p.spec.sockets}
        shards = [p.shard for p in core.processes() if p.shard is not None]
        assert len(shards) == len(set(shards))
        assert all((p.shard < 64) == (p.spec.role in ("frontend", "coordinator")) for p in core.processes() if p.shard)
        claims = [claim for p in core.processes("engine") for claim in p.spec.resources]
        assert len(claims) == len(set(claims))
        assert all(len(slot.processes) <= 1 for slot in core.slots.values() if slot.spec.role != "frontend")
    world.settle()
    fresh = World.running(**wanted)
    assert sorted((p.spec.name, p.spec.digest) for p in core.processes()) == sorted(
        (p.spec.name, p.spec.digest) for p in fresh.core.processes()
    )
    assert core.accepting
    core.stop(world.now)
    world.settle()
    assert core.finished
