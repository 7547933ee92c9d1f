"""A real generator behind a real proxy."""

import signal

import msgspec
import psutil
import pytest
import zmq

from fleet.generator.engines.sim import continuation
from ipc import metrics
from ipc.child import EXIT_CANNOT_BOOT, CannotBoot, Drain, Heartbeat, Leaving, Progress, Ready
from ipc.generation.messages import End
from ipc.routing_key import namespace, token_hashes
from tests.support.custom_engines import POISON, SLOW, STUCK
from tests.support.engine_conformance import prompt_of
from tests.support.generator_process import Rig

COUNTING = "tests.support.custom_engines:Counting"
ENDLESS = 100_000


@pytest.fixture(scope="module")
def rig(tmp_path_factory, model):
    with Rig(tmp_path_factory.mktemp("run"), model) as rig:
        rig.start("generator-0", engine_options={"decode_tokens_per_second": 2000})
        yield rig


def exit_code(rig, process):
    rig.until(lambda: process.popen.poll() is not None, "the generator to exit")
    return process.popen.returncode


def test_cancelled_streams_leave_the_batch_while_others_go_on(rig, model):
    replies = [rig.submit("generator-0", prompt_of(20, seed), ENDLESS) for seed in range(200)]
    rig.until(lambda: rig.metric(metrics.BATCH_SIZE, "generator-0") == 200)
    for reply in replies[1:]:
        rig.cancel(reply)
    rig.until(lambda: rig.metric(metrics.BATCH_SIZE, "generator-0") == 1)
    rig.cancel(replies[0])
    rig.finish(*replies)
    assert {reply.end for reply in replies} == {End.CANCELLED}
    assert replies[0].tokens == continuation(model, prompt_of(20, 0), len(replies[0].tokens))
    rig.until(lambda: rig.metric(metrics.BATCH_SIZE, "generator-0") == 0)


def test_a_stream_waits_for_credit_and_the_generator_sleeps_meanwhile(rig, model):
    paused = rig.submit("generator-0", [7], 20, credit=5)
    assert rig.generate("generator-0", [8], 50).end == End.LENGTH
    assert len(paused.tokens) == 5

    process = rig.processes["generator-0"]
    meter, beats = psutil.Process(process.popen.pid), len(process.said(Heartbeat))
    wakes, cpu = meter.num_ctx_switches().voluntary, sum(meter.cpu_times()[:2])
    rig.until(lambda: len(process.said(Heartbeat)) > beats + 1)
    assert meter.num_ctx_switches().voluntary - wakes < 20 and sum(meter.cpu_times()[:2]) - cpu < 0.3

    rig.credit(paused, 100)
    assert rig.finish(paused).tokens == continuation(model, [7], 20)


def test_cache_events_carry_routing_s_hashes_and_can_be_replayed(rig):
    def stored(frames):
        events = msgspec.msgpack.decode(frames[-1])[1]
        return [block for event in events if event["type"] == "BlockStored" for block in event["block_hashes"]]

    with rig.context.socket(zmq.SUB) as events, rig.context.socket(zmq.DEALER) as replay:
        events.subscribe(b"")
        events.connect(rig.run_dir.zmq_endpoint("generator-0.events"))
        seeds = iter(range(1000, 2000))
        rig.until(lambda: rig.generate("generator-0", prompt_of(20, next(seeds)), 1) and events.poll(0))
        rig.generate("generator-0", prompt_of(50), 1, cache_salt="salt")
        expected, live = token_hashes(namespace("tiny", "", "salt"), prompt_of(50), 16), []
        while not live or stored(live[-1])[-3:] != expected:
            assert events.poll(30_000)
            live.append(events.recv_multipart())

        replay.connect(rig.run_dir.zmq_endpoint("generator-0.replay"))
        replay.send_multipart([b"", live[0][1]])
        replayed = [replay.recv_multipart()[1:] for _ in range(len(live) + 1) if replay.poll(30_000)]
    assert replayed == [*live, [b"", b"\xff" * 8, b""]]
    assert 0 < rig.metric(metrics.CACHE_USE, "generator-0") < 1


def test_it_beats_and_answers_through_a_slow_load_and_a_slow_step(rig, tmp_path):
    gates = {"load_gate": str(tmp_path / "loaded"), "gate": str(tmp_path / "stepped")}
    process = rig.launch("generator-1", engine=COUNTING, engine_options=gates)
    rig.until(lambda: len(process.said(Heartbeat)) >= 2)
    assert (process.said(Progress), process.said(Ready)) == ([Progress("warming up")], [])
    (tmp_path / "loaded").touch()
    rig.wait_ready("generator-1")

    slow, beats = rig.submit("generator-1", [SLOW, 5], 3), len(process.said(Heartbeat))
    rig.until(lambda: len(process.said(Heartbeat)) > beats and rig.metric(metrics.BATCH_SIZE, "generator-1"))
    rig.cancel(slow)
    assert rig.finish(slow).end == End.CANCELLED
    (tmp_path / "stepped").touch()
    reply = rig.generate("generator-1", [4] * 40, 3, sampling={"logprobs": 1})
    assert reply.tokens == [5, 6, 7] and [entry.top_tokens for entry in reply.logprobs] == [[5], [6], [7]]


def test_a_stuck_engine_ends_the_process(rig):
    process = rig.start("generator-2", engine=COUNTING, batching={"step_timeout": 0.2})
    rig.submit("generator-2", [STUCK, 5], 3)
    assert exit_code(rig, process) == 1


def test_an_engine_survives_a_failure_but_not_nothing_but_failures(rig):
    process = rig.start("generator-3", engine=COUNTING)
    for _ in range(10):
        assert rig.generate("generator-3", [POISON, 5], 3).end == End.FAILED
        assert rig.generate("generator-3", [4, 5], 1).tokens == [6]
    for _ in range(8):
        rig.generate("generator-3", [POISON, 5], 3)
    assert exit_code(rig, process) == 1


def test_a_drain_finishes_what_runs_refuses_what_is_new_and_ends_the_rest_in_time(rig, model):
    process = rig.start("generator-4")
    held, endless = rig.submit("generator-4", [5], 10, credit=1), rig.submit("generator-4", [6], ENDLESS)
    rig.until(lambda: held.tokens and endless.tokens)
    process.popen.send_signal(signal.SIGTERM)
    rig.until(lambda: rig.generate("generator-4", [7], 1).end == End.STOPPING)
    assert process.said(Leaving)
    rig.credit(held, 100)
    assert rig.finish(held).tokens == continuation(model, [5], 10)
    process.send(Drain(0.1))
    assert (rig.finish(endless).end, exit_code(rig, process)) == (End.FAILED, 0)


def test_a_drain_during_the_load_exits_at_once(rig, tmp_path):
    process = rig.launch("generator-5", engine=COUNTING, engine_options={"load_gate": str(tmp_path / "never")})
    process.send(Drain(60))
    assert exit_code(rig, process) == 0


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("generator-6", {"engine": COUNTING, "engine_options": {"refuse": "no licence"}}, "no licence"),
        ("generator-6", {"engine": "json:Missing"}, "cannot import the engine json:Missing"),
        ("generator-6", {"engine": "json:JSONDecoder"}, "not an engine: it lacks open, close, prefill"),
        ("generator-6", {"engine": COUNTING, "max_context": 5000}, "the model has only 4096"),
        ("prefill-0", {"engine": COUNTING}, "cannot hand over"),
        ("prefill-0", {"kv_transfer": {"transport": "tcp", "host": "0.0.0.0"}}, "kv_transfer.secret must be set"),
    ],
)
def test_it_says_why_it_cannot_boot(rig, name, settings, cause):
    process = rig.launch(name, **settings)
    assert exit_code(rig, process) == EXIT_CANNOT_BOOT
    assert cause in process.said(CannotBoot)[0].cause
