"""The proxy and its two ends, over real sockets."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest
import zmq

from ipc.generation import client
from ipc.generation.client import GeneratorClient, Loss
from ipc.generation.connection import ConnectionLost, ProxyConnection
from ipc.generation.control import Directory, Register
from ipc.generation.messages import WINDOW, End
from ipc.wire import WIRE_VERSION
from tests.support.generator_wire import Generator, Heard, running_proxy, submit, until


@pytest.fixture
def context():
    context = zmq.Context()
    yield context
    context.destroy(linger=0)


def frontend(context, endpoint, timeout=20):
    return contextlib.closing(GeneratorClient(context, endpoint, timeout))


async def test_each_frontend_gets_its_own_tokens_and_one_end(context, endpoint):
    with (
        running_proxy(endpoint),
        Generator(endpoint) as generator,
        frontend(context, endpoint) as first,
        frontend(context, endpoint) as second,
    ):
        heard = [Heard() for _ in range(6)]
        for number, listener in enumerate(heard):
            (first, second)[number % 2].open("generator-0", submit(prompt=[number]), listener)
        for stream in await generator.take(6):
            generator.say(stream, stream.submit.prompt * 3, End.LENGTH)
            generator.say(stream, [99], End.FAILED)
        await until(lambda: all(listener.ends for listener in heard))
        assert [(h.tokens, h.ends) for h in heard] == [([number] * 3, [End.LENGTH]) for number in range(6)]
        assert first.idle and second.idle


async def test_a_paused_stream_stops_after_one_window_and_holds_back_no_other(context, endpoint):
    with running_proxy(endpoint), Generator(endpoint) as generator, frontend(context, endpoint) as end:
        slow, fast = Heard(), Heard()
        paused = end.open("generator-0", submit(), slow)
        paused.pause()
        end.open("generator-0", submit(), fast)
        counters = {stream: iter(range(10**6)) for stream in await generator.take(2)}

        def run():
            for stream, counter in counters.items():
                while stream.writable:
                    stream.emit(next(counter))
            return generator.poll()

        await until(lambda: run() and len(fast.tokens) > 20 * WINDOW)
        assert len(slow.tokens) == WINDOW
        paused.resume()
        await until(lambda: run() and len(slow.tokens) > 3 * WINDOW)
        assert slow.tokens == list(range(len(slow.tokens)))


async def test_a_burst_far_beyond_zmqs_default_mark_arrives_whole(context, endpoint):
    with running_proxy(endpoint), Generator(endpoint) as generator, frontend(context, endpoint) as end:
        heard = [Heard() for _ in range(40)]
        for listener in heard:
            end.open("generator-0", submit(), listener)
        for stream in await generator.take(40):  # The frontend's loop does not run meanwhile.
            for token in range(200):
                generator.say(stream, [token])
        await until(lambda: len(heard[-1].tokens) == 200)
        assert all(listener.tokens == list(range(200)) for listener in heard)


async def test_a_cancel_ends_the_stream_on_the_generator_and_silences_the_listener(context, endpoint):
    with running_proxy(endpoint), Generator(endpoint) as generator, frontend(context, endpoint) as end:
        cancelled, other = Heard(), Heard()
        handle = end.open("generator-0", submit(), cancelled)
        end.open("generator-0", submit(prompt=[7]), Heard()).cancel()
        end.open("generator-0", submit(), other)
        first, second = await generator.take(2)
        assert second.submit.prompt != [7]
        generator.say(first, [1])
        handle.cancel()
        await until(lambda: generator.poll() and first.ended)
        generator.say(second, [], End.STOP)
        await until(lambda: other.ends)
        assert (cancelled.tokens, cancelled.ends) == ([], [])


FRONTEND_PROCESS = """
import asyncio, sys, zmq
from ipc.generation.client import GeneratorClient
from ipc.generation.messages import Sampling, Submit

async def main():
    end = GeneratorClient(zmq.Context(), sys.argv[1], 60)
    end.open("generator-0", Submit(stream=0, prompt=[1], sampling=Sampling(max_tokens=1)), None)
    await asyncio.sleep(60)

asyncio.run(main())
"""


@contextlib.contextmanager
def frontend_process(endpoint):
    with subprocess.Popen(
        [sys.executable, "-c", FRONTEND_PROCESS, endpoint.replace("/self/", f"/{os.getpid()}/")]
    ) as process:
        try:
            yield process
        finally:
            process.kill()


async def test_a_killed_frontends_stream_ends_though_nothing_was_sent_to_it(endpoint):
    with running_proxy(endpoint), Generator(endpoint) as generator, frontend_process(endpoint) as process:
        await generator.joined()
        (stream,) = await generator.take()
        process.kill()
        await until(lambda: generator.poll() and stream.ended)


async def test_a_frozen_frontend_that_overflows_is_dropped_in_the_open_and_holds_back_nobody(context, endpoint):
    with (
        running_proxy(endpoint, queue_messages=64),
        Generator(endpoint) as generator,
        frontend_process(endpoint) as process,
        frontend(context, endpoint) as end,
    ):
        await generator.joined()
        (frozen,) = await generator.take()
        process.send_signal(signal.SIGSTOP)
        heard = Heard()
        end.open("generator-0", submit(), heard)
        (live,) = await generator.take()

        def flood():
            for _ in range(20):
                generator.say(frozen, range(1000))
            return generator.poll() and frozen.ended

        await until(flood)
        generator.say(live, [5], End.STOP)
        await until(lambda: heard.ends)
        assert (heard.tokens, heard.ends) == ([5], [End.STOP])


async def test_a_generators_exit_fails_only_its_own_unfinished_streams(context, endpoint):
    with running_proxy(endpoint), Generator(endpoint, "generator-1") as other, frontend(context, endpoint) as end:
        done, cut, elsewhere = Heard(), Heard(), Heard()
        with Generator(endpoint) as generator:
            for name, listener in [("generator-0", done), ("generator-0", cut), ("generator-1", elsewhere)]:
                end.open(name, submit(), listener)
            first, second = await generator.take(2)
            generator.say(second, [2])
            generator.say(first, [1], End.STOP)
        await until(lambda: cut.ends)
        other.say(*await other.take(), [3], End.STOP)
        await until(lambda: elsewhere.ends)
        assert (done.ends, cut.tokens, cut.ends) == ([End.STOP], [2], [Loss.GENERATOR_GONE])
        assert elsewhere.ends == [End.STOP]


async def test_a_proxy_restart_voids_what_ran_and_delivers_what_waited_once(context, endpoint):
    with Generator(endpoint) as generator, frontend(context, endpoint) as end:
        running, waiting = Heard(), Heard()
        with running_proxy(endpoint):
            end.open("generator-0", submit(), running)
            (orphan,) = await generator.take()
        await until(lambda: running.ends)
        end.open("generator-0", submit(prompt=[8]), waiting)
        with running_proxy(endpoint):
            await until(lambda: end.connected)
            generator.say(orphan, [1])  # It has been in a long step, and knows nothing yet.
            (stream,) = await generator.take()
            generator.say(stream, [2], End.STOP)
            await until(lambda: waiting.ends)
        assert orphan.ended and stream.submit.prompt == [8] and not generator.streams
        assert (running.tokens, running.ends, waiting.tokens) == ([], [Loss.PROXY_GONE], [2])


async def test_a_replacement_gets_the_new_work_while_the_old_generator_finishes(context, endpoint):
    with running_proxy(endpoint), Generator(endpoint, spawn_serial=1) as old, frontend(context, endpoint) as end:
        before = Heard()
        end.open("generator-0", submit(), before)
        (stream,) = await old.take()
        with Generator(endpoint, spawn_serial=2) as new:
            await new.joined()
            old.say(stream, [1], End.STOP)
            await until(lambda: before.ends)
            end.open("generator-0", submit(), Heard())
            assert await new.take() and before.ends == [End.STOP]


async def test_streams_that_cannot_be_submitted_are_lost_with_the_reason(context, endpoint, monkeypatch):
    monkeypatch.setattr(client, "REJOIN_SECONDS", 0.05)
    with frontend(context, endpoint, timeout=0.05) as end:
        heard = Heard()
        end.open("generator-0", submit(), heard)
        assert not heard.ends
        await until(lambda: heard.ends)
        with running_proxy(endpoint):
            await until(lambda: end.connected)
            end.open("generator-0", submit(), heard)
            await until(lambda: len(heard.ends) == 2)
        assert heard.ends == [Loss.NO_PROXY, Loss.NO_GENERATOR]


async def test_submits_that_together_pass_the_message_limit_all_arrive(context, endpoint, monkeypatch):
    for module in ("ipc.generation.client", "ipc.generation.connection", "fleet.proxy.server"):
        monkeypatch.setattr(f"{module}.MAX_MESSAGE_BYTES", 2**20)
    with running_proxy(endpoint), Generator(endpoint) as generator, frontend(context, endpoint) as end:
        for _ in range(20):
            end.open("generator-0", submit(prompt=[70000] * 50000), Heard())
        assert [len(stream.submit.prompt) for stream in await generator.take(20)] == [50000] * 20


async def test_one_listeners_bug_costs_the_others_no_token(context, endpoint):
    class Faulty(Heard):
        def on_delta(self, delta):
            raise RuntimeError("a bug")

    with running_proxy(endpoint), Generator(endpoint) as generator, frontend(context, endpoint) as end:
        faulty, sound = Faulty(), Heard()
        for listener in (faulty, sound):
            end.open("generator-0", submit(), listener)
        first, second = await generator.take(2)
        first.emit(1)
        generator.say(second, [2], End.STOP)
        await until(lambda: generator.poll() and first.ended)
        assert (faulty.ends, sound.tokens) == ([Loss.LISTENER_FAILED], [2])


async def test_an_unknown_task_is_rejected(context, endpoint):
    with running_proxy(endpoint), Generator(endpoint) as generator, frontend(context, endpoint) as end:
        heard = Heard()
        end.open("generator-0", submit(task="embed"), heard)
        await until(lambda: generator.poll() and heard.ends)
        assert (heard.ends, generator.streams) == ([End.REJECTED], [])


async def test_a_peer_of_the_next_wire_version_may_join_and_a_later_one_is_told_why_not(context, endpoint):
    with running_proxy(endpoint):
        with contextlib.closing(ProxyConnection(context, endpoint, Register(WIRE_VERSION + 1))) as connection:
            assert await until(connection.receive) == Directory({})
        with (
            contextlib.closing(ProxyConnection(context, endpoint, Register(WIRE_VERSION + 2))) as connection,
            pytest.raises(ConnectionLost, match=f"version {WIRE_VERSION}, not {WIRE_VERSION + 2}"),
        ):
            await until(connection.receive)
